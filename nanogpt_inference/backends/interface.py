"""The model's work: all that the scheduler and the scorer ask of a machine."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.kv_cache import KVCacheSpec
from nanogpt_inference.backends.logprobs import Logprobs, Targets
from nanogpt_inference.backends.packed import Packed
from nanogpt_inference.backends.policy import Policy
from nanogpt_inference.backends.rows import Rows


class Backend(Protocol):
    """Logits (B, V) are the model's own, but for `may_shift`. Columns past its ids hold -inf."""

    is_fused: bool
    device: torch.device
    dtype: torch.dtype  # of the activations
    cache_spec: KVCacheSpec
    policy: Policy
    setup_seconds: float  # spent so far on compiling, capture and allocating

    def use_caches(self, caches: Sequence[Tensor]) -> None:
        """Drop the graphs. Those that are captured from now on may point at these caches."""

    def follow_weights(self) -> None:
        """The model's weights have new values, in the same places."""

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        """Run texts that lie end to end, each after what its row already has in the cache.

        Their keys and values go into the cache, if there is one.
        Returns the logits (len(wanted), V) of the tokens with these rising numbers.
        """

    def decode(self, rows: Rows, cache: Tensor) -> Tensor:
        """Run each row's newest token, and return the logits (B, V)."""

    def recompute(self, idx: Tensor) -> Tensor:
        """Run whole windows (B, T) with no cache, and return the last token's logits (B, V)."""

    def forget(self, cache: Tensor, rows: np.ndarray) -> None:
        """Clear these rows of a cache, if `decode` could read what their last owners left."""

    def sample(self, logits: Tensor, rows: Rows) -> None:
        """Draw each row's next token, and append it. The logits stay as they are."""

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int, entropy: bool = False) -> Logprobs:
        """Of a token (B,) for each row of logits. Without `entropy`, that field means nothing."""

    def score(self, tokens: Packed, cache: Tensor | None, targets: Targets) -> Logprobs:
        """`extend`, and then `logprobs`. A kernel may fuse them, and write no logits."""

    def run(self, step: Callable[..., None], *args: Any) -> None:
        """Take a step that is made of the calls above. It may be captured, and replayed."""

    def prepare(self, step: Callable[[int], None], rows: Rows, cache: Tensor) -> None:
        """Begin to compile for a job, before its rows are in use. `step(n)` decodes n of them."""
