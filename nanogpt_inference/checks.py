"""Refusals that generating and scoring have in common."""

from dataclasses import fields
from typing import Any

import torch

from nanogpt_inference.model import GPT, GPTConfig, check, dtype_of

MAX_TOP_LOGPROBS = 1024


def window_for(config: GPTConfig, window: int | None) -> int:
    return config.block_size if window is None else check("`window`", window, 1, config.block_size)


def check_top(config: GPTConfig, top_logprobs: int) -> int:
    most = min(MAX_TOP_LOGPROBS, config.unpadded_vocab_size)
    return check("`top_logprobs`", top_logprobs, 0, most)


def check_switches(settings: Any) -> None:
    """Of a dataclass: each field whose default is True or False."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        if isinstance(field.default, bool) and value not in (True, False):
            raise ValueError(f"`{field.name}` must be True or False, not {value!r}")


def check_text(name: str, text: Any) -> None:
    if not isinstance(text, str):
        raise ValueError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode: write it as UTF-8") from None


def overflow(model: GPT, name: str) -> FloatingPointError:
    dtype = dtype_of(model)
    remedy = "set `dtype` to bfloat16 or float32" if dtype == torch.half else "check the weights"
    return FloatingPointError(f"{name}: the logits are NaN or infinite in {dtype}: {remedy}")
