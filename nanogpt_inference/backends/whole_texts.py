"""The torch back end without shortcuts, for a model that was changed, or an engine with no cache.

The scheduler pads prompts, leaves their last token to a decode step, and steps rows that are idle.
None of that changes plain GPT-2's logits, but a hook or an edit can see all of it. So here the
model gets what transformers would give it: each whole prompt, and then one token a row.
"""

from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends import padding
from nanogpt_inference.backends.packed import Packed
from nanogpt_inference.backends.pytorch import TorchBackend
from nanogpt_inference.backends.rows import Rows
from nanogpt_inference.backends.transfers import put


class WholeTextBackend(TorchBackend):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.engine.cache:
            self.cache_spec = self.cache_spec._replace(layers=0)

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        """A prefill waits for its row's next step, which has the last token too."""
        return None if wanted is None else super().extend(tokens, None, wanted)

    def decode(self, rows: Rows, cache: Tensor) -> Tensor:
        left, is_new, lengths = torch.stack([rows.left, rows.is_new, rows.length]).cpu().numpy()
        is_live = left > 0
        is_cached = is_live & (is_new == 0) & self.engine.cache
        logits = cache.new_zeros(len(left), self.vocab_size)

        # Neighbours go together, since a slice of the cache needs no copy.
        for cached, neighbours in groupby(range(len(left)), is_cached.__getitem__):
            if cached:
                numbers = list(neighbours)
                some = slice(numbers[0], numbers[-1] + 1)
                logits[some] = self.decode_at(rows.last[some], rows.pos[some], cache[:, :, some])

        others = np.flatnonzero(is_live & ~is_cached)
        budget = padding.scratch_tokens(self.model)
        for texts, length in padding.of_one_length(lengths[others], budget):
            these = put(others[texts], self.device)
            logits[these] = self._whole(rows.tokens[these, :length], these, cache).to(logits)
        rows.is_new.zero_()
        return logits

    def _whole(self, idx: Tensor, rows: Tensor, cache: Tensor) -> Tensor:
        """The logits after these windows (B, T), which go into these rows of the cache."""
        if not self.engine.cache:
            return self.recompute(idx)
        idx, source = idx.unique_consecutive(dim=0, return_inverse=True)  # a prompt runs once
        B, T = idx.shape
        scratch = self.cache_spec.zeros(B, T, self.device)
        logits = self.model.prefill(idx, idx.new_full((B,), T - 1), list(scratch))
        cache[:, :, rows, :, :T] = scratch[:, :, source]
        return logits[source, : self.vocab_size]
