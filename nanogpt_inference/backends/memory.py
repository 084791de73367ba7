"""How much memory is free, and how many rows fit in it."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from nanogpt_inference.backends.choice import backend_for
from nanogpt_inference.backends.interface import PREFILL_TOKENS, Backend
from nanogpt_inference.backends.padding import SCRATCH_BYTES
from nanogpt_inference.model import GPT, Decoder, device_of, round_up


def window_size(length: Any, block_size: int, stride: int) -> Any:
    """How many of its last tokens a text shows the model, for an int or an array of lengths.

    With block_size 8 and stride 3, lengths 7, 8, 9, 10, 11, 12 give 7, 8, 6, 7, 8, 6.
    """
    dropped = round_up(length - block_size, stride)
    return length - (length > block_size) * dropped


def capacity_for(model: GPT, backend: Backend, length: int) -> int:
    return min(round_up(length, backend.traits.slot_multiple), model.config.block_size)


def slot_bytes(backend: Backend) -> int:
    """For one cached token, with its id."""
    return backend.cache_spec.token_bytes + 8


def usable_bytes(decoder: Decoder) -> float:
    """For a new table, which would replace the decoder's present one."""
    held = sum(kv.nbytes for kv in decoder.cache)
    if decoder.table:
        held += decoder.table.prefixes.cache.nbytes
    return 0.9 * free_memory(device_of(decoder.model)) + held


def rows_that_fit(decoder: Decoder, length: int, free: float | None = None) -> int:
    """A cautious estimate of how many rows of `length` slots fit in memory, or in `free` bytes."""
    model = decoder.model
    backend = backend_for(decoder)
    capacity = capacity_for(model, backend, length)
    free = usable_bytes(decoder) if free is None else free

    # In bytes:
    slot = slot_bytes(backend)
    token_in_a_pass = 16 * model.config.n_embd * backend.dtype.itemsize  # activations in one block
    sampling = 32 * model.config.vocab_size  # the sampler copies the logits
    row = sampling + capacity * slot

    # A prefill holds the tokens of all rows, or as many as one pass takes if that is less.
    if_one_pass_takes_all = free // (row + capacity * (token_in_a_pass + slot))
    largest_pass = 2 * (PREFILL_TOKENS * token_in_a_pass + SCRATCH_BYTES)
    return int(max(if_one_pass_takes_all, (free - largest_pass) // row))


def free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if available_kb := number_in("/proc/meminfo", "MemAvailable:"):
        containers_limit = number_in("/sys/fs/cgroup/memory.max") or float("inf")
        containers_use = number_in("/sys/fs/cgroup/memory.stat", "anon") or 0
        return min(available_kb * 1024, containers_limit - containers_use)
    if hasattr(os, "sysconf"):  # macOS tells only the total
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    return 2**40  # Windows: unknown, so no limit


def is_out_of_memory(error: BaseException) -> bool:
    """torch has an error class for this on a GPU only."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    words = "allocate memory|not enough memory|out of memory|bad_alloc"
    return isinstance(error, RuntimeError) and bool(re.search(words, str(error)))


def number_in(path: str, label: str = "") -> int | None:
    """The number after `label` in one of Linux's status files, if there is one."""
    if not Path(path).exists():
        return None
    found = re.search(rf"(?m)^{label}\s*(\d+)", Path(path).read_text())
    return int(found[1]) if found else None
