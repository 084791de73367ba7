"""Lay texts end to end, and cut them into passes through the model."""

from collections.abc import Iterator

import numpy as np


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
