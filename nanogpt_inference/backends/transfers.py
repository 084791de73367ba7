"""Copies between the host and the device that do not wait for the steps queued there."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Wait = Callable[..., list[np.ndarray]]


def put(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if device.type != "cuda":
        return tensor.to(device)
    pinned = torch.empty_like(tensor, pin_memory=True)
    pinned.numpy()[...] = values  # `Tensor.pin_memory` takes several times as long
    return pinned.to(device, non_blocking=True)


def put_together(arrays: Sequence[Any], device: torch.device) -> Sequence[Tensor]:
    """Integer arrays as int64 tensors, in one copy.

    Each is aligned to 16 bytes, since Triton would compile a kernel again for one that is not.
    """
    sizes = []
    for values in arrays:
        sizes += [len(values), len(values) % 2]
    padding = np.zeros(1, np.int64)
    parts = [part for values in arrays for part in (values, padding[: len(values) % 2])]
    return put(np.concatenate(parts), device).split_with_sizes(sizes)[::2]


def fetch_later(tensors: Sequence[Tensor]) -> Wait:
    """Queue a copy of each tensor to the host. Call the result to wait for them.

    That call may be given chores, which are small functions. It runs them one by one while it
    waits, and drops the rest once the copies have come.
    """
    device = tensors[0].device
    queued = device.type == "cuda"
    copies = [tensor.to("cpu", non_blocking=queued, copy=True) for tensor in tensors]
    done = torch.cuda.current_stream(device).record_event() if queued else None

    def wait(chores: Iterable[Callable[[], Any]] = ()) -> list[np.ndarray]:
        if done is not None:
            for chore in chores:
                if done.query():
                    break
                chore()
            done.synchronize()
        return [copy.numpy() for copy in copies]

    return wait
