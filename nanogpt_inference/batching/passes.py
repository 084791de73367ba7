"""Run texts of mixed lengths, so that a long one costs its neighbours nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from nanogpt_inference.model import ATTENTION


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
