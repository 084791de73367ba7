"""Which back end runs an engine."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.backends.pytorch import TorchBackend, UncachedBackend
from nanogpt_inference.backends.step_aside import CheckedEngine
from nanogpt_inference.model import GPT, Cache, Decoder, Engine, dtype_of

PARTS = ("prefill", "decode", "sampler")


@dataclass(frozen=True, kw_only=True)
class FusedEngine(CheckedEngine):
    """An engine with a back end of its own, which does the work of its three functions faster."""

    backend: Any  # the class of its back end
    original: Callable[[], Engine]  # the engine before anyone replaced a part of it

    @property
    def replaced(self) -> set[str]:
        original = self.original()
        return {part for part in PARTS if getattr(self, part) is not getattr(original, part)}

    def is_users(self, part: str) -> bool:
        return part in self.replaced

    def runs_on(self, device_type: str) -> bool:
        return device_type == self.backend.device_type

    def obstacle(self, model: GPT) -> str | None:
        if dtype_of(model) not in self.backend.dtypes:
            return f"the model is {dtype_of(model)}"
        return super().obstacle(model)

    def new_cache(self, decoder: Decoder, rows: int, length: int) -> Cache:
        if self.replaced - {"sampler"}:  # a user's own pass expects the plain cache
            return super().new_cache(decoder, rows, length)
        form = self.backend(decoder, decoder.model).cache_spec
        return list(form.zeros(rows, min(length, decoder.model.config.block_size), decoder.device))


def backend_for(decoder: Decoder, model: GPT | None = None) -> Backend:
    """For the decoder's engine. `model` is a view of the decoder's, if not that itself."""
    engine = decoder.engine
    model = model or decoder.model
    if not engine.cache:
        return UncachedBackend(decoder, model)
    if not isinstance(engine, FusedEngine):
        return TorchBackend(decoder, model)
    fused = engine.backend(decoder, model)
    replaced = engine.replaced
    if not replaced:
        return fused
    if "prefill" in replaced and not engine.stands_in_for:
        warnings.warn("with a prefill of your own, prompts are padded, not packed", stacklevel=1)
    return PartlyFused(fused, TorchBackend(decoder, model), replaced, engine.whole_cache)


class PartlyFused:
    """A fused engine in which some parts were replaced. Those alone take the torch form."""

    def __init__(
        self, fused: Backend, plain: Backend, replaced: set[str], whole_cache: bool
    ) -> None:
        prefill, decode, sampler = (plain if part in replaced else fused for part in PARTS)
        self.device = plain.device
        self.dtype = plain.dtype
        passes = fused if replaced == {"sampler"} else plain
        self.traits = passes.traits  # as to sharing
        self.cache_spec = passes.cache_spec
        self.runs_ahead = plain.runs_ahead
        self.run = plain.run  # a fused step is rehearsed, which a user's code would not expect
        self.prepare = plain.prepare

        self.extend = prefill.extend
        self.head = prefill.head
        self.recompute = prefill.recompute
        self.batch_size_for = prefill.batch_size_for

        self.decode = decode.decode
        self.reads_order = decode.reads_order
        self.forget = decode.forget
        self.width_for = fused.width_for if whole_cache else plain.width_for
        self.steps_between_reads = plain.steps_between_reads

        self.filters = sampler.filters
        self.sample = sampler.sample
