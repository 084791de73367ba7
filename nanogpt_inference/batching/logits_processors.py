"""What stands between the model's logits and the draw.

Each takes the logits and the rows, and returns new logits. Those that it takes stay as they are.
A user's functions come last, in user_processors.py.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nanogpt_inference.backends.rows import Rows

LogitsProcessor = Callable[[Tensor, Rows], Tensor]


def add_bias(bias: Tensor, logits: Tensor, rows: Rows) -> Tensor:
    return logits + bias[: logits.size(1)]


def penalise_repetition(logits: Tensor, rows: Rows) -> Tensor:
    """As in transformers: the logit of each token in the window moves down by a factor, once."""
    in_window = torch.arange(rows.tokens.size(1), device=logits.device) <= rows.pos[:, None]
    seen = rows.tokens.where(in_window, rows.last)
    old = logits.gather(1, seen)
    penalty = rows.penalty[:, None]
    return logits.scatter(1, seen, torch.where(old < 0, old * penalty, old / penalty))
