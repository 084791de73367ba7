"""How much memory is free, and how many rows fit in it."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from nanogpt_inference.model import Decoder

PREFILL_TOKENS = 16384  # in one pass, which bounds the memory for activations


def round_up(n: Any, multiple: int) -> Any:
    return -(-n // multiple) * multiple


def window_size(length: Any, block_size: int, stride: int) -> Any:
    """How many of its last tokens a text shows the model, for an int or an array of lengths.

    With block_size 8 and stride 3, lengths 7, 8, 9, 10, 11, 12 give 7, 8, 6, 7, 8, 6.
    """
    return length - (length > block_size) * round_up(length - block_size, stride)


def rows_that_fit(decoder: Decoder, length: int) -> int:
    """A cautious estimate of how many texts of `length` tokens can be generated at once."""
    c, size = decoder.model.config, decoder.model.lm_head.weight.element_size()
    window = min(round_up(length, 8), c.block_size)
    activations = 16 * c.n_embd * size  # of one token, within one block
    row = 32 * c.vocab_size + 8 * length  # the sampler's copies of the logits, and the ids
    free = 0.9 * free_memory(decoder.device) + sum(kv.nbytes for kv in decoder.cache)
    if not decoder.engine.cache:
        return int(free // (row + window * activations))
    row += window * 2 * c.n_layer * c.n_embd * size
    # Prefill holds the activations of all rows, or of PREFILL_TOKENS tokens if that is less.
    in_one_pass = free // (row + window * activations)
    return int(max(in_one_pass, (free - PREFILL_TOKENS * activations) // row))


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
