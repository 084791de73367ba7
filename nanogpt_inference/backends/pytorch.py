"""The back end for any `Engine`, a user's own too: it calls the engine's three functions."""

import time
import weakref
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends import padding
from nanogpt_inference.backends.interface import CPU_TRAITS, GPU_TRAITS, Filters, cache_spec
from nanogpt_inference.backends.operands import Packed, RowFields
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.model import (
    GPT,
    Decoder,
    Sampling,
    device_of,
    dtype_of,
    generating,
    lowest_in_top_p,
)

# With graphs, a batch shrinks only to these sizes, because each size costs a capture.
GRAPH_SIZES = (1, 8, 32, 64, 128, 256, 512, 768, 1024, 2048, 4096, 8192)
SMALL_BATCH = 16  # a batch of up to this many rows would not win that time back


class TorchBackend:
    def __init__(self, decoder: Decoder, model: GPT) -> None:
        self.decoder = weakref.proxy(decoder)  # which owns us: a cycle would hold on to the cache
        self.engine = decoder.engine
        self.model = model
        self.device = device_of(model)
        self.dtype = dtype_of(model)
        self.traits = GPU_TRAITS if self.device.type == "cuda" else CPU_TRAITS
        self.cache_spec = cache_spec(model)
        self.runs_ahead = self.engine.graphs
        self.reads_order = False

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        with generating(self.device):
            if cache is not None:
                self._fill(tokens, cache)
            return None if wanted is None else self._hidden(tokens)[wanted]

    def _rectangle(self, tokens: Packed, group: np.ndarray, width: int) -> Tensor:
        """The numbers (len(group), width) of some texts' tokens. Padding repeats a text's last."""
        ends = tokens.lengths.cumsum()[group, None]
        firsts = ends - tokens.lengths[group, None]
        return put(np.minimum(firsts + np.arange(width), ends - 1), self.device)

    def _fill(self, tokens: Packed, cache: Tensor) -> None:
        layers, _, _, H, _, D = cache.shape

        def run(group: np.ndarray, width: int) -> Tensor:
            numbers = self._rectangle(tokens, group, width)
            last = tokens.pos[numbers[:, -1]]
            scratch = cache.new_empty(layers, 2, len(group), H, width, D)
            logits = self.engine.prefill(self.model, tokens.ids[numbers], last, list(scratch))
            is_padding = torch.arange(width, device=self.device) > last[:, None]
            scratch.masked_fill_(is_padding[:, None, :, None], 0)
            cache[:, :, tokens.row[numbers[:, 0]], :, :width] = scratch
            return logits

        padding.in_groups(tokens.lengths, padding.scratch_tokens(self.model), self.device, run)

    def _hidden(self, tokens: Packed) -> Tensor:
        shape = (len(tokens.ids), self.model.config.n_embd)
        states = torch.empty(shape, dtype=self.dtype, device=self.device)

        def run(group: np.ndarray, width: int) -> Tensor:
            numbers = self._rectangle(tokens, group, width)
            x = self.model.hidden(tokens.ids[numbers])
            is_real = np.arange(width) < tokens.lengths[group, None]
            real = put(np.flatnonzero(is_real), self.device)
            states[numbers.flatten()[real]] = x.flatten(0, 1)[real]
            return x

        padding.in_groups(tokens.lengths, self.traits.scoring_tokens // 2, self.device, run)
        return states

    def head(self, x: Tensor) -> Tensor:
        return self.model.head(x)

    def decode(self, rows: RowFields, cache: Tensor, prefixes: Tensor | None) -> Tensor:
        return self.engine.decode(self.model, rows.last, rows.pos, list(cache))

    def recompute(self, idx: Tensor, pos: Tensor) -> Tensor:
        return self.engine.prefill(self.model, idx, pos, None)

    def forget(self, cache: Tensor, rows: np.ndarray) -> None:
        """Masked attention reads past a row's end, where an earlier owner may have left a NaN."""
        cache.index_fill_(2, put(rows, self.device), 0)

    def filters(self, samplings: Collection[Sampling]) -> Filters:
        if len(samplings) == 1:
            return Filters(sampling=next(iter(samplings)))
        V = self.model.config.vocab_size
        limits = [sampling.limits(V) for sampling in samplings if not sampling.greedy]
        return Filters(ranks=max([k for k, p in limits if k < V or p < 1], default=0))

    def sample(self, logits: Tensor, rows: RowFields, filters: Filters) -> None:
        if filters.sampling:
            self.engine.sampler(logits, filters.sampling, rows)
        else:  # a sampler takes one setting for all rows, so it gets logits that need none
            x = filtered(logits, rows, filters.ranks)
            keep_only_the_best_of_greedy_rows(x, rows)
            self.engine.sampler(x, Sampling(), rows)
        rows.seed += 1

    def batch_size_for(self, live: int, most: int) -> int:
        if self.engine.whole_cache:  # torch.compile would start again for each size
            return most
        return self._graph_size(live, most)

    def _graph_size(self, live: int, most: int) -> int:
        if not self.engine.graphs:
            return live
        if most <= SMALL_BATCH:
            return most
        return min(size for size in (*GRAPH_SIZES, most) if size >= live)

    def steps_between_reads(self, live: int) -> int:
        if not self.engine.graphs:
            return 1
        return 4 if live > 128 else 16  # the more rows, the sooner one of them ends

    def width_for(self, longest: int, limit: int) -> int:
        return self.decoder.decode_width(longest)

    def prepare(
        self, step: Callable[[int], None], rows: int, cache: Tensor, prefixes: Tensor | None
    ) -> None:
        """torch's kernels are ready."""

    def run(self, step: Callable[..., None], *args: Any) -> None:
        if not self.engine.graphs or (step.__name__, *args) in self.decoder.graphs:
            return self.decoder.run(step, *args)
        if self.device.type == "cuda":  # what is queued already is no part of getting ready
            torch.cuda.current_stream(self.device).synchronize()
        began_at = time.perf_counter()
        self.compile(lambda: step(*args))
        self.decoder.run(step, *args)
        self.decoder.setup_seconds += time.perf_counter() - began_at

    def compile(self, step: Callable[[], Any]) -> None:
        """Compile what a step needs, before it first runs."""


class UncachedBackend(TorchBackend):
    """For an engine with no cache: to decode is to run each row's whole window again."""

    def __init__(self, decoder: Decoder, model: GPT) -> None:
        super().__init__(decoder, model)
        self.cache_spec = self.cache_spec._replace(layers=0)

    def _fill(self, tokens: Packed, cache: Tensor) -> None:
        pass

    def decode(self, rows: RowFields, cache: Tensor, prefixes: Tensor | None) -> Tensor:
        logits = cache.new_zeros(len(rows.pos), self.model.config.vocab_size)
        live = rows.left.nonzero()[:, 0]
        lengths = rows.length[live].cpu().numpy()

        def run(group: np.ndarray, width: int) -> Tensor:
            these = live[put(group, self.device)]
            part = self.recompute(rows.tokens[these, :width], rows.pos[these])
            logits[these] = part
            return part

        padding.in_groups(lengths, padding.PREFILL_TOKENS, self.device, run)
        return logits

    def run(self, step: Callable[..., None], *args: Any) -> None:
        with generating(self.device):  # its shapes change too often for a graph
            step(*args)


def filtered(logits: Tensor, rows: RowFields, ranks: int) -> Tensor:
    """Logits after each row's own temperature, top-k and top-p. None needs over `ranks` logits."""
    temperature = rows.temperature[:, None]
    x = logits.float() / temperature.where(temperature > 0, 1.0)
    if ranks:
        k = rows.top_k[:, None]
        p = rows.top_p[:, None]
        best, ids = x.topk(ranks)
        kth = best.gather(1, k.clamp(1, ranks) - 1)
        x.masked_fill_((x < kth) & (k < x.size(1)), -torch.inf)
        x.masked_fill_((x < lowest_in_top_p(x, ids, p)) & (p < 1), -torch.inf)
    return x


def keep_only_the_best_of_greedy_rows(x: Tensor, rows: RowFields) -> None:
    others = torch.arange(x.size(1), device=x.device) != x.argmax(1, keepdim=True)
    x.masked_fill_(others & (rows.temperature[:, None] == 0), -torch.inf)
