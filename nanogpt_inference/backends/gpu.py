"""The back end for the fused engine's Triton kernels."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.choice import FusedEngine
from nanogpt_inference.backends.interface import PREFILL_TOKENS, Filters, cache_spec
from nanogpt_inference.backends.operands import Packed, RowFields, Sharing
from nanogpt_inference.backends.pytorch import GRAPH_SIZES, SMALL_BATCH, TorchBackend
from nanogpt_inference.kernels.gpu import forward, sampler, tiles
from nanogpt_inference.kernels.gpu.arithmetic import INTERPRETED
from nanogpt_inference.kernels.gpu.compiling import compile_ahead, compile_together
from nanogpt_inference.model import GPT, Decoder, Sampling, generating

# A prefill is padded to one of these numbers of tokens, and each has a graph.
PACKED_SIZES = (64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288)
PACKED_VARIANTS = (1024, 256, 128, 64)  # the other sizes take the same kernels as these
LEAST_SAVING = 4096  # sharing adds a kernel to each layer, which fewer tokens would not pay for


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
    device_type = "cpu" if INTERPRETED.value else "cuda"
    dtypes = (torch.float16, torch.bfloat16, torch.float32)

    def __init__(self, decoder: Decoder, model: GPT) -> None:
        super().__init__(decoder, model)
        self.traits = self.traits._replace(least_saving=LEAST_SAVING)
        self.reads_order = True
        self.cache_spec = cache_spec(model, int8=model.int8 is not None)

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        if cache is not None and wanted is None and self.engine.graphs:
            self._replay_fill(tokens, cache)
            return None
        layers = None if cache is None else list(cache)
        ids, pos, row, _, sharing = tokens
        with generating(self.device):
            return forward.packed(self.model, ids, row, pos, layers, wanted, sharing)

    def head(self, x: Tensor) -> Tensor:
        return self.model.lm_head(x)  # `forward.packed` has applied the last norm

    @cached_property
    @torch.inference_mode(False)
    def _inputs(self) -> Tensor:
        """Where the prefill's graphs find the six fields of their tokens."""
        most = max(PREFILL_TOKENS, self.model.config.block_size)
        return torch.zeros(6, most, dtype=torch.long, device=self.device)

    def _replay_fill(self, tokens: Packed, cache: Tensor) -> None:
        sharing = tokens.sharing
        fields = [tokens.ids, tokens.pos, tokens.row]
        if sharing:
            fields += [sharing.prefix, sharing.prefix_len, sharing.slot]
        n = len(tokens.ids)
        size = min(size for size in (*PACKED_SIZES, self._inputs.size(1)) if size >= n)
        self._inputs[: len(fields), :n] = torch.stack(fields)
        self._inputs[:, n:size] = 0
        self._inputs[2, n:size] = -1  # padding has no row, and is not cached

        def fill(size: int, cache_address: int, shares: bool) -> None:
            self._fill_from_inputs(size, cache, sharing.cache if sharing else None)

        self.run(fill, size, cache.data_ptr(), sharing is not None)  # these tell the graphs apart

    def _fill_from_inputs(self, size: int, cache: Tensor, prefixes: Tensor | None) -> None:
        ids, pos, row, prefix, prefix_len, slot = self._inputs[:, :size]
        sharing = None if prefixes is None else Sharing(prefixes, prefix, prefix_len, slot)
        forward.packed(self.model, ids, row, pos, list(cache), None, sharing)

    def decode(self, rows: RowFields, cache: Tensor, prefixes: Tensor | None) -> Tensor:
        sharing = None
        if prefixes is not None:
            prefix_len = rows.prefix_len.minimum(
                rows.pos
            )  # which is 0 once a row has parked itself
            sharing = Sharing(prefixes, rows.prefix, prefix_len, rows.pos - prefix_len)
        return forward.decode(self.model, rows.last, rows.pos, list(cache), sharing, rows.order)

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

    def prepare(
        self, step: Callable[[int], None], rows: int, cache: Tensor, prefixes: Tensor | None
    ) -> None:
        """As a job ends, its batch shrinks through sizes that each have kernels of their own."""
        if self.device.type != "cuda" or not self.engine.graphs or rows <= SMALL_BATCH:
            return
        fills = [partial(self._fill_from_inputs, size, cache, prefixes) for size in PACKED_VARIANTS]
        smaller = [partial(step, size) for size in reversed(GRAPH_SIZES) if size < rows]
        with generating(self.device):
            compile_ahead(partial(step, rows), later=fills + smaller)

    def compile(self, step: Callable[[], Any]) -> None:
        if self.device.type == "cuda":  # Triton's interpreter compiles nothing
            with generating(self.device):
                compile_together(step)
