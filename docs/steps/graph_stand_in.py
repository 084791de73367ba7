"""CUDA graphs without a GPU: note a step's torch operations once, and repeat them on replay.

It is no faster, but it breaks what a real graph breaks. Python does not run again, a replay uses
the very tensors that were recorded, recording changes nothing, and waiting for a value is an error.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def harmless_like(tensor: Tensor) -> Tensor:
    """At capture only a result's shape matters. 0 is safe as an index, and 1 as a probability."""
    return torch.full_like(tensor, int(tensor.is_floating_point()))


class Graph(TorchDispatchMode):
    """Within `with graph:`, torch hands every operation to `__torch_dispatch__`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple] = []  # an operation, its arguments, and the tensors that it made

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a graph cannot wait for a value")
        kwargs = kwargs or {}
        if op.is_view or op is torch.ops.aten._unsafe_view.default:  # no work, only an address
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self.calls.append((op, args, kwargs, []))
            return kwargs.get("out", args[0])
        result = op(*tree_map_only(Tensor, harmless_like, args), **kwargs)
        self.calls.append((op, args, kwargs, tree_leaves(result)))
        return result

    @torch.no_grad()
    def replay(self) -> None:
        for op, args, kwargs, results in self.calls:
            for old, new in zip(results, tree_leaves(op(*args, **kwargs)), strict=False):
                old.copy_(new)

    def pool(self) -> None:
        return None


class Stream:
    """A CPU runs everything in order, so there is nothing to wait for."""

    def __init__(self, device: Any = None) -> None:
        pass

    def wait_stream(self, other: Any) -> None:
        pass


def install(replace: Callable[[Any, str, Any], None] = setattr) -> None:
    """Put these in torch's place."""
    replace(torch.cuda, "CUDAGraph", Graph)
    replace(torch.cuda, "graph", lambda graph, *_, **__: graph)
    replace(torch.cuda, "Stream", Stream)
    replace(torch.cuda, "current_stream", Stream)
    replace(torch.cuda, "current_device", lambda: 0)
    replace(torch.cuda, "stream", nullcontext)
