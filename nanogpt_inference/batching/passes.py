"""Run texts of mixed lengths, so that a long one costs its neighbours nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from nanogpt_inference.model import ATTENTION, GPT, Cache, Slots


@contextmanager
def uncaptured(device: torch.device) -> Iterator[None]:
    """What `Decoder.run` sets up, for work whose shapes change too often for a graph."""
    with (
        torch.no_grad(),
        sdpa_kernel(ATTENTION),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device if device.type == "cuda" else -1),
    ):
        yield


def packs(lengths: np.ndarray, budget: int) -> Iterator[slice]:
    """Runs of neighbouring texts that have at most `budget` tokens together, or are one text."""
    first, ends = 0, lengths.cumsum()
    while first < len(lengths):
        last = max(
            first + 1, int(ends.searchsorted(ends[first] - lengths[first] + budget, "right"))
        )
        yield slice(first, last)
        first = last


def groups(lengths: np.ndarray, budget: int, device: torch.device) -> Iterator[np.ndarray]:
    """The indices of texts that are alike enough to be padded to the first, within `budget` tokens."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        width = lengths[order[0]]
        sizes = lengths[order[: max(1, budget // width)]]
        # One more pass costs a GPU's host milliseconds, and a CPU about as much as 32 tokens.
        alike = sizes >= width * (0.5 if device.type == "cuda" else 0.8)
        n = (alike | ((width - sizes).cumsum() <= 32)).sum()
        yield order[:n]
        order = order[n:]


def in_groups(
    lengths: np.ndarray, budget: int, device: torch.device, run: Callable[[np.ndarray, int], Tensor]
) -> None:
    """Call `run(indices, width)` on each group. Its result is finite unless something overflowed.

    A NaN spreads even from padding that is masked, so the texts of such a group run again one by one.
    """
    with uncaptured(device):
        for group in groups(lengths, budget, device):
            result = run(group, int(lengths[group[0]]))
            if lengths[group[-1]] < lengths[group[0]] and not result.amax().isfinite():
                for i in range(len(group)):
                    run(group[i : i + 1], int(lengths[group[i]]))


class RaggedSlots(NamedTuple):
    """As `Slots`, but each run of neighbouring rows reads the cache only as far as its own longest row."""

    pos: Tensor
    runs: list[tuple[slice, Slots]]

    def attend(self, qkv: Tensor, cache: Tensor) -> Tensor:
        parts = []
        for rows, slots in self.runs:
            parts.append(slots.attend(qkv[rows], cache[:, rows, :, : slots.mask.size(3)]))
        return torch.cat(parts)


def decode_ragged(model: GPT, idx: Tensor, pos: Tensor, cache: Cache) -> Tensor:
    """`GPT.decode` for a CPU, where a masked slot costs as much as a live one and `pos` is free to read."""
    widths, starts, widest = (pos + 1).tolist(), [0], 0
    for row, width in enumerate(widths):
        wasted = (width - widest) * (row - starts[-1]) if width > widest else widest - width
        if wasted > 150:  # slots, which take as long to read as one more call does
            starts.append(row)
            widest = 0
        widest = max(widest, width)
    runs = []
    for start, stop in zip(starts, [*starts[1:], len(widths)], strict=True):
        unwritten = torch.arange(max(widths[start:stop])) > pos[start:stop].view(-1, 1, 1, 1)
        mask = cache[0].new_zeros(unwritten.shape).masked_fill_(unwritten, -torch.inf)
        runs.append((slice(start, stop), Slots(torch.arange(stop - start), pos[start:stop], mask)))
    return model.head(model.hidden(idx, cache, RaggedSlots(pos, runs)))  # type: ignore[arg-type]
