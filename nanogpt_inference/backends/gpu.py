"""The back end for the fused engine's Triton kernels."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.choice import FusedEngine
from nanogpt_inference.backends.interface import PREFILL_TOKENS, Filters
from nanogpt_inference.backends.torch_form import TorchBackend
from nanogpt_inference.kernels import forward, sampler, tiles
from nanogpt_inference.kernels.launch import compile_together
from nanogpt_inference.kernels.operands import Packed, RowFields
from nanogpt_inference.model import Sampling, generating

# A prefill is padded to one of these numbers of tokens, and each has a graph.
PACKED_SIZES = (64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288)


def engine() -> FusedEngine:
    return FusedEngine(
        cache=True,
        sampler=sampler.sample,
        graphs=True,
        whole_cache=True,
        prefill=forward.prefill,
        decode=forward.decode,
        backend=GpuBackend,
        original=engine,
    )


class GpuBackend(TorchBackend):
    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        if cache is not None and wanted is None and self.engine.graphs:
            self._replay_fill(tokens, cache)
            return None
        layers = None if cache is None else list(cache)
        with generating(self.device):
            return forward.packed(self.model, tokens.ids, tokens.row, tokens.pos, layers, wanted)

    @cached_property
    @torch.inference_mode(False)
    def _inputs(self) -> Tensor:
        """Where the prefill's graphs find their tokens: ids, positions and rows."""
        most = max(PREFILL_TOKENS, self.model.config.block_size)
        return torch.zeros(3, most, dtype=torch.long, device=self.device)

    def _replay_fill(self, tokens: Packed, cache: Tensor) -> None:
        n = len(tokens.ids)
        size = min(size for size in (*PACKED_SIZES, self._inputs.size(1)) if size >= n)
        ids, pos, row = self._inputs[:, :size]
        self._inputs[:, :n] = torch.stack([tokens.ids, tokens.pos, tokens.row])
        self._inputs[:, n:size] = 0
        row[n:] = -1  # padding is not cached

        def fill(size: int) -> None:
            forward.packed(self.model, ids, row, pos, list(cache))

        self.run(fill, size)

    def forget(self, cache: Tensor, rows: np.ndarray) -> None:
        """These kernels read only the slots that a row has written."""

    def filters(self, samplings: Collection[Sampling]) -> Filters:
        return Filters()  # the kernel reads the rows' settings, so new ones need no new graph

    def sample(self, logits: Tensor, rows: RowFields, filters: Filters) -> None:
        sampler.sample_rows(logits, rows)

    def batch_size_for(self, live: int, most: int) -> int:
        return self._graph_size(live, most)

    def width_for(self, longest: int, limit: int) -> int:
        """Attention picks its tiles by the width, so that must not depend on an earlier job."""
        return tiles.SHORT if limit <= tiles.SHORT else self.model.config.block_size

    def prepare(self, step: Callable[[], Any]) -> None:
        if self.device.type == "cuda":  # Triton's interpreter compiles nothing
            with generating(self.device):
                compile_together(step)
