"""The fused engine on a CPU, where a whole step is one call into kernels/cpu.c."""

import weakref
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.choice import FusedEngine
from nanogpt_inference.backends.interface import Filters
from nanogpt_inference.backends.operands import Packed, RowFields
from nanogpt_inference.backends.pytorch import TorchBackend
from nanogpt_inference.kernels.cpu import calls as cpu_calls
from nanogpt_inference.kernels.cpu.calls import Forward, Weights
from nanogpt_inference.model import GPT, Batch, Cache, Decoder, Sampling

WORK_BETWEEN_READS = 2**31  # weights times rows: four steps of gpt2, or about 40 ms


def engine() -> FusedEngine:
    return FusedEngine(
        cache=True,
        sampler=sample,
        whole_cache=True,
        prefill=prefill,
        decode=decode,
        backend=CpuBackend,
        original=engine,
    )


def prefill(model: GPT, idx: Tensor, pos: Tensor, cache: Cache | None) -> Tensor:
    """As `GPT.prefill`."""
    return _prefill(Weights(model), idx, pos, cache)


def _prefill(weights: Weights, idx: Tensor, pos: Tensor, cache: Cache | None) -> Tensor:
    T = idx.size(1)
    numbers = torch.arange(idx.numel(), device="cpu")
    tokens = {"ids": idx.contiguous(), "pos": numbers % T, "row": numbers // T}
    return Forward(weights, tokens, cache, wanted=numbers[::T] + pos)()


# Finding the weights takes as long as a small model's step, so it is done once for each cache.
# A cache is of no use with other weights, and a Decoder makes a new one when they are replaced.
_found: weakref.WeakKeyDictionary[Any, tuple[weakref.ref, Weights]] = weakref.WeakKeyDictionary()


def decode(model: GPT, idx: Tensor, pos: Tensor, cache: Cache) -> Tensor:
    """As `GPT.decode`."""
    memory = cache[0].untyped_storage()
    if memory not in _found or _found[memory][0]() is not model:
        _found[memory] = weakref.ref(model), Weights(model)
    _, weights = _found[memory]
    return Forward(weights, {"ids": idx.contiguous(), "pos": pos.contiguous()}, cache)()


def sample(logits: Tensor, sampling: Sampling, batch: Batch) -> None:
    """As `sample_by_sorting`, with the same random numbers."""
    k, p = sampling.limits(logits.size(1))
    temperature = 0.0 if sampling.greedy else float(sampling.temperature)
    if isinstance(batch, RowFields):  # a user's own engine calls this in a job
        rows = batch.with_settings(temperature, k, p)
        cpu_calls.sample_rows(logits, cpu_calls.rows_of(rows))
    else:
        cpu_calls.sample(logits, temperature, int(k), float(p), cpu_calls.rows_of(batch))


class CpuBackend(TorchBackend):
    device_type = "cpu"
    dtypes = (torch.float32,)

    def __init__(self, decoder: Decoder, model: GPT) -> None:
        super().__init__(decoder, model)
        self.traits = self.traits._replace(least_saving=0)
        # The latest step and rows, prepared. They serve until the batch changes.
        self.decoded: tuple[RowFields, Tensor, Forward] | None = None
        self.sampled: tuple[RowFields, cpu_calls.Rows] | None = None

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.model)

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        fields = {"ids": tokens.ids, "pos": tokens.pos, "row": tokens.row}
        prefixes = None
        if sharing := tokens.sharing:
            fields |= {
                "prefix": sharing.prefix,
                "prefix_len": sharing.prefix_len,
                "slot": sharing.slot,
            }
            prefixes = sharing.cache
        numbers = tokens.ids.new_empty(0) if wanted is None else wanted
        run = Forward(
            self.weights, fields, _layers(cache), _layers(prefixes), numbers, with_head=False
        )
        states = run()
        return None if wanted is None else states

    def head(self, x: Tensor) -> Tensor:
        return self.weights.head(x)

    def decode(self, rows: RowFields, cache: Tensor, prefixes: Tensor | None) -> Tensor:
        if self.decoded is None or self.decoded[0] is not rows or self.decoded[1] is not cache:
            fields = {
                "ids": rows.last,
                "pos": rows.pos,
                "prefix": rows.prefix,
                "prefix_len": rows.prefix_len,
            }
            step = Forward(self.weights, fields, _layers(cache), _layers(prefixes))
            self.decoded = rows, cache, step
        return self.decoded[2]()

    def recompute(self, idx: Tensor, pos: Tensor) -> Tensor:
        return _prefill(self.weights, idx, pos, None)

    def forget(self, cache: Tensor, rows: np.ndarray) -> None:
        """The kernel reads only the slots that a row has written."""

    def filters(self, samplings: Collection[Sampling]) -> Filters:
        return Filters()  # the kernel reads the rows' settings

    def sample(self, logits: Tensor, rows: RowFields, filters: Filters) -> None:
        if self.sampled is None or self.sampled[0] is not rows:
            self.sampled = rows, cpu_calls.rows_of(rows)
        cpu_calls.sample_rows(logits, self.sampled[1])

    def batch_size_for(self, live: int, most: int) -> int:
        return live

    def steps_between_reads(self, live: int) -> int:
        """A read costs about a millisecond, but a row that has ended wastes steps until then."""
        config = self.model.config
        weights = (12 * config.n_layer * config.n_embd + config.vocab_size) * config.n_embd
        return max(1, WORK_BETWEEN_READS // (weights * max(live, 4)))

    def run(self, step: Callable[..., None], *args: Any) -> None:
        step(*args)


def _layers(cache: Tensor | None) -> tuple[Tensor, ...] | None:
    return None if cache is None else cache.unbind()
