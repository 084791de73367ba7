"""What the scheduler hands to a back end, and the back end to its kernels."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.model import Batch


class Sharing(NamedTuple):
    """For n tokens: the shared prefix that each one's text comes after."""

    cache: Tensor  # of the prefixes
    prefix: Tensor  # (n,): a row of that cache
    prefix_len: Tensor  # (n,): the prefix's length; 0 if there is none
    slot: Tensor  # (n,): where in its own row the token's key and value go


class Packed(NamedTuple):
    """Texts that lie end to end, with no padding between them: n tokens in all."""

    ids: Tensor  # (n,)
    pos: Tensor  # (n,): each token's position
    row: Tensor  # (n,): the row of the cache that gets its key and value
    lengths: np.ndarray  # of each text, on the host
    sharing: Sharing | None = None


class RowFields(Batch):
    """A `Batch` whose rows have their own settings, and park themselves when they end.

    `tokens` holds each row's window. A parked row stays at position 0, where attention is free.
    """

    left: Tensor  # tokens still to make; 0 if the row is parked
    end: Tensor  # the token that parks the row, or -1
    prefix: Tensor  # as in `Sharing`. The row's own cache begins at position `prefix_len`.
    prefix_len: Tensor
    order: Tensor  # the rows' numbers: by prefix, and for each prefix the longest row first
    key: Tensor  # decides the next token's random numbers
    temperature: Tensor  # 0 is greedy
    top_k: Tensor
    top_p: Tensor
    penalty: Tensor
    made: Tensor  # (B, CHUNK): the tokens since the host last read; -1 after broken logits
    cursor: Tensor  # where in `made` the next token goes

    def with_settings(self, temperature: float, top_k: int, top_p: float) -> "RowFields":
        """A view of the same rows, in which all have these settings."""
        view = copy.copy(self)
        view.temperature = torch.full_like(self.temperature, temperature)
        view.top_k = torch.full_like(self.top_k, top_k)
        view.top_p = torch.full_like(self.top_p, top_p)
        return view
