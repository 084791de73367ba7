"""Refusals that several parts have in common."""

import math
import re
from dataclasses import fields
from typing import Any

import torch

from nanogpt_inference.common import dtype_of
from nanogpt_inference.model import GPT, GPTConfig, Sampling

MAX_TOP_LOGPROBS = 1024


class Unavailable(ValueError):
    """This machine or model cannot run the engine."""


def check(name: str, value: Any, low: float, high: float = math.inf, whole: bool = True) -> Any:
    """Refuse a value that is out of range, or no number, or with `whole`, no integer."""
    is_number = hasattr(value, "__index__" if whole else "__float__")
    if not is_number or isinstance(value, bool) or not low <= value <= high:
        kind = "whole number" if whole else "number"
        raise ValueError(f"{name} must be a {kind} from {low} to {high}, not {value!r}")
    return value


def checked_sampling(temperature: Any, top_k: Any, top_p: Any) -> Sampling:
    check("temperature", temperature, 0, 1e30, whole=False)
    if top_k is not None:
        check("top_k", top_k, 0)
    if top_p is not None:
        check("top_p", top_p, 0, 1, whole=False)
    return Sampling(temperature, top_k, top_p)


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


def cause_of(error: BaseException) -> str:
    """One line of an error. In a build's long log, that is the first line that names a fault."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    faults = [line for line in lines if re.search(r"error\b ?:|fatal|not found", line, re.I)]
    line = faults[0] if faults else lines[-1] if lines else ""
    return f"{type(error).__name__}: {line[-200:]}"
