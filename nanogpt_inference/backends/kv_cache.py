"""How a back end lays out its KV cache."""

import math
import mmap
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from nanogpt_inference.common import dtype_of, round_up
from nanogpt_inference.fork import Fork
from nanogpt_inference.model import GPT


class KVCacheSpec(NamedTuple):
    """A cache is one tensor (layers, parts, rows, heads, slots, slot_size).

    A row's slots are contiguous, one for each token: there are no pages and no block table.
    """

    layers: int  # 0 if the back end keeps no cache
    parts: int  # 2 if keys and values lie apart
    heads: int
    slot_size: int  # elements
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.layers * self.parts * self.heads * self.slot_size * self.dtype.itemsize

    def zeros(self, rows: int, slots: int, device: torch.device) -> Tensor:
        shape = (self.layers, self.parts, rows, self.heads, slots, self.slot_size)
        size = math.prod(shape) * self.dtype.itemsize
        if device.type != "cpu" or size == 0:
            return torch.zeros(shape, dtype=self.dtype, device=device)
        # Most rows never fill their slots. New pages are zero, and take no memory until written.
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # on Linux, one slot could bring in a page of 2 MB
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(pages, dtype=self.dtype).view(shape)


def cache_spec(model: GPT, int8: bool = False) -> KVCacheSpec:
    """As `GPT.new_cache` makes it, or in 8 bits as kernels/gpu/kv_cache.py describes."""
    layers = model.config.n_layer if isinstance(model, Fork) else len(model.transformer.h)
    H = model.config.n_head
    D = model.config.n_embd // H
    if int8:
        return KVCacheSpec(layers, 1, H, 2 * round_up(D, 8) + 8, torch.int8)
    return KVCacheSpec(layers, 2, H, D, dtype_of(model))


def for_copying(cache: Tensor) -> Tensor:
    """A view with wider elements, which copy faster."""
    return cache.view(torch.int64) if cache.size(-1) * cache.itemsize % 8 == 0 else cache
