"""The CUDA graphs of one back end."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from nanogpt_inference.model import capture

MAX_GRAPHS = 96


class Graphs:
    """A graph knows only addresses. So these hold on to the weights and caches that they use."""

    def __init__(self, model: nn.Module, caches: Sequence[Tensor]) -> None:
        self.weights = [p.data for p in model.parameters()]
        self.caches = caches
        self.captured: dict[tuple, torch.cuda.CUDAGraph] = {}

    def may_use(self, cache: Tensor) -> bool:
        return cache.data_ptr() in map(Tensor.data_ptr, self.caches)

    def capture(self, key: tuple, step: Callable[[], None]) -> None:
        """Take the step, and keep its graph. If there are too many, the oldest goes."""
        pool = next((graph.pool() for graph in self.captured.values()), None)
        self.captured[key] = capture(step, pool)
        if len(self.captured) > MAX_GRAPHS:
            del self.captured[next(iter(self.captured))]
