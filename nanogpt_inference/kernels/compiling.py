"""Compile kernels in parallel, and before they are needed.

To learn which kernels a step needs, rehearse it: its Python runs, but `launch` only takes notes.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

Step = Callable[[], Any]

# Part of Triton's compiler is Python. After each torch call, the thread that feeds the GPU would
# wait 5 ms to get the interpreter back from it. So while kernels compile, threads switch sooner.
SWITCH_SECONDS = 5e-5


@dataclass(frozen=True)
class Pointer:
    """All that the compiler asks of a tensor. The tensor itself would keep a cache alive."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment


class Launch(NamedTuple):
    kernel: Any
    device: torch.device
    args: list
    options: dict[str, Any]

    @property
    def variant(self) -> tuple:
        """Callers pass constants by name. Those and the pointers tell a kernel's variants apart."""
        pointers = [arg if isinstance(arg, Pointer) else arg is None for arg in self.args]
        return self.kernel.__name__, self.device, *pointers, *self.options.items()


class Rehearsal(threading.local):
    launches: dict[tuple, Launch] | None = None  # one of each variant

    def note(self, kernel: Any, args: tuple, options: dict[str, Any]) -> None:
        assert self.launches is not None
        plain = [Pointer(a.dtype, a.data_ptr() % 16) if isinstance(a, Tensor) else a for a in args]
        launch = Launch(kernel, args[0].device, plain, options)
        self.launches[launch.variant] = launch


class QuickSwitches:
    """Shortens Python's switch interval for as long as any thread is within this context."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.within = 0

    def __enter__(self) -> None:
        with self.lock:
            if self.within == 0:
                self.usual = sys.getswitchinterval()
                sys.setswitchinterval(SWITCH_SECONDS)
            self.within += 1

    def __exit__(self, *_: Any) -> None:
        with self.lock:
            self.within -= 1
            if self.within == 0:
                sys.setswitchinterval(self.usual)


rehearsal = Rehearsal()
_quick_switches = QuickSwitches()
_builds: dict[tuple, Future] = {}  # by variant
_builds_lock = threading.Lock()
_compilers = ThreadPoolExecutor()
# Kernels for later queue here, and go to the compilers a few at a time. So one that is needed now
# does not wait behind them, and neither does Python's exit, after which the compilers take no more.
_queue = ThreadPoolExecutor(4)


def compile_together(step: Step) -> None:
    """Compile the step's kernels, and wait for them."""
    builds = [_begin(launch) for launch in _rehearse(step)]
    if wait(builds, timeout=2).not_done:
        warnings.warn("compiling GPU kernels for this model; later runs reuse them", stacklevel=1)
    for build in builds:
        build.result()


def compile_ahead(first: Step, later: Iterable[Step]) -> None:
    """Begin with all kernels of the first step at once. Those of the others follow, in order."""
    for launch in _rehearse(first):
        _begin(launch)
    for step in later:
        for launch in _rehearse(step):
            _queue.submit(lambda launch: _begin(launch).result(), launch)


def _rehearse(step: Step) -> list[Launch]:
    launches: dict[tuple, Launch] = {}
    rehearsal.launches = launches
    try:
        step()
    finally:
        rehearsal.launches = None
    return list(launches.values())


def _begin(launch: Launch) -> Future:
    with _builds_lock:
        if launch.variant not in _builds:
            _builds[launch.variant] = _compilers.submit(_compile, launch)
        return _builds[launch.variant]


def _compile(launch: Launch) -> None:
    """It loads nothing on the GPU, where another thread may be capturing."""
    with torch.cuda.device(launch.device), _quick_switches:
        built = launch.kernel.warmup(*launch.args, grid=(1,), **launch.options)
        triton.runtime.driver.active.launcher_cls(built.src, built.metadata)  # may compile C
