"""Compile kernels in parallel, and before they are needed.

To learn which kernels a step needs, rehearse it: its Python runs, but `launch` only takes notes.
"""

import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from nanogpt_inference.common import Threads

Step = Callable[[], Any]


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


class Pool(Threads):
    def when_refused(self, work: Step) -> None:
        """Drop it. A launch then compiles its own kernel."""


rehearsal = Rehearsal()
_builds: dict[tuple, Future] = {}  # by variant
_builds_lock = threading.Lock()
BACKGROUND_BUILDS = 3  # Triton's front end holds the GIL, so more would starve the running job
TRIES = 5
STEP_KERNELS = 12  # about as many different kernels as one step has
_compilers = Pool(BACKGROUND_BUILDS + STEP_KERNELS)
# Kernels for later wait in this queue, which hands them to the compilers a few at a time.
# That leaves compilers free for a kernel that is needed now.
# It also keeps Python's exit quick: the compilers then drop whatever is still in the queue.
_queue = Pool(BACKGROUND_BUILDS)


def compile_together(step: Step) -> None:
    """Compile the step's kernels, and wait for them."""
    if rehearsal.launches is not None:  # it is a part of a step that is being rehearsed
        return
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
        build = _builds.get(launch.variant)
        if build is None or (build.done() and build.exception()):
            _builds[launch.variant] = _compilers.submit(undisturbed, _compile, launch)
        return _builds[launch.variant]


def undisturbed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Call a function that may compile.

    Before Python 3.11.8 and 3.12.2, two threads that parse code at once can get a SystemError
    (CPython's gh-106905). Another try then works.
    """
    for tries_left in reversed(range(TRIES)):
        try:
            with _signals_blocked():
                return function(*args, **kwargs)
        except Exception as error:
            if not tries_left or not _comes_from_a_system_error(error):
                raise


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Ctrl-C would also kill the assembler, and Triton would print its input among our samples.

    A program inherits the blocked signals of the thread that starts it. Python still handles them.
    """
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _comes_from_a_system_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, SystemError):
        error = error.__cause__ or error.__context__
    return error is not None


def _compile(launch: Launch) -> None:
    """It loads nothing on the GPU, where another thread may be capturing."""
    with torch.cuda.device(launch.device):
        built = launch.kernel.warmup(*launch.args, grid=(1,), **launch.options)
        triton.runtime.driver.active.launcher_cls(built.src, built.metadata)  # may compile C
