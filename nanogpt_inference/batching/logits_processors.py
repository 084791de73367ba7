"""What stands between the model's logits and the draw.

Each takes the logits and the rows, and returns new logits. Those that it takes stay as they are.
A user's functions come last. They are Python, so they run between two graphs.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.rows import Rows
from nanogpt_inference.backends.transfers import put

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


@torch.no_grad()
def call_users(
    functions: Sequence[Callable],
    scores: Tensor,
    tokens: Tensor,
    rows: np.ndarray,
    lengths: np.ndarray,
) -> None:
    """Change these rows of `scores`, whose windows in `tokens` have these lengths.

    The functions take no padding, so rows go in groups of one length. They get copies to keep.
    """
    groups = defaultdict(list)
    for row, length in zip(rows.tolist(), lengths.tolist(), strict=True):
        groups[length].append(row)
    for length, group in groups.items():
        are_neighbours = group[-1] - group[0] == len(group) - 1  # a slice needs no transfer
        some = (
            slice(group[0], group[-1] + 1)
            if are_neighbours
            else put(np.array(group), scores.device)
        )
        input_ids = tokens[some, :length].clone()
        result = scores[some].clone()
        for function in functions:
            result = _checked(function(input_ids, result), result.shape)
        scores[some] = result.to(scores)


def _checked(result: Any, shape: torch.Size) -> Tensor:
    if isinstance(result, Tensor) and result.shape == shape and result.is_floating_point():
        return result
    found = type(result).__name__
    if isinstance(result, Tensor):
        found = f"{result.dtype} of the shape {tuple(result.shape)}"
    expected = f"a tensor of floats with the shape of its scores, {tuple(shape)}"
    raise ValueError(f"`logits_processor` must return {expected}, not {found}")
