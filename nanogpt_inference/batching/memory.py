"""How much memory is free, and how many rows fit in it."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanogpt_inference.backends.choice import backend_for
from nanogpt_inference.backends.interface import PREFILL_TOKENS, Backend
from nanogpt_inference.backends.padding import SCRATCH_BYTES
from nanogpt_inference.batching.request import Request
from nanogpt_inference.model import GPT, Decoder, round_up


class Plan(NamedTuple):
    """The sizes of a job's table."""

    rows: int
    spare: bool  # one more row keeps a prompt's cache for its later samples
    length: int  # of the longest text, once it is finished
    capacity: int  # slots in a row


def window_size(length: Any, block_size: int, stride: int) -> Any:
    """How many of its last tokens a text shows the model, for an int or an array of lengths.

    With block_size 8 and stride 3, lengths 7, 8, 9, 10, 11, 12 give 7, 8, 6, 7, 8, 6.
    """
    dropped = round_up(length - block_size, stride)
    return length - (length > block_size) * dropped


def capacity_for(model: GPT, backend: Backend, length: int) -> int:
    return min(round_up(length, backend.traits.slot_multiple), model.config.block_size)


def new_cache(model: GPT, backend: Backend, rows: int, capacity: int) -> Tensor:
    H = model.config.n_head
    shape = (backend.cached_layers, 2, rows, H, capacity, model.config.n_embd // H)
    return torch.zeros(shape, dtype=backend.dtype, device=backend.device)


def batch_size_for(decoder: Decoder, request: Request, samples: int, length: int) -> int:
    """For a job of so many samples: what the request asks for, or else what suits and fits."""
    fits = rows_that_fit(decoder, length)
    if request.num_samples > 1 and 1 < fits < samples:
        fits -= 1  # for the spare row
    if fits < 1:
        raise ValueError("not even one sample fits in memory: lower `max_new_tokens`")
    size = request.batch_size
    if size is None:
        size = min(fits, backend_for(decoder).traits.batch_size)
        if size > request.num_samples:
            size -= size % request.num_samples  # so that a prompt's samples start together
    size = min(size, samples)
    if size > fits:
        raise ValueError(f"{size} samples do not fit in memory: lower `batch_size` to {fits}")
    return size


def rows_that_fit(decoder: Decoder, length: int) -> int:
    """A cautious estimate of how many texts of `length` tokens can be generated at once."""
    config = decoder.model.config
    backend = backend_for(decoder)
    capacity = capacity_for(decoder.model, backend, length)
    free = 0.9 * free_memory(backend.device) + sum(kv.nbytes for kv in decoder.cache)

    # In bytes:
    cached_token = 2 * backend.cached_layers * config.n_embd * backend.dtype.itemsize
    token_in_a_pass = 16 * config.n_embd * backend.dtype.itemsize  # activations, in one block
    sampling = 32 * config.vocab_size  # the sampler copies the logits
    row = sampling + capacity * (cached_token + 8)

    # A prefill holds the tokens of all rows, or as many as one pass takes if that is less.
    if_one_pass_takes_all = free // (row + capacity * (token_in_a_pass + cached_token))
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
