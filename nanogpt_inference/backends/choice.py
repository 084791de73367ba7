"""Which back end runs an engine."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.backends.pytorch import TorchBackend, UncachedBackend
from nanogpt_inference.backends.step_aside import CheckedEngine
from nanogpt_inference.model import GPT, Cache, Decoder, Engine, dtype_of


@dataclass(frozen=True, kw_only=True)
class FusedEngine(CheckedEngine):
    """An engine with a back end of its own, which does the work of its two passes faster."""

    backend: Any  # the class of that back end
    original: Callable[[], Engine]  # the engine before anyone replaced a part of it

    def is_users(self, part: str) -> bool:
        return getattr(self, part) is not getattr(self.original(), part)

    @property
    def has_its_own_passes(self) -> bool:
        return not self.is_users("prefill") and not self.is_users("decode")

    def runs_on(self, device_type: str) -> bool:
        return device_type == self.backend.device_type

    def obstacle(self, model: GPT) -> str | None:
        if dtype_of(model) not in self.backend.dtypes:
            return f"the model is {dtype_of(model)}"
        return super().obstacle(model)

    def new_cache(self, decoder: Decoder, rows: int, length: int) -> Cache:
        if not self.has_its_own_passes:  # a user's pass expects the plain cache
            return super().new_cache(decoder, rows, length)
        slots = min(length, decoder.model.config.block_size)
        return list(backend_of(decoder).cache_spec.zeros(rows, slots, decoder.device))


def backend_of(decoder: Decoder) -> Backend:
    """The decoder owns it, and drops it when its model or its engine changes."""
    backend = decoder.attached.get("backend")
    if backend is None or backend.engine is not decoder.engine:
        backend = decoder.attached["backend"] = new_backend(decoder, decoder.model)
    return backend


def new_backend(decoder: Decoder, model: GPT) -> Backend:
    """`model` is the decoder's, or a view of it."""
    engine = decoder.engine
    if not engine.cache:
        return UncachedBackend(decoder, model)
    if isinstance(engine, FusedEngine) and not engine.stands_in_for:
        if engine.has_its_own_passes:
            return engine.backend(decoder, model)
        warnings.warn("with a pass of your own, prompts are padded, not packed", stacklevel=1)
    return TorchBackend(decoder, model)
