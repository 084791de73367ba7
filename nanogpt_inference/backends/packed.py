"""Lay texts end to end, and cut them into passes through the model."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.operands import Packed, Sharing
from nanogpt_inference.backends.transfers import put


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


def spread(labels: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For texts that lie end to end: the label of each token's text, and its number in that text.

    Labels 7, 3 with lengths 2, 3 give 7, 7, 3, 3, 3 and 0, 1, 0, 1, 2.
    """
    firsts = lengths.cumsum() - lengths
    return labels.repeat(lengths), np.arange(lengths.sum()) - firsts.repeat(lengths)


class PrefixesOf(NamedTuple):
    """The prefix that each of some texts comes after."""

    cache: Tensor  # of the prefixes
    rows: np.ndarray  # in that cache
    lengths: np.ndarray  # 0 for a text that has none

    def of(self, texts: slice | np.ndarray) -> "PrefixesOf":
        return PrefixesOf(self.cache, self.rows[texts], self.lengths[texts])


def packed(
    ids: Callable[[Tensor, Tensor], Tensor],
    rows: np.ndarray,
    lengths: np.ndarray,
    device: torch.device,
    prefixes: PrefixesOf | None = None,
) -> Packed:
    """Texts of these lengths, for these rows of a cache. `ids(row, pos)` gives their tokens."""
    fields = list(spread(rows, lengths))
    if prefixes is None or not prefixes.lengths.any():
        row, pos = put(np.stack(fields), device)
        return Packed(ids(row, pos), pos, row, lengths)
    fields += [prefixes.rows.repeat(lengths), prefixes.lengths.repeat(lengths)]
    row, own, prefix, prefix_len = put(np.stack(fields), device)
    pos = prefix_len + own
    return Packed(
        ids(row, pos), pos, row, lengths, Sharing(prefixes.cache, prefix, prefix_len, own)
    )


def widened(cache: Tensor) -> Tensor:
    """A view for copying slots, which is faster with wider elements."""
    return cache.view(torch.int64) if cache.size(-1) * cache.itemsize % 8 == 0 else cache
