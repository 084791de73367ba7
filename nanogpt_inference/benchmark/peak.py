"""Peak memory."""

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path

import torch

from nanogpt_inference.backends.memory import number_in


def watch_memory(device: torch.device) -> Callable[[], float | None]:
    """Start a new peak, and return its reader: tensors on a GPU, the whole process on a CPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        return lambda: torch.cuda.max_memory_allocated(device)
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # give back what earlier rows freed
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:  # only Linux, with glibc, can restart the peak
        return lambda: None
    return lambda: (number_in("/proc/self/status", "VmHWM:") or 0) * 1024
