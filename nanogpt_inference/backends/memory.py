"""How much memory is free."""

import os
import re
from pathlib import Path

import torch


class DoesNotFit(ValueError):
    """A refusal for want of memory."""


def free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        stats = torch.cuda.memory_stats_as_nested_dict(device)  # flat ones delay the first token
        reserved, used = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]
        idle = reserved["current"] - used["current"]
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


def check_results_fit(name: str, tokens: int, top_logprobs: int) -> None:
    """Python takes about 60 bytes for a token's score, and 130 more for each of its top tokens."""
    needed = tokens * (60 + 130 * top_logprobs)
    if needed > 2**27 and needed > (free := free_memory(torch.device("cpu"))):
        problem = f"{name}: the results need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} are free"
        raise DoesNotFit(
            f"{problem}: split the work" + ", or lower `top_logprobs`" * (top_logprobs > 0)
        )


def is_out_of_memory(error: BaseException) -> bool:
    """torch has an error class for this on a GPU only."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError | DoesNotFit):
        return True
    words = "allocate memory|not enough memory|out of memory|bad_alloc"
    return isinstance(error, RuntimeError) and bool(re.search(words, str(error)))


def number_in(path: str, label: str = "") -> int | None:
    """The number after `label` in one of Linux's status files, if there is one."""
    if not Path(path).exists():
        return None
    found = re.search(rf"(?m)^{label}\s*(\d+)", Path(path).read_text())
    return int(found[1]) if found else None
