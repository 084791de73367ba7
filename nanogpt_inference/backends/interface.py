"""All that the scheduler and the scorer know of a machine.

A cache here is one tensor (layers, 2, B, H, S, D), unless its `KVCacheSpec` says otherwise.
"""

import math
import mmap
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.operands import Packed, RowFields
from nanogpt_inference.model import GPT, Sampling, dtype_of, round_up

PREFILL_TOKENS = 16384  # in one call of `extend`, which bounds the memory for activations


class Traits(NamedTuple):
    """The sizes that suit a machine."""

    batch_size: int  # by default; more rows add memory, but little throughput
    slot_multiple: int  # a cache's length is rounded up to this, so that the next job can keep it
    scoring_tokens: int  # between two reads of scores
    flops: float  # a second, roughly
    prefix_bytes: int  # the most for shared prefixes that no row needs at the moment
    least_saving: float = math.inf  # tokens that a job must save for prefixes to be prefix_len


GPU_TRAITS = Traits(
    batch_size=1024,
    slot_multiple=64,
    scoring_tokens=16 * PREFILL_TOKENS,
    flops=1e14,
    prefix_bytes=2**33,
)
CPU_TRAITS = Traits(
    batch_size=64,
    slot_multiple=8,
    scoring_tokens=4096,
    flops=1e11,
    prefix_bytes=2**30,
)


class KVCacheSpec(NamedTuple):
    """How a back end stores its cache. Others only copy its slots, whatever they hold."""

    layers: int  # 0 if it keeps no cache
    parts: int  # 2 if keys and values lie apart
    heads: int
    slot: int  # elements
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.layers * self.parts * self.heads * self.slot * self.dtype.itemsize

    def zeros(self, rows: int, slots: int, device: torch.device) -> Tensor:
        shape = (self.layers, self.parts, rows, self.heads, slots, self.slot)
        size = math.prod(shape) * self.dtype.itemsize
        if device.type != "cpu" or size == 0:
            return torch.zeros(shape, dtype=self.dtype, device=device)
        # Most rows never fill their slots. New pages are zero, and take no memory until written.
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # on Linux, one slot could bring in a page of 2 MB
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(pages, dtype=self.dtype).view(shape)


def cache_spec(model: GPT, int8: bool = False) -> KVCacheSpec:
    """As `GPT.new_cache` makes it, or in 8 bits as kernels/slots.py describes."""
    config = model.config
    D = config.n_embd // config.n_head
    layers = len(model.transformer.h)
    if int8:
        return KVCacheSpec(layers, 1, config.n_head, 2 * round_up(D, 8) + 8, torch.int8)
    return KVCacheSpec(layers, 2, config.n_head, D, dtype_of(model))


class Filters(NamedTuple):
    """What a sampler must know of a job in Python, and so what a graph freezes."""

    sampling: Sampling | None = None  # if it is the same for all rows
    ranks: int = 0  # otherwise: how many of the best logits top-k and top-p need


class Backend(Protocol):
    device: torch.device
    dtype: torch.dtype  # of activations, whatever the weights are stored in
    traits: Traits
    cache_spec: KVCacheSpec
    runs_ahead: bool  # steps are only queued, so the host can work while they run
    reads_order: bool  # `decode` needs `RowFields.order`

    # The model

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        """Run texts, and fill the cache if there is one.

        Returns what `head` takes (len(wanted), C) for the tokens with these numbers, if any.
        """

    def head(self, x: Tensor) -> Tensor:
        """Logits for what `extend` returned."""

    def decode(self, rows: RowFields, cache: Tensor, prefixes: Tensor | None) -> Tensor:
        """Run each row's newest token, and return the logits (B, V). `prefixes` is a cache too."""

    def recompute(self, idx: Tensor, pos: Tensor) -> Tensor:
        """Run whole windows (B, T) with no cache, and return the logits (B, V) at `pos`."""

    def forget(self, cache: Tensor, rows: np.ndarray) -> None:
        """Make these rows of a cache safe for their next owners."""

    # Sampling

    def filters(self, samplings: Collection[Sampling]) -> Filters:
        """What `sample` needs for a job with these settings."""

    def sample(self, logits: Tensor, rows: RowFields, filters: Filters) -> None:
        """Draw each row's next token, and append it."""

    # Steps

    def batch_size_for(self, live: int, most: int) -> int:
        """How many rows a step should run, when `live` of them have work."""

    def steps_between_reads(self, live: int) -> int:
        """The most steps to take before the host reads their tokens."""

    def width_for(self, longest: int, limit: int) -> int:
        """How many slots `decode` should see. No row of this job will need over `limit`."""

    def prepare(
        self, step: Callable[[int], None], rows: int, cache: Tensor, prefixes: Tensor | None
    ) -> None:
        """Begin to compile for a job of so many rows, while none is in use. `step(n)` decodes n."""

    def run(self, step: Callable[..., None], *args: Any) -> None:
        """Take a step that is made of the calls above. It may be compiled first, and replayed."""
