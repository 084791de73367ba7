"""Find the prefixes that a job's texts share.

A job knows all its texts before it begins. Sorting them makes neighbours of those that begin alike,
so no paging and no radix cache are needed. Prefixes nest: the examples that begin all questions
are one prefix, and the examples with one question are a longer one, whose parent is the first.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LEAST_SHARE = 0.02  # of a job's tokens, that its prefixes must save


@dataclass(eq=False, slots=True)
class Prefix:
    """The first `length` tokens of several texts.

    They also have the next token in common. That one is left to each text, so that every text has a
    token of its own to run, and a prefix's last token has one thing to predict.
    """

    text: array  # any of them
    length: int
    parent: Prefix | None
    users: list[int]  # the indices of the texts, rising
    depth: int  # 1, and one more for each ancestor

    @property
    def inherited(self) -> int:
        """How many of its tokens are its parent's."""
        return self.parent.length if self.parent else 0

    def lineage(self) -> Iterator[Prefix]:
        """Itself, its parent, and so on."""
        prefix: Prefix | None = self
        while prefix:
            yield prefix
            prefix = prefix.parent


class Worth(NamedTuple):
    """When a prefix pays. It saves what it adds to its parent, for each user but the first."""

    least_length: int  # of what it adds
    parent_cost: float  # the saving must exceed this share of the parent, which it holds again
    own_cost: int = 0  # and these tokens more, for the host's time


def shared_prefixes(
    texts: Sequence[array], copies: int, worth: Worth, work: int, least_saving: float
) -> list[Prefix | None]:
    """For each text, its prefix. None has one unless the job, of `work` tokens, gains enough."""
    least = max(least_saving, LEAST_SHARE * work)
    if least < work:
        prefixes = find_prefixes(texts, copies, worth)
        if saving(prefixes, copies) >= least:
            return prefixes
    return [None] * len(texts)


def find_prefixes(texts: Sequence[array], copies: int, worth: Worth) -> list[Prefix | None]:
    """For each text, which is run `copies` times: its longest shared prefix, if any pays."""
    by_beginning = defaultdict(list)
    for i, text in enumerate(texts):
        if len(text) > worth.least_length:
            by_beginning[text[: worth.least_length + 1].tobytes()].append(i)

    found: list[Prefix | None] = [None] * len(texts)
    for indices in by_beginning.values():
        longest = max(len(texts[i]) for i in indices)
        if longest * (len(indices) * copies - 1) > worth.own_cost:
            indices.sort(key=lambda i: texts[i].tobytes())
            for prefix in _prefixes_of_sorted(texts, indices, copies, worth):
                for i in prefix.users:  # a child comes after its parent, and replaces it
                    found[i] = prefix
    return found


def _prefixes_of_sorted(
    texts: Sequence[array], indices: list[int], copies: int, worth: Worth
) -> Iterator[Prefix]:
    common = common_lengths([texts[i] for i in indices])
    runs: list[tuple[int, int, Prefix | None]] = [(0, len(indices), None)]  # first, end, parent
    while runs:
        first, end, parent = runs.pop()
        text = texts[indices[first]]
        length = min(common[first : end - 1], default=len(text)) - 1
        inherited = parent.length if parent else 0
        saving = (length - inherited) * ((end - first) * copies - 1)
        cost = worth.own_cost + worth.parent_cost * inherited
        if length - inherited >= worth.least_length and saving > cost:
            depth = 1 + (parent.depth if parent else 0)
            parent = Prefix(text, length, parent, sorted(indices[first:end]), depth)
            inherited = length
            yield parent
        if end - first == 1:
            continue

        # Within the run, look for shorter runs that have enough more in common.
        enough = max(length + 2, inherited + worth.least_length + 1)
        for at in range(first + 1, end + 1):
            if at == end or common[at - 1] < enough:
                if (at - first) * copies > 1 and len(texts[indices[first]]) >= enough:
                    runs.append((first, at, parent))
                first = at


def common_lengths(texts: list[array]) -> list[int]:
    """How many first tokens each text has in common with the next."""
    common: list[int] = []
    for first in range(0, len(texts) - 1, 256):
        some = texts[first : first + 257]
        lengths = np.array([len(text) for text in some])
        table = np.zeros((len(some), lengths.max() + 1), np.int32)
        for row, text in zip(table, some, strict=True):
            row[: len(text)] = text
        differs = table[1:] != table[:-1]
        differs[:, -1] = True
        shorter = np.minimum(lengths[1:], lengths[:-1])
        common += np.minimum(differs.argmax(1), shorter).tolist()
    return common


def distinct(prefixes: Sequence[Prefix | None]) -> set[Prefix]:
    """With their parents."""
    return {older for prefix in set(prefixes) if prefix for older in prefix.lineage()}


def saving(prefixes: Sequence[Prefix | None], copies: int) -> int:
    """How many fewer tokens are run, and read at each step, if texts share these prefixes."""
    with_sharing = sum(prefix.length - prefix.inherited for prefix in distinct(prefixes))
    return copies * sum(prefix.length for prefix in prefixes if prefix) - with_sharing
