"""The back end for model.py's engines: it calls the model's own passes and the engine's sampler."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends import padding
from nanogpt_inference.backends.graphs import Graphs
from nanogpt_inference.backends.kv_cache import cache_spec
from nanogpt_inference.backends.logprobs import Logprobs, Targets, by_log_softmax
from nanogpt_inference.backends.packed import Packed, rectangle
from nanogpt_inference.backends.policy import CPU_POLICY, GPU_POLICY, PREFILL_TOKENS
from nanogpt_inference.backends.rows import Rows
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.common import device_of, dtype_of, generating
from nanogpt_inference.model import GPT, Engine, Sampling

SamplerKernel = Callable[[Tensor, Rows], None]


class TorchBackend:
    is_fused = False

    def __init__(
        self, model: GPT, engine: Engine, kernel: SamplerKernel | None = None, compile: bool = False
    ) -> None:
        """A `kernel` takes the place of the engine's sampler."""
        self.model = model
        self.engine = engine
        self.kernel = kernel
        self.device = device_of(model)
        self.dtype = dtype_of(model)
        self.cache_spec = cache_spec(model)
        self.vocab_size = model.config.unpadded_vocab_size
        self.setup_seconds = 0.0
        self.use_caches([])

        self.policy = GPU_POLICY if self.device.type == "cuda" else CPU_POLICY
        self.policy = self.policy._replace(reads_row_settings=kernel is not None)
        if engine.graphs:
            self.policy = self.policy.with_graphs()
        # What runs for each token is compiled: the decode pass, or without a cache the whole.
        self.forward: Any = model
        self.compiled_decode = None
        if compile and engine.cache:
            self.compiled_decode = torch.compile(model.decode)
            self.policy = self.policy.with_one_shape(model.config.block_size)
        elif compile:
            self.forward = torch.compile(model)

    def use_caches(self, caches: Sequence[Tensor]) -> None:
        self.graphs = Graphs(self.model, caches)

    def follow_weights(self) -> None:
        """The passes read the weights where they lie."""

    # ---- The model ----

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        with generating(self.device):
            if cache is not None and tokens.cached.any():
                return self._token_by_token(tokens, cache, wanted)
            if cache is not None:
                self._prefill(tokens, cache)
            if wanted is None:
                return None
            return self._logits(tokens, wanted, torch.zeros_like(wanted))

    def _numbers(self, tokens: Packed, texts: np.ndarray, width: int) -> Tensor:
        """Those (len(texts), width) of some texts' tokens. Padding repeats a text's last."""
        ends = tokens.lengths.cumsum()[texts, None]
        firsts = ends - tokens.lengths[texts, None]
        return put(np.minimum(firsts + np.arange(width), ends - 1), self.device)

    def _prefill(self, tokens: Packed, cache: Tensor) -> None:
        """Texts of nearly one length go together, padded."""
        budget = padding.scratch_tokens(self.model)
        for texts in padding.groups(tokens.lengths, budget, self.device):
            # A NaN spreads even from masked padding, so such texts run again one by one.
            if not self._prefill_together(tokens, texts, cache).amax().isfinite():
                for text in texts:
                    self._prefill_together(tokens, np.array([text]), cache)

    def _prefill_together(self, tokens: Packed, texts: np.ndarray, cache: Tensor) -> Tensor:
        layers, _, _, H, _, D = cache.shape
        width = int(tokens.lengths[texts[0]])
        numbers = self._numbers(tokens, texts, width)
        last = tokens.pos[numbers[:, -1]]
        scratch = cache.new_empty(layers, 2, len(texts), H, width, D)
        logits = self.model.prefill(tokens.ids[numbers], last, list(scratch))
        is_padding = torch.arange(width, device=self.device) > last[:, None]
        scratch.masked_fill_(is_padding[:, None, :, None], 0)
        cache[:, :, tokens.row[numbers[:, 0]], :, :width] = scratch
        return logits

    def _token_by_token(
        self, tokens: Packed, cache: Tensor, wanted: Tensor | None
    ) -> Tensor | None:
        """`GPT.prefill` begins at position 0, so only `GPT.decode` can add to a row."""
        logits = []
        for number, row in enumerate(tokens.row.tolist()):
            idx, pos = tokens.ids[number].view(1, 1), tokens.pos[number].view(1)
            logits.append(self.decode_at(idx, pos, cache[:, :, row, None]))
        return None if wanted is None else torch.cat(logits)[wanted]

    def _logits(self, tokens: Packed, wanted: Tensor, next_ids: Tensor) -> Tensor:
        """Of the wanted tokens, which `next_ids` follow.

        A hook may look at a text's last position. So the model gets whole texts, with no padding,
        and with the last token, which predicts nothing.
        """
        following = tokens.ids.roll(-1).index_copy_(0, wanted, next_ids)
        is_wanted = torch.zeros_like(following, dtype=torch.bool).index_fill_(0, wanted, True)
        place = is_wanted.cumsum(0) - 1  # of each wanted token in the result
        result = torch.empty(len(wanted), self.vocab_size, dtype=self.dtype, device=self.device)
        for texts, length in padding.of_one_length(tokens.lengths, PREFILL_TOKENS):
            numbers = self._numbers(tokens, texts, length)
            idx, targets = tokens.ids[numbers], following[numbers]
            if length < self.model.config.block_size:
                idx = torch.cat([idx, targets[:, -1:]], dim=1)
                targets = torch.cat([targets, torch.full_like(targets[:, :1], -1)], dim=1)
            logits = self.model(idx, targets)[0][:, :length, : self.vocab_size]
            some = is_wanted[numbers]
            result[place[numbers][some]] = logits[some].to(result)
        return result

    def decode(self, rows: Rows, cache: Tensor) -> Tensor:
        return self.decode_at(rows.last, rows.pos, cache)

    def decode_at(self, idx: Tensor, pos: Tensor, cache: Tensor) -> Tensor:
        decode = self.compiled_decode or self.model.decode
        return decode(idx, pos, list(cache))[:, : self.vocab_size]

    def recompute(self, idx: Tensor) -> Tensor:
        return self.forward(idx)[0][:, -1, : self.vocab_size]

    def forget(self, cache: Tensor, rows: np.ndarray) -> None:
        """Masked attention reads past a row's end, where an earlier owner may have left a NaN."""
        cache.index_fill_(2, put(rows, self.device), 0)

    # ---- Sampling ----

    def sample(self, logits: Tensor, rows: Rows) -> None:
        """A sampler takes one setting, so it is called for each group of rows that share one."""
        if self.kernel:
            return self.kernel(logits, rows)
        if len(rows.samplings) == 1:
            token = self._call_sampler(logits.clone(), rows.samplings[0], rows)
        else:
            token = torch.empty_like(rows.key)
            for number in rows.sampling.unique().tolist():
                group = (rows.sampling == number).nonzero()[:, 0]
                sampling = rows.samplings[number]
                token[group] = self._call_sampler(logits[group], sampling, rows[group])
        rows.advance(token, logits)

    def _call_sampler(self, logits: Tensor, sampling: Sampling, rows: Rows) -> Tensor:
        """It may change the logits in place."""
        token = self.engine.sampler(logits, sampling, rows)
        if not isinstance(token, Tensor) or token.numel() != len(logits):
            raise ValueError(f"the sampler must return a tensor of {len(logits)} token ids")
        rows.seed += 1
        return token.flatten().long()

    # ---- Log-probabilities ----

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int, entropy: bool = False) -> Logprobs:
        return by_log_softmax(logits, tokens, top, entropy)

    def score(self, tokens: Packed, cache: Tensor | None, targets: Targets) -> Logprobs:
        logits = self._logits(tokens, targets.wanted, targets.ids)
        return self.logprobs(logits, targets.ids, targets.top, targets.entropy)

    # ---- Steps ----

    def run(self, step: Callable[..., None], *args: Any) -> None:
        key = (step.__name__, *args)  # a graph freezes these arguments, so others need another
        if graph := self.graphs.captured.get(key):
            graph.replay()
        elif self.engine.graphs:
            self._capture(key, lambda: step(*args))
        else:
            with generating(self.device):
                step(*args)

    def _capture(self, key: tuple, step: Callable[[], None]) -> None:
        if self.device.type == "cuda":  # what is queued already is no part of getting ready
            torch.cuda.current_stream(self.device).synchronize()
        began_at = time.perf_counter()
        self.compile(step)
        with generating(self.device, graphs=True):
            self.graphs.capture(key, step)
        self.setup_seconds += time.perf_counter() - began_at

    def compile(self, step: Callable[[], Any]) -> None:
        """torch's kernels are compiled already."""

    def prepare(self, step: Callable[[int], None], rows: Rows, cache: Tensor) -> None:
        """torch's kernels are compiled already."""


class PackedBackend(TorchBackend):
    """A back end whose `extend` does not call the model's `forward`. Nor does its `recompute`."""

    def recompute(self, idx: Tensor) -> Tensor:
        tokens, last = rectangle(idx)
        logits = self.extend(tokens, None, last)
        assert logits is not None
        return logits
