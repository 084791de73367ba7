"""Small things that every part of the package needs."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nanogpt_inference import model as model_py

_SETTINGS_LOCK = threading.RLock()


def device_of(model: nn.Module) -> torch.device:
    return _a_vector_of(model).device


def dtype_of(model: nn.Module) -> torch.dtype:
    """That of its activations. Its matrices may be stored in a narrower one."""
    return _a_vector_of(model).dtype


def _a_vector_of(model: nn.Module) -> Tensor:
    vector = next((p for p in model.parameters() if p.dim() == 1), None)
    return next(model.parameters()) if vector is None else vector


def round_up(n: Any, multiple: int) -> Any:
    return (n + multiple - 1) // multiple * multiple


class Threads(ThreadPoolExecutor):
    """Once the main thread has ended, Python's own takes no more work. Then the caller does it."""

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future:
        with suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        done: Future = Future()
        done.set_result(self.when_refused(partial(function, *args, **kwargs)))
        return done

    def when_refused(self, work: Callable[[], Any]) -> Any:
        return work()


@contextmanager
def generating(device: torch.device, graphs: bool = False) -> Iterator[None]:
    """model.py's settings for a step. On a GPU one of them is global, so threads take turns."""
    lock = _SETTINGS_LOCK if device.type == "cuda" else nullcontext()
    with lock, model_py.generating(device, graphs):
        yield
