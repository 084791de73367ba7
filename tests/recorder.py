"""CUDA graphs for a CPU: log a step's ATen calls once, and replay them on the same tensors.

As in a real graph, Python does not run again, capture changes nothing, and waiting for a value is
an error.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def harmless_like(tensor):
    """At capture only a result's shape matters. 0 is safe as an index, and 1 as a probability."""
    return torch.full_like(tensor, int(tensor.is_floating_point()))


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, (
            "a graph cannot wait for a value"
        )
        kwargs = kwargs or {}
        if op.is_view or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self.calls.append((op, args, kwargs, []))
            return kwargs.get("out", args[0])
        result = op(*tree_map_only(torch.Tensor, harmless_like, args), **kwargs)
        self.calls.append((op, args, kwargs, tree_leaves(result)))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, results in self.calls:
            for old, new in zip(results, tree_leaves(op(*args, **kwargs)), strict=False):
                old.copy_(new)

    def pool(self):
        return None


class Stream:
    """A CPU runs everything in order, so there is nothing to wait for."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


def install(replace):
    """Put these in torch's place, by a function like `setattr`."""
    replace(torch.cuda, "CUDAGraph", Graph)
    replace(torch.cuda, "graph", lambda graph, *_, **__: graph)
    replace(torch.cuda, "Stream", Stream)
    replace(torch.cuda, "current_stream", Stream)
