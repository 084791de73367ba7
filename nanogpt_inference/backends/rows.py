"""What the scheduler keeps on the device for each row."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends import sampling as draws
from nanogpt_inference.backends.operands import RowFields
from nanogpt_inference.backends.packed import spread
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.model import round_up

CHUNK = 16  # the most steps between two reads


class Ints(NamedTuple):
    """The rows' integer fields, as arrays or tensors. `RowFields` and `Batch` explain them."""

    left: Any
    pos: Any
    last: Any
    prefix_len: Any
    prefix: Any
    length: Any
    key: Any
    top_k: Any
    end: Any
    cursor: Any


class Floats(NamedTuple):
    temperature: Any
    top_p: Any
    penalty: Any


ZERO_WHEN_PARKED = slice(Ints._fields.index("prefix_len") + 1)  # the fields up to that one


class Rows(RowFields):
    """The fields lie in two tensors, so that a row comes, moves or parks in few operations."""

    def __init__(self, size: int, capacity: int, device: torch.device, top: int = 0) -> None:
        self.device = device
        self.tokens = torch.zeros(size, capacity + 1, dtype=torch.long, device=device)
        self.seed = self.tokens.new_zeros(1)
        aligned = round_up(size, 16)  # or Triton would compile again for each alignment of a field
        self.ints = self.tokens.new_zeros(len(Ints._fields), aligned)
        self.floats = self.tokens.new_zeros(len(Floats._fields), aligned, dtype=torch.float32)
        self.order = self.tokens.new_zeros(size)
        self.made = self.tokens.new_zeros(size, CHUNK)
        self.logprobs = self.floats.new_zeros(size, CHUNK)  # of the tokens in `made`
        self.top_ids = self.tokens.new_zeros(size, CHUNK, top)  # the likeliest in their place
        self.top_logprobs = self.floats.new_zeros(size, CHUNK, top)
        self._name_the_fields(size)

    def _name_the_fields(self, n: int) -> None:
        vars(self).update(Ints(*self.ints[:, :n])._asdict())
        vars(self).update(Floats(*self.floats[:, :n])._asdict())
        self.last = self.last[:, None]

    def first(self, n: int) -> "Rows":
        """A view of the first `n` rows."""
        view = copy.copy(self)
        view.tokens = self.tokens[:n]
        view.order = self.order[:n]
        view.made = self.made[:n]
        view.logprobs = self.logprobs[:n]
        view.top_ids = self.top_ids[:n]
        view.top_logprobs = self.top_logprobs[:n]
        view._name_the_fields(n)
        return view

    def admit(self, rows: np.ndarray, ids: np.ndarray, ints: Ints, floats: Floats) -> None:
        """Give these rows new owners, whose tokens after any prefix lie end to end in `ids`."""
        row, own = spread(rows, ints.length - ints.prefix_len)
        pos = own + ints.prefix_len.repeat(ints.length - ints.prefix_len)
        places, tokens = put(np.stack([row * self.tokens.size(1) + pos, ids]), self.device)
        self.tokens.view(-1).index_copy_(0, places, tokens)

        sent = put(np.stack([rows, *ints]), self.device)
        targets, fields = sent[0], sent[1:]
        self.ints.index_copy_(1, targets, fields)
        self.floats.index_copy_(1, targets, put(np.array(floats, np.float32), self.device))
        self.seed.copy_(Ints(*fields).key[:1])

    def park(self, rows: np.ndarray) -> None:
        self.ints[ZERO_WHEN_PARKED].index_fill_(1, put(rows, self.device), 0)

    def move(self, sources: np.ndarray, targets: np.ndarray) -> None:
        source, target = put(np.stack([sources, targets]), self.device)
        self.tokens[target] = self.tokens[source]
        self.ints[:, target] = self.ints[:, source]
        self.floats[:, target] = self.floats[:, source]
        self.park(sources)

    def slide(self, block_size: int, stride: int) -> None:
        """Each window that has outgrown the block drops its oldest tokens, and leaves its prefix."""
        dropped = (self.pos == block_size) * stride
        kept = self.read(back=self.length - dropped, n=self.tokens.size(1))
        self.tokens.copy_(kept)
        self.pos -= dropped
        self.length -= dropped
        self.prefix_len *= dropped == 0

    def draw(self, x: Tensor) -> Tensor:
        return draws.draw(x, self.key)

    def append(self, token: Tensor, logits: Tensor) -> None:
        finite = logits.amax(1).abs() < torch.inf
        token = token.long().where(finite, -1)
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
