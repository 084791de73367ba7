"""What the device keeps for each row of the batch."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.packed import ranges
from nanogpt_inference.backends.sampling import draw_by_key
from nanogpt_inference.backends.transfers import put, put_together
from nanogpt_inference.common import round_up
from nanogpt_inference.model import Batch, Sampling

CHUNK = 32  # the most steps between two reads


class Ints(NamedTuple):
    """The rows' integer fields, as arrays or tensors. `Rows` and `Batch` explain them."""

    left: Any
    pos: Any
    last: Any
    prefix_len: Any
    prefix_row: Any
    length: Any
    key: Any
    top_k: Any
    end: Any
    cursor: Any
    sampling: Any
    is_new: Any


class Floats(NamedTuple):
    temperature: Any
    top_p: Any
    penalty: Any


ZERO_WHEN_PARKED = slice(Ints._fields.index("prefix_len") + 1)  # the fields up to that one


def values_of(sampling: Sampling) -> tuple[float, int, float]:
    """Its temperature, top_k and top_p, as a row holds them."""
    k, p = sampling.limits(2**30)  # more than any vocabulary, however it is padded
    return 0.0 if sampling.greedy else float(sampling.temperature), int(k), float(p)


class Rows(Batch):
    """A `Batch` whose rows have their own settings, and park themselves when they end.

    `tokens` holds each row's window. A parked row stays at position 0, where attention is free.
    The fields lie in two tensors, so that a row comes, moves or parks in few operations.
    """

    left: Tensor  # tokens still to make; 0 if the row is parked
    end: Tensor  # the token that parks the row, or -1
    prefix_row: Tensor  # in `prefix_cache`
    prefix_len: Tensor  # the row's own cache begins at this position
    key: Tensor  # of the random number generator, for the next token
    temperature: Tensor  # 0 is greedy
    top_k: Tensor
    top_p: Tensor
    penalty: Tensor
    cursor: Tensor  # where in `made` the next token goes
    sampling: Tensor  # its settings again, as a place in `samplings`
    is_new: Tensor  # 1 if its window has just come or slid; only whole_texts.py clears and reads it

    # The same for all rows of a job:
    prefix_cache: Tensor | None = None
    samplings: tuple[Sampling, ...] = ()  # for a sampler in Python
    may_shift = False  # whether a back end may add one number to all of a row's logits

    def __init__(self, size: int, capacity: int, device: torch.device, top: int = 0) -> None:
        self.device = device
        self.tokens = torch.zeros(size, capacity + 1, dtype=torch.long, device=device)
        self.seed = self.tokens.new_zeros(1)
        aligned = round_up(size, 16)  # or Triton would compile again for each alignment of a field
        self.ints = self.tokens.new_zeros(len(Ints._fields), aligned)
        self.floats = self.tokens.new_zeros(len(Floats._fields), aligned, dtype=torch.float32)
        self.order = self.tokens.new_zeros(size)  # the rows by prefix, and then the longest first
        self.made = self.tokens.new_zeros(size, CHUNK)  # since the last read; -1 for broken logits
        self.logprobs = self.floats.new_zeros(size, CHUNK)  # of those tokens
        self.top_ids = self.tokens.new_zeros(size, CHUNK, top)  # the likeliest in their place
        self.top_logprobs = self.floats.new_zeros(size, CHUNK, top)
        self._name_the_fields(slice(size))

    def _name_the_fields(self, some: slice) -> None:
        vars(self).update(Ints(*self.ints[:, some])._asdict())
        vars(self).update(Floats(*self.floats[:, some])._asdict())
        self.last = self.last[:, None]

    def __getitem__(self, some: Any) -> "Rows":
        """As for a tensor: a slice gives a view of those rows, and an index a copy."""
        rows = copy.copy(self)
        for name in ("tokens", "order", "made", "logprobs", "top_ids", "top_logprobs"):
            setattr(rows, name, getattr(self, name)[some])
        rows.ints = self.ints[:, some]
        rows.floats = self.floats[:, some]
        rows._name_the_fields(slice(None))
        return rows

    def admit(self, rows: np.ndarray, ids: np.ndarray, ints: Ints, floats: Floats) -> None:
        """Give these rows new owners, whose tokens after any prefix lie end to end in `ids`."""
        firsts = rows * self.tokens.size(1) + ints.prefix_len
        arrays = [ranges(firsts, ints.length - ints.prefix_len), ids, rows, np.concatenate(ints)]
        places, tokens, targets, fields = put_together(arrays, self.device)
        self.tokens.view(-1).index_copy_(0, places, tokens)
        self.ints.index_copy_(1, targets, fields.view(len(ints), -1))
        self.floats.index_copy_(1, targets, put(np.array(floats, np.float32), self.device))
        self.seed.fill_(int(ints.key[0]))

    def park(self, rows: np.ndarray) -> None:
        self.ints[ZERO_WHEN_PARKED].index_fill_(1, put(rows, self.device), 0)

    def move(self, sources: np.ndarray, targets: np.ndarray) -> None:
        source, target = put(np.stack([sources, targets]), self.device)
        self.tokens[target] = self.tokens[source]
        self.ints[:, target] = self.ints[:, source]
        self.floats[:, target] = self.floats[:, source]
        self.park(sources)

    def slide(self, block_size: int, stride: int) -> None:
        """Each window that has outgrown the block drops its oldest tokens and its prefix."""
        dropped = (self.pos == block_size) * stride
        capacity = self.tokens.size(1)
        columns = dropped[:, None] + torch.arange(capacity, device=self.device)
        self.tokens.copy_(self.tokens.gather(1, columns.clamp_(max=capacity - 1)))
        self.is_new.masked_fill_(dropped > 0, 1)
        self.pos -= dropped
        self.length -= dropped
        self.prefix_len *= dropped == 0

    def draw(self, x: Tensor) -> Tensor:
        return draw_by_key(x, self.key)

    def advance(self, token: Tensor, logits: Tensor) -> None:
        """Add a token (B,) to each row, or -1 if the `logits` that it came from overflowed."""
        finite = logits.amax(1).abs() < torch.inf
        token = token.where(finite, -1)
        self.made.scatter_(1, self.cursor[:, None], token[:, None])
        self.cursor += 1
        self.key += 1

        # A row that ends here parks itself: multiplying by `going` sets its fields to 0.
        going = (self.left > 1) & (token >= 0) & (token != self.end)
        self.left.sub_(1).mul_(going)
        self.pos.add_(1).mul_(going)
        self.last.copy_((token * going)[:, None])
        self.length.copy_(self.pos + 1)
        self.tokens.scatter_(1, self.pos[:, None], self.last)
