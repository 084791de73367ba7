"""The fused engine on a CPU, where a whole pass is one call into the C kernel."""

import math
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.choice import FusedEngine
from nanogpt_inference.backends.flashinfer_probe import cause_of
from nanogpt_inference.backends.packed import Packed
from nanogpt_inference.backends.pytorch import ROW_SAMPLERS, TorchBackend
from nanogpt_inference.backends.rows import Rows, values_of
from nanogpt_inference.kernels.cpu import build, calls
from nanogpt_inference.kernels.cpu.calls import Forward, Weights
from nanogpt_inference.model import GPT, Batch, Cache, Decoder, Sampling, dtype_of

WORK_BETWEEN_READS = 2**31  # weights times rows: four steps of gpt2, or about 40 ms


def obstacle(model: GPT) -> str | None:
    """Why the kernel cannot run this model, if it cannot. This compiles it."""
    if dtype_of(model) != torch.float32:
        return "computes in float32 on a CPU: leave `dtype` out"
    try:
        build.library()
    except build.NoCompiler as error:
        return f"needs a C compiler ({error})"
    except (build.CannotBuild, OSError) as error:
        return f"could not build its kernel ({cause_of(error)})"
    return None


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
    batch.appends += 1
    if isinstance(batch, Rows):  # a user's own sampler calls this in a job
        _sample_rows(logits, batch.with_sampling(sampling, logits.size(1)))
    else:
        calls.sample(logits, *values_of(sampling, logits.size(1)), calls.described_batch(batch))


def _sample_rows(logits: Tensor, rows: Rows) -> None:
    calls.sample_rows(logits, calls.described_rows(rows))


ROW_SAMPLERS[sample] = _sample_rows


class CpuBackend(TorchBackend):
    device_type = "cpu"
    dtypes = (torch.float32,)

    def __init__(self, decoder: Decoder, model: GPT) -> None:
        super().__init__(decoder, model)
        config = model.config
        weights = (12 * config.n_layer * config.n_embd + config.vocab_size) * config.n_embd
        self.policy = self.policy._replace(
            least_saving=0,
            most_added=math.inf,
            batch_sizes=None,
            # A read costs about a millisecond, but a row that has ended wastes steps until then.
            steps_between_reads=lambda rows: max(1, WORK_BETWEEN_READS // (weights * max(rows, 4))),
        )
        # The latest step and rows, prepared. They serve until the batch changes.
        self.decoded: tuple[Rows, Tensor, Forward] | None = None
        self.sampled: tuple[Rows, calls.Rows] | None = None

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.model)

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        fields = {"ids": tokens.ids, "pos": tokens.pos, "row": tokens.row, "slot": tokens.slot}
        prefixes = tokens.prefixes
        if prefixes:
            fields |= {"prefix_row": prefixes.row, "prefix_len": prefixes.length}
        numbers = tokens.ids.new_empty(0) if wanted is None else wanted
        logits = Forward(self.weights, fields, cache, prefixes and prefixes.cache, numbers)()
        return None if wanted is None else logits

    def decode(self, rows: Rows, cache: Tensor) -> Tensor:
        if self.decoded is None or self.decoded[0] is not rows or self.decoded[1] is not cache:
            fields = {"ids": rows.last, "pos": rows.pos}
            fields |= {"prefix_row": rows.prefix_row, "prefix_len": rows.prefix_len}
            self.decoded = rows, cache, Forward(self.weights, fields, cache, rows.prefix_cache)
        return self.decoded[2]()

    def recompute(self, idx: Tensor, pos: Tensor) -> Tensor:
        return _prefill(self.weights, idx, pos, None)

    def forget(self, cache: Tensor, rows: np.ndarray) -> None:
        """The kernel reads only the slots that a row has written."""

    def sample(self, logits: Tensor, rows: Rows) -> None:
        if self.engine.sampler is not sample:
            with torch.no_grad():
                return super().sample(logits, rows)
        if self.sampled is None or self.sampled[0] is not rows:
            self.sampled = rows, calls.described_rows(rows)
        calls.sample_rows(logits, self.sampled[1])

    def prepare(self, step: Callable[[int], None], rows: Rows, cache: Tensor) -> None:
        self.decoded = self.sampled = None  # which would keep an earlier cache alive

    def run(self, step: Callable[..., None], *args: Any) -> None:
        step(*args)
