"""Run a function of the C kernel on torch's threads, and let Ctrl-C end it."""

import ctypes
import functools
from typing import Any

import torch

from nanogpt_inference import common


class Threads(ctypes.Structure):
    _fields_ = [
        ("start", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("interrupted", ctypes.c_int64),
    ]


@functools.cache
def _start_of_openmp() -> int | None:
    """The function that starts threads, in the OpenMP library that torch has loaded, if it has one.

    GCC's, LLVM's and Intel's libraries all have it under this name.
    """
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(start, ctypes.c_void_p).value if start else None


def call(function: Any, *arguments: Any, takes_long: bool = False) -> None:
    """Run a C function. torch's profiler cannot see into C, so we name the call for it."""
    if not torch.autograd._profiler_enabled():
        return _call(function, arguments, takes_long)
    with torch.profiler.record_function(f"{function.__name__} (C)"):
        _call(function, arguments, takes_long)


def _call(function: Any, arguments: tuple, takes_long: bool) -> None:
    """Python handles no signal in a thread that is in C. So a long call runs in another thread."""
    start = _start_of_openmp()
    threads = Threads(start, torch.get_num_threads() if start else 1)
    run = functools.partial(function, *arguments, ctypes.byref(threads))
    if takes_long:
        with common.Threads(1) as caller:
            try:
                status = caller.submit(run).result()
            finally:
                threads.interrupted = True  # which matters only if the call has not ended
    else:
        status = run()
    if status == 1:
        raise MemoryError("out of memory")
    if status == 2:
        raise ValueError("a token id, a position or a slot of the cache is out of range")
