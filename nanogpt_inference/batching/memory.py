"""How much memory is free, and how many rows fit in it."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from nanogpt_inference.model import GPT, Decoder, round_up

PREFILL_TOKENS = 16384  # in one pass, which bounds the memory for activations
SCRATCH_BYTES = 2**28


def window_size(length: Any, block_size: int, stride: int) -> Any:
    """How many of its last tokens a text shows the model, for an int or an array of lengths.

    With block_size 8 and stride 3, lengths 7, 8, 9, 10, 11, 12 give 7, 8, 6, 7, 8, 6.
    """
    return length - (length > block_size) * round_up(length - block_size, stride)


def capacity_for(model: GPT, length: int) -> int:
    """A slot's size. On a GPU it is generous, so that the next job can keep the cache and its graphs."""
    return min(round_up(length, 64 if model.lm_head.weight.is_cuda else 8), model.config.block_size)


def _cached_token_bytes(model: GPT) -> int:
    return 2 * model.config.n_layer * model.config.n_embd * model.lm_head.weight.element_size()


def scratch_tokens(model: GPT) -> int:
    """How many tokens' keys and values may be on their way to the cache."""
    return max(1, min(PREFILL_TOKENS, SCRATCH_BYTES // _cached_token_bytes(model)))


def rows_that_fit(decoder: Decoder, length: int) -> int:
    """A cautious estimate of how many texts of `length` tokens can be generated at once."""
    model, window = decoder.model, capacity_for(decoder.model, length)
    cached = _cached_token_bytes(model) if decoder.engine.cache else 0
    # Of a token, in one block.
    activations = 16 * model.config.n_embd * model.lm_head.weight.element_size()
    row = 32 * model.config.vocab_size + window * (cached + 8)  # the sampler copies the logits
    free = 0.9 * free_memory(decoder.device) + sum(kv.nbytes for kv in decoder.cache)
    # A prefill holds the tokens of all rows, or as many as one pass takes if that is less.
    in_one_pass = free // (row + window * (activations + cached))
    return int(
        max(in_one_pass, (free - 2 * PREFILL_TOKENS * activations - 2 * SCRATCH_BYTES) // row)
    )


def free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if available := number_in("/proc/meminfo", "MemAvailable:"):
        limit = number_in("/sys/fs/cgroup/memory.max") or float("inf")  # a container's
        return min(available * 1024, limit - (number_in("/sys/fs/cgroup/memory.stat", "anon") or 0))
    if hasattr(os, "sysconf"):  # macOS tells only the total
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    return 2**40  # Windows: unknown, so no limit


def number_in(path: str, label: str = "") -> int | None:
    """The number after `label` in one of Linux's status files, if there is one."""
    found = Path(path).exists() and re.search(rf"(?m)^{label}\s*(\d+)", Path(path).read_text())
    return int(found[1]) if found else None
