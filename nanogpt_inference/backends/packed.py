"""Texts that lie end to end with no padding between them, as `Backend.extend` takes them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.transfers import put_together


class Prefixes(NamedTuple):
    """For each of some texts or tokens: the cached prefix that it comes after."""

    cache: Tensor
    row: Any  # in that cache; an array on the host, or a tensor on the device
    length: Any  # 0 if there is none

    def of(self, some: slice | np.ndarray) -> "Prefixes":
        return Prefixes(self.cache, self.row[some], self.length[some])


class Packed(NamedTuple):
    """A text's positions are those of its prefix, then of what its row has cached, then its own."""

    # For each token, on the device:
    ids: Tensor
    pos: Tensor
    row: Tensor  # of the cache that gets its key and value
    slot: Tensor  # in that row
    prefixes: Prefixes | None
    # For each text, on the host:
    lengths: np.ndarray
    cached: np.ndarray  # how many slots of its row come before it
    may_shift: bool = False  # as in `Rows`


def packed(
    ids: np.ndarray,
    rows: np.ndarray,
    lengths: np.ndarray,
    device: torch.device,
    prefixes: Prefixes | None = None,
    cached: np.ndarray | None = None,
) -> Packed:
    """Texts of these lengths, whose `ids` lie end to end, for these rows of a cache."""
    cached = np.zeros_like(lengths) if cached is None else cached
    slots = ranges(cached, lengths)
    if prefixes is None or not prefixes.length.any():
        tokens, pos, row = put_together([ids, slots, rows.repeat(lengths)], device)
        return Packed(tokens, pos, row, pos, None, lengths, cached)
    of_tokens = [field.repeat(lengths) for field in (rows, prefixes.row, prefixes.length)]
    positions = ranges(prefixes.length + cached, lengths)
    arrays = [ids, positions, slots, *of_tokens]
    tokens, pos, slot, row, prefix_row, prefix_len = put_together(arrays, device)
    prefixes = Prefixes(prefixes.cache, prefix_row, prefix_len)
    return Packed(tokens, pos, row, slot, prefixes, lengths, cached)


def rectangle(idx: Tensor) -> tuple[Packed, Tensor]:
    """Texts (B, T), and the numbers of their last tokens. A graph may hold this."""
    B, T = idx.shape
    numbers = torch.arange(B * T, device=idx.device)
    pos, row = numbers % T, numbers // T
    lengths = np.full(B, T)
    tokens = Packed(idx.flatten(), pos, row, pos, None, lengths, cached=0 * lengths)
    return tokens, numbers[::T] + (T - 1)


def ranges(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Ranges end to end: firsts 7, 3 with lengths 2, 3 give 7, 8, 3, 4, 5."""
    places = lengths.cumsum() - lengths  # where each range begins in the result
    return np.arange(lengths.sum()) + (firsts - places).repeat(lengths)


def packs(lengths: np.ndarray, budget: int) -> Iterator[slice]:
    """Runs of neighbouring texts that have at most `budget` tokens together, or are one text."""
    ends = lengths.cumsum()
    first = 0
    while first < len(lengths):
        tokens_before = ends[first] - lengths[first]
        stop = int(ends.searchsorted(tokens_before + budget, "right"))
        stop = max(stop, first + 1)
        yield slice(first, stop)
        first = stop
