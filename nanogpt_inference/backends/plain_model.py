"""Is a model plain GPT-2, which the fused kernels compute without running its code?

People change their models in many ways: hooks, LoRA layers, pruning, fewer blocks. So this knows no
list of changes. It describes the plain model, and reports the first thing that differs.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import Parameter
from torch.nn.modules import module as torch_modules

from nanogpt_inference.backends import plain_code
from nanogpt_inference.backends.linear import Linear
from nanogpt_inference.model import (
    GPT,
    MLP,
    Block,
    CausalSelfAttention,
    GPTConfig,
    LayerNorm,
    device_of,
    dtype_of,
)


class Part(NamedTuple):
    """What a module of the plain model is like."""

    classes: tuple[type, ...]
    children: dict[str, Any] = {}  # a `Part` for each name
    shapes: Sequence[tuple[str, tuple[int, ...] | None]] = ()  # of parameters; None for none
    settings: Sequence[tuple[str, Any]] = ()  # attributes, with their values
    methods: tuple[str, ...] = ("forward",)  # that an attribute of the same name would hide


@functools.lru_cache(maxsize=16)
def _plain_gpt(
    block_size: int, V: int, n_layer: int, C: int, n_inner: int, bias: bool, eps: float
) -> Part:
    def linear(inputs: int, outputs: int, bias: bool = bias) -> Part:
        shapes = [("weight", (outputs, inputs)), ("bias", (outputs,) if bias else None)]
        return Part((Linear, nn.Linear), shapes=shapes)

    def embedding(rows: int) -> Part:
        return Part((nn.Embedding,), shapes=[("weight", (rows, C))], settings=[("max_norm", None)])

    norm_shapes = [("weight", (C,)), ("bias", (C,) if bias else None)]
    norm = Part((LayerNorm,), shapes=norm_shapes, settings=[("eps", eps)])
    dropout = Part((nn.Dropout,))
    attn = Part(
        (CausalSelfAttention,),
        {"c_attn": linear(C, 3 * C), "c_proj": linear(C, C), "resid_dropout": dropout},
        methods=("forward", "attend"),
    )
    mlp_layers = {"c_fc": linear(C, n_inner), "c_proj": linear(n_inner, C), "dropout": dropout}
    block = Part(
        (Block,), {"ln_1": norm, "attn": attn, "ln_2": norm, "mlp": Part((MLP,), mlp_layers)}
    )
    blocks = Part((nn.ModuleList,), {str(i): block for i in range(n_layer)})
    transformer = Part(
        (nn.ModuleDict,),
        {
            "wte": embedding(V),
            "wpe": embedding(block_size),
            "drop": dropout,
            "h": blocks,
            "ln_f": norm,
        },
    )
    return Part(
        (GPT,),
        {"transformer": transformer, "lm_head": linear(C, V, bias=False)},
        methods=("forward", "hidden", "head", "prefill", "decode"),
    )


def difference(model: GPT) -> str | None:
    """The first thing that is not as in the plain model, like "model.lm_head has a hook"."""
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return "torch has a hook for every module"
    if edit := plain_code.edit():
        return edit
    c = model.config
    n_inner = c.n_inner or 4 * c.n_embd
    plain = _plain_gpt(c.block_size, c.vocab_size, c.n_layer, c.n_embd, n_inner, c.bias, c.eps)
    found = _in_module(model, plain, c, device_of(model), dtype_of(model))
    return found and f"model{found}"


# The next two return the rest of a sentence that begins with the name of what they were given.


def _in_module(
    module: Any, plain: Part, config: GPTConfig, device: torch.device, dtype: torch.dtype
) -> str | None:
    if type(module) not in plain.classes:
        return " is missing" if module is None else f" is a {type(module).__name__}"
    attributes = module.__dict__  # which is several times faster than `getattr` on a module
    if attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]:
        return " has a hook"
    if attributes["training"] and (attributes.get("p") or config.dropout):
        return " is in training mode, with dropout"
    for name in plain.methods:
        if name in attributes:
            return f".{name} was replaced"
    for name, value in plain.settings:
        if attributes[name] != value:
            return f".{name} is {attributes[name]}, not {value}"
    for name, shape in plain.shapes:
        if found := _in_parameter(attributes["_parameters"].get(name), shape, device, dtype):
            return f".{name}{found}"

    if plain.children:
        own_config = attributes.get("config", config)
        if own_config is not config and own_config != config:
            return ".config differs from the model's"
        children = attributes["_modules"]
        if type(module) is nn.ModuleList and len(children) != config.n_layer:
            return f" has {len(children)} blocks, not {config.n_layer}"
        for name, child in plain.children.items():
            if found := _in_module(children.get(name), child, config, device, dtype):
                return f".{name}{found}"
    return None


def _in_parameter(
    p: Any, shape: tuple[int, ...] | None, device: torch.device, dtype: torch.dtype
) -> str | None:
    if shape is None:
        return None if p is None else " was added"
    if type(p) is not Parameter:
        return " is missing, or no plain Parameter"
    if p.shape != shape:
        return f" has the shape {tuple(p.shape)}, not {shape}"
    if p.dtype is not dtype:
        may_be_half = dtype is torch.float32 and len(shape) == 2 and p.is_cpu
        if not (may_be_half and p.dtype is torch.float16):
            return f" is {p.dtype}, and the model {dtype}"
    if p.device != device:
        return f" is on {p.device}, and the model on {device}"
    if not p.is_contiguous():
        return " is not contiguous"
    if p.is_cuda and p.data_ptr() % 16:  # which the GPU's prefetch needs
        return " is not aligned to 16 bytes"
    return None
