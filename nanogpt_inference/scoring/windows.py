"""Cut texts into the windows that the model runs.

Each token is scored once, after all that comes before it or at least `overlap` tokens of that.
With a window of 4 and an overlap of 2, the text a b c d e f g has two:

    runs    a b c d      c d e f
    scores    b c d e          f g
"""

from typing import NamedTuple

import numpy as np

from nanogpt_inference.backends.packed import ranges
from nanogpt_inference.scoring.requests import Group


class Windows(NamedTuple):
    """An entry for each. Every token that a window runs predicts the next."""

    text: np.ndarray  # whose it is, in the group
    first: np.ndarray  # in the group's `ids`: the first token that it runs, after any prefix
    length: np.ndarray  # how many it runs
    scored: np.ndarray  # how many of its last predictions count; these may reach into the prefix

    def of(self, some: slice | np.ndarray) -> "Windows":
        return Windows(*[field[some] for field in self])


def windows_of(group: Group, prefix_len: np.ndarray, window: int, overlap: int) -> Windows:
    """In order. A text with nothing to score has none."""
    lengths, given = group.lengths, group.given
    step = window - overlap
    first_end = np.minimum(lengths, np.maximum(window + 1, given + step))
    later_windows = (lengths - first_end + step - 1) // step
    counts = np.where(lengths > given, 1 + later_windows, 0)

    # Within its text, each window runs from `first` and scores from `scored_from`, until `end`.
    text = np.arange(len(lengths)).repeat(counts)
    number = ranges(np.zeros_like(counts), counts)
    full_end = first_end[text] + number * step
    end = np.minimum(full_end, lengths[text])
    scored_from = np.where(number == 0, given[text], full_end - step)
    first = np.maximum(prefix_len[text], end - 1 - window)
    return Windows(text, group.firsts[text] + first, end - 1 - first, end - scored_from)
