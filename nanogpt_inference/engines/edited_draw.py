"""Run a `Batch.draw` that was edited in model.py.

A job's rows have a draw of their own, which gives each sample its own random numbers. It would
hide the edit. So the edited one runs instead, a row at a time, with torch seeded by that row's key.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanogpt_inference.backends.rows import Rows
from nanogpt_inference.model import Batch, Sampling


def with_edited_draw(sampler: Callable, logits: Tensor, sampling: Sampling, rows: Rows) -> Tensor:
    batch: Any = copy.copy(rows)
    batch.draw = partial(_draw, rows)
    return sampler(logits, sampling, batch)


def _draw(rows: Rows, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    tokens = []
    with torch.random.fork_rng(range(torch.cuda.device_count()) if x.is_cuda else []):
        for row, key in enumerate(rows.key.tolist()):
            torch.manual_seed(key)
            tokens.append(Batch.draw(rows[row : row + 1], x[row, None], *args, **kwargs))
    return torch.cat(tokens)
