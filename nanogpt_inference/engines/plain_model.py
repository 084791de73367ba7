"""Is a model plain GPT-2, which the fused kernels compute without running its code?

People change their models in many ways: LoRA layers, pruning, fewer blocks. So this knows no list
of changes. It compares the model with a fresh one, and reports the first thing that differs.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import nn

from nanogpt_inference.common import device_of, dtype_of
from nanogpt_inference.engines import plain_code
from nanogpt_inference.fork import Fork
from nanogpt_inference.loading.weights import empty_gpt
from nanogpt_inference.model import GPT, GPTConfig

SETTINGS = ("eps", "max_norm")  # attributes that change what a layer computes


class Part(NamedTuple):
    """What a module of the fresh model is like."""

    kind: str  # the name of its class
    settings: list[tuple[str, Any]]
    shapes: list[tuple[str, torch.Size | None]]  # of its parameters; None for one that it lacks
    children: list[tuple[str, Any]]  # a `Part` for each name


def _part_of(module: Any) -> Part:
    return Part(
        type(module).__name__,
        [(name, getattr(module, name)) for name in SETTINGS if hasattr(module, name)],
        [(name, None if p is None else p.shape) for name, p in module._parameters.items()],
        [(name, _part_of(child)) for name, child in module._modules.items()],
    )


@functools.lru_cache(maxsize=16)
def _fresh(*fields: Any) -> Part:
    return _part_of(empty_gpt(GPTConfig(*fields)))


def difference(model: GPT) -> str | None:
    """Other than hooks: the first thing that is not plain, like "model.lm_head is a LoRA"."""
    if isinstance(model, Fork):
        return f"this {type(model.module).__name__} is a fork"
    if plain_code.IS_EDITED:
        return "model.py was edited"
    fresh = _fresh(*[getattr(model.config, name) for name in GPTConfig.__dataclass_fields__])
    comparison = Comparison(model.config, device_of(model), dtype_of(model), set())
    if found := comparison.in_module(model, fresh):
        return f"model{found}"
    return plain_code.replaced_code(comparison.classes)


class Comparison(NamedTuple):
    """Its methods return the rest of a sentence that begins with the name of what they get."""

    config: GPTConfig
    device: torch.device
    dtype: torch.dtype
    classes: set[type]  # that it has met

    def in_module(self, module: Any, fresh: Part) -> str | None:
        if type(module).__name__ != fresh.kind:
            return " is missing" if module is None else f" is a {type(module).__name__}"
        self.classes.add(type(module))
        attributes = vars(module)  # which is several times faster than `getattr` on a module
        if attributes["training"] and (attributes.get("p") or self.config.dropout):
            return " is in training mode, with dropout"
        if not attributes.keys().isdisjoint(plain_code.METHODS):
            return f".{min(attributes.keys() & plain_code.METHODS)} was replaced"
        config = attributes.get("config", self.config)
        if config is not self.config and vars(config) != vars(self.config):
            return ".config differs from the model's"
        for name, value in fresh.settings:
            if attributes[name] != value:
                return f".{name} is {attributes[name]}, not {value}"
        for name, shape in fresh.shapes:
            if found := self.in_parameter(attributes["_parameters"].get(name), shape):
                return f".{name}{found}"

        children = attributes["_modules"]
        if fresh.kind == "ModuleList" and len(children) != len(fresh.children):
            return f" has {len(children)} blocks, not {len(fresh.children)}"
        for name, child in fresh.children:
            if found := self.in_module(children.get(name), child):
                return f".{name}{found}"
        return None

    def in_parameter(self, p: Any, shape: torch.Size | None) -> str | None:
        if shape is None:
            return None if p is None else " was added"
        if type(p) is not nn.Parameter:
            return " is missing, or no plain Parameter"
        if p.shape != shape:
            return f" has the shape {tuple(p.shape)}, not {tuple(shape)}"
        if p.dtype is not self.dtype:
            may_be_half = self.dtype is torch.float32 and len(shape) == 2 and p.is_cpu
            if not (may_be_half and p.dtype is torch.float16):
                return f" is {p.dtype}, and the model {self.dtype}"
        if p.device != self.device:
            return f" is on {p.device}, and the model on {self.device}"
        if not p.is_contiguous():
            return " is not contiguous"
        if p.is_cuda and p.data_ptr() % 16:  # which the GPU's prefetch needs
            return " is not aligned to 16 bytes"
        return None
