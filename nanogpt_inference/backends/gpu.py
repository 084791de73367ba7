"""The back end for the fused engine's Triton kernels."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from nanogpt_inference.backends.fused import FusedBackend
from nanogpt_inference.backends.kv_cache import cache_spec
from nanogpt_inference.backends.logprobs import Logprobs, Targets
from nanogpt_inference.backends.packed import Packed, Prefixes
from nanogpt_inference.backends.policy import GRAPH_SIZES, PREFILL_TOKENS, SMALL_BATCH
from nanogpt_inference.backends.rows import Rows
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.common import device_of, generating
from nanogpt_inference.kernels.gpu import forward, logprobs, tiles
from nanogpt_inference.kernels.gpu.compiling import compile_ahead, compile_together
from nanogpt_inference.kernels.gpu.forward import obstacle as obstacle
from nanogpt_inference.kernels.gpu.head import head_logprobs
from nanogpt_inference.kernels.gpu.sampler import sample
from nanogpt_inference.model import GPT

# A prefill is padded to one of these numbers of tokens, and each has a graph.
PACKED_SIZES = (64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288)
PACKED_VARIANTS = (1024, 256, 128, 64)  # the other sizes take the same kernels as these
FEW_TOKENS = 8  # up to so many tokens of one text run as the rows of a decode step
LEAST_SAVING = 4096  # prefixes add a kernel to each layer, which fewer tokens would not pay for


class GpuBackend(FusedBackend):
    sampler = staticmethod(sample)

    def __init__(self, model: GPT, int8: bool) -> None:
        on_a_gpu = device_of(model).type == "cuda"  # and not in Triton's interpreter
        super().__init__(model, int8, graphs=on_a_gpu)
        self.cache_spec = cache_spec(model, int8)
        self.policy = self.policy._replace(
            least_saving=LEAST_SAVING,
            # Attention picks its tiles by the width, so that must not depend on an earlier job.
            cache_widths=(tiles.SHORT, model.config.block_size),
            sorts_rows=True,
            most_added=math.inf,
            fuses_head=self.dtype.itemsize == 2,
        )
        self.compiled_passes: set[tuple] = set()
        self.shift = self._shift() if self.dtype.itemsize == 2 else None  # float32 needs none

    @torch.inference_mode(False)
    def _shift(self) -> Tensor:
        """Minus the head's mean row. Any vector would be right, so a stale one is not wrong."""
        rows = self.model.lm_head.weight.data[: self.vocab_size]
        return -rows.mean(0, dtype=torch.float32).nan_to_num(0, 0, 0)

    def follow_weights(self) -> None:
        super().follow_weights()
        if self.shift is not None:
            self.shift.copy_(self._shift())

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        is_few = len(tokens.lengths) == 1 and len(tokens.ids) <= FEW_TOKENS and not tokens.prefixes
        if is_few and cache is not None and wanted is not None:
            ids, pos, row = tokens[:3]
            arguments = self.model, self.twin, ids, pos, list(cache)
            shift = self.shift if tokens.may_shift else None
            with generating(self.device):
                logits = forward.decode(*arguments, text_row=row, shift=shift)
            return logits if len(wanted) == len(ids) else logits[wanted]
        if wanted is not None:
            return self._pass(tokens, cache, wanted, partial(forward.head, self.model))
        has_two_prefixes = tokens.prefixes is not None and tokens.cached.any()
        if cache is None or has_two_prefixes or not self._may_capture(cache):
            return self._pass(tokens, cache, None, lambda hidden: None)
        self._replay_prefill(tokens, cache)
        return None

    def score(self, tokens: Packed, cache: Tensor | None, targets: Targets) -> Logprobs:
        if targets.top or not self.policy.fuses_head:
            return super().score(tokens, cache, targets)
        weight = self.model.lm_head.weight
        ending = partial(head_logprobs, weight=weight, tokens=targets.ids, V=self.vocab_size)
        return Logprobs(*self._pass(tokens, cache, targets.wanted, ending))

    def _pass(
        self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None, ending: Callable
    ) -> Any:
        """Run the blocks, with no graph, and give their hidden states to `ending`."""
        prefixes = self._prefixes(tokens, cache)
        layers = None if cache is None else list(cache)
        ids, pos, row, slot = tokens[:4]

        def run() -> Any:
            return ending(forward.extend(self.model, ids, pos, row, layers, wanted, prefixes, slot))

        kind = cache is None, wanted is None, len(prefixes)  # each has kernels of its own
        if kind not in self.compiled_passes:
            self.compile(run)
            self.compiled_passes.add(kind)
        with generating(self.device):
            return run()

    def _prefixes(self, tokens: Packed, cache: Tensor | None) -> list[Prefixes]:
        prefixes = [tokens.prefixes] if tokens.prefixes else []
        if cache is not None and tokens.cached.any():  # what a row has is one more prefix
            cached = put(tokens.cached.repeat(tokens.lengths), self.device)
            prefixes.append(Prefixes(cache, tokens.row, cached))
        return prefixes

    def _may_capture(self, cache: Tensor) -> bool:
        return self.engine.graphs and self.graphs.may_use(cache)

    @cached_property
    @torch.inference_mode(False)
    def _inputs(self) -> Tensor:
        """Where the prefill's graphs find the six fields of their tokens."""
        most = max(PREFILL_TOKENS, self.model.config.block_size)
        return torch.zeros(6, most, dtype=torch.long, device=self.device)

    @cached_property
    def _padding(self) -> Tensor:
        """The fields of a token that has no row, and so is not cached."""
        return torch.tensor([0, 0, -1, 0, 0, 0], device=self.device)[:, None]

    def _replay_prefill(self, tokens: Packed, cache: Tensor) -> None:
        prefixes = next(iter(self._prefixes(tokens, cache)), None)
        fields = [tokens.ids, tokens.pos, tokens.row]
        if prefixes:
            fields += [tokens.slot, prefixes.row, prefixes.length]
        n = len(tokens.ids)
        size = min(size for size in (*PACKED_SIZES, self._inputs.size(1)) if size >= n)
        self._inputs[: len(fields), :n] = torch.stack(fields)
        self._inputs[:, n:size] = self._padding

        def prefill(size: int, cache_address: int, prefix_address: int) -> None:
            self._prefill_inputs(size, cache, prefixes.cache if prefixes else None)

        prefix_address = prefixes.cache.data_ptr() if prefixes else 0
        self.run(prefill, size, cache.data_ptr(), prefix_address)  # these tell the graphs apart

    def _prefill_inputs(self, size: int, cache: Tensor, prefix_cache: Tensor | None) -> None:
        ids, pos, row, slot, prefix_row, prefix_len = self._inputs[:, :size]
        prefixes = [] if prefix_cache is None else [Prefixes(prefix_cache, prefix_row, prefix_len)]
        forward.extend(self.model, ids, pos, row, list(cache), None, prefixes, slot)

    def decode(self, rows: Rows, cache: Tensor) -> Tensor:
        prefixes = None
        if rows.prefix_cache is not None:
            length = rows.prefix_len.minimum(rows.pos)  # which is 0 once a row has parked itself
            prefixes = Prefixes(rows.prefix_cache, rows.prefix_row, length)
        arguments = self.model, self.twin, rows.last, rows.pos, list(cache), prefixes, rows.order
        return forward.decode(*arguments, shift=self.shift if rows.may_shift else None)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int, entropy: bool = False) -> Logprobs:
        return Logprobs(*logprobs.logprobs(logits, tokens, top))

    def prepare(self, step: Callable[[int], None], rows: Rows, cache: Tensor) -> None:
        """As a job ends, its batch shrinks through sizes that each have kernels of their own."""
        n = len(rows.pos)
        if not self.engine.graphs or n <= SMALL_BATCH:
            return
        prefill = partial(self._prefill_inputs, cache=cache, prefix_cache=rows.prefix_cache)
        later = [partial(prefill, size) for size in PACKED_VARIANTS]
        later += [partial(step, size) for size in reversed(GRAPH_SIZES) if size < n]
        with generating(self.device):
            compile_ahead(partial(step, n), later)

    def compile(self, step: Callable[[], Any]) -> None:
        if self.engine.graphs:
            with generating(self.device):
                compile_together(step)
