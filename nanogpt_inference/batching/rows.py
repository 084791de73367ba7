"""What the scheduler keeps on the device for each slot."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.batching import draws
from nanogpt_inference.model import Batch

CHUNK = 16  # the most steps between two reads


class Rows(Batch):
    """A `Batch` whose rows have their own settings, and park themselves when they end.

    `tokens` holds each row's window. A parked row stays at position 0, where attention costs nothing.
    """

    def __init__(self, slots: int, capacity: int, device: torch.device) -> None:
        self.tokens = torch.zeros(slots, capacity + 1, dtype=torch.long, device=device)
        self.seed = self.tokens.new_zeros(1)
        # One tensor for each type, so that a row comes, moves or parks in one operation.
        aligned = slots + -slots % 16
        self.whole = self.tokens.new_zeros(8, aligned)
        self.real = torch.zeros(3, aligned, dtype=torch.float32, device=device)
        # Tokens since the last read; -1 for broken logits.
        self.made = self.tokens.new_zeros(slots, CHUNK)
        self.logprobs = self.real.new_zeros(slots, CHUNK)
        self._name_the_fields(slots)

    def _name_the_fields(self, n: int) -> None:
        (
            self.left,  # tokens still to make: 0 if the row is parked
            self.pos,
            last,
            self.length,
            self.key,  # of the next token's random numbers
            self.top_k,
            self.end,  # the token that parks the row, or -1
            self.cursor,  # where in `made` the next token goes
        ) = self.whole[:, :n].unbind()
        self.last = last[:, None]
        # Temperature 0 is greedy.
        self.temperature, self.top_p, self.penalty = self.real[:, :n].unbind()

    def first(self, n: int) -> "Rows":
        view = copy.copy(self)
        view.tokens, view.made, view.logprobs = self.tokens[:n], self.made[:n], self.logprobs[:n]
        view._name_the_fields(n)
        return view

    def put(self, values: Any) -> Tensor:
        """An array on the device, without waiting for the steps that are queued there."""
        tensor = torch.from_numpy(np.ascontiguousarray(values))
        if self.tokens.is_cuda:
            return tensor.pin_memory().to(self.tokens.device, non_blocking=True)
        return tensor.to(self.tokens.device)

    def admit(
        self,
        slots: np.ndarray,
        lengths: np.ndarray,
        ids: np.ndarray,
        whole: np.ndarray,
        real: np.ndarray,
    ) -> None:
        """`ids` are the windows end to end, `whole` is (left, key, top_k, end), and `real` is as ours."""
        slot, pos = spread(slots, lengths)
        places = self.put(np.stack([slot * self.tokens.size(1) + pos, ids]))
        self.tokens.view(-1).index_copy_(0, places[0], places[1])
        last = ids[lengths.cumsum() - 1]
        fields = self.put(
            np.stack([slots, whole[0], lengths - 1, last, lengths, *whole[1:], 0 * slots])
        )
        self.whole.index_copy_(1, fields[0], fields[1:])
        self.real.index_copy_(1, fields[0], self.put(real))
        self.seed.copy_(fields[5, :1])

    def park(self, slots: np.ndarray) -> None:
        self.whole[:3].index_fill_(1, self.put(slots), 0)

    def move(self, sources: np.ndarray, targets: np.ndarray) -> None:
        source, target = self.put(np.stack([sources, targets]))
        self.tokens[target] = self.tokens[source]
        self.whole[:, target], self.real[:, target] = self.whole[:, source], self.real[:, source]
        self.whole[:3].index_fill_(1, source, 0)

    def slide(self, block_size: int, stride: int) -> None:
        """Drop the oldest tokens of every window that has outgrown the block."""
        dropped = (self.pos == block_size) * stride
        self.tokens.copy_(self.read(self.length - dropped, self.tokens.size(1)))
        self.pos -= dropped
        self.length -= dropped

    def draw(self, x: Tensor) -> Tensor:
        return draws.draw(x, self.key)

    def append(self, token: Tensor, logits: Tensor) -> None:
        token = token.long().where(logits.amax(1).abs() < torch.inf, -1)
        self.made.scatter_(1, self.cursor[:, None], token[:, None])
        self.cursor += 1
        self.key += 1
        going = (self.left > 1) & (token >= 0) & (token != self.end)
        self.left.sub_(1).mul_(going)
        self.pos.add_(1).mul_(going)
        self.last.copy_((token * going)[:, None])
        self.length.copy_(self.pos + 1)
        self.tokens.scatter_(1, self.pos[:, None], self.last)


def spread(slots: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For texts that lie end to end: each token's slot, and its position in its text."""
    return slots.repeat(lengths), np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(
        lengths
    )
