"""An engine that does not run the model's Python steps aside when the model is not plain.

Kernels compute their own copy of GPT-2, and a graph replays whatever it once recorded. Neither
would notice a hook. So the model's own two passes take their place, and the sampler stays.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

from torch import Tensor

from nanogpt_inference.backends import plain_model
from nanogpt_inference.backends.quantization import follow_edits, int8_of
from nanogpt_inference.model import GPT, Cache, Engine, device_of, sample_by_sorting, widen


class Unavailable(ValueError):
    """This machine or model cannot run the engine."""


@dataclass(frozen=True, kw_only=True)
class CheckedEngine(Engine):
    name: str = "fused"
    asked_by_name: bool = False  # then it refuses, and does not step aside
    stands_in_for: CheckedEngine | None = None  # the engine that has stepped aside

    def for_model(self, model: GPT) -> Engine:
        fast = self.stands_in_for or self
        if self.stands_in_for and self.sampler not in (fast.sampler, sample_by_sorting):
            fast = replace(fast, sampler=self.sampler)  # a user has replaced it since
        found = plain_model.difference(model) or fast.obstacle(model)
        if not found:
            follow_edits(model)
            return fast

        problem = f"{fast.name} runs only plain GPT-2, and {found}"
        if int8_of(model):
            raise Unavailable(f"int8 needs fused, but {problem}: leave `dtype` out")
        if fast.asked_by_name:
            raise Unavailable(f"engine {problem}: set `engine` to auto")
        if not self.stands_in_for:
            warnings.warn(f"using engine kv_cache: {problem}{_caveat(found)}", stacklevel=2)
        widen(model)
        stand_in = replace(
            fast,
            name="kv_cache",
            stands_in_for=fast,
            graphs=False,
            whole_cache=False,
            prefill=fast.prefill if fast.is_users("prefill") else _own_prefill,
            decode=fast.decode if fast.is_users("decode") else _own_decode,
            sampler=fast.sampler if fast.runs_on(device_of(model).type) else sample_by_sorting,
        )
        return self if self == stand_in else stand_in

    def obstacle(self, model: GPT) -> str | None:
        """What else keeps it from running a plain model."""
        device = device_of(model)
        return None if self.runs_on(device.type) else f"the model has moved to {device}"

    def runs_on(self, device_type: str) -> bool:
        return True

    def is_users(self, part: str) -> bool:
        """Has a user put a function of their own in this part's place?"""
        return False


def _caveat(found: str) -> str:
    if found.startswith(("model has a hook", "model.forward ", "GPT.forward ")):
        return " (no engine calls the model's forward: they call its hidden and head)"
    return ""


# Unlike `GPT.prefill` and `GPT.decode`, these find a method that was overridden or replaced.


def _own_prefill(model: GPT, idx: Tensor, pos: Tensor, cache: Cache | None) -> Tensor:
    return model.prefill(idx, pos, cache)


def _own_decode(model: GPT, idx: Tensor, pos: Tensor, cache: Cache) -> Tensor:
    return model.decode(idx, pos, cache)
