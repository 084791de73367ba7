"""Weights in 8 bits, for the fused engine.

A decode step is limited by reading bytes, so this halves them. Each row of a matrix becomes whole
numbers from -127 to 127, its codes, and one scale that turns them back into weights.

The model's own float16 matrices get those rounded values, for products that are so large that
reading is not their limit. The codes go in a twin, `model.int8`, which shares all else with it.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from nanogpt_inference import cpu
from nanogpt_inference.model import GPT, dtype_of


def use_int8(model: GPT) -> None:
    """Round the matrices now, and again whenever a state dict is loaded."""
    cpu.use_half_weights(model)
    shared = {id(thing): thing for thing in (model.config, *model.parameters())}
    with torch.inference_mode(False):
        twin = copy.deepcopy(model, shared)
        twin.transformer.ln_f = copy.deepcopy(model.transformer.ln_f)
        for layer in cpu.matrices(twin):
            codes = torch.empty_like(layer.weight, dtype=torch.int8)
            layer.weight = nn.Parameter(codes, requires_grad=False)
            layer.register_buffer("scales", codes.new_empty(len(codes), dtype=torch.float32))
    vars(model)["int8"] = twin  # not as a submodule, so it stays out of the state dict
    model.register_load_state_dict_post_hook(_round_matrices)
    _round_matrices(model)


@torch.no_grad()
def _round_matrices(model: GPT, *_: Any) -> None:
    twin = model.int8
    assert twin is not None
    blocks = cpu.matrices(model.transformer)
    for layer, rounded in zip(blocks, cpu.matrices(twin.transformer), strict=True):
        layer.weight.copy_(_round_rows(layer.weight.float(), rounded))

    # A few channels of the head's input are huge, and their weights tiny: a row's scale would be
    # far too coarse for those. So each column has a scale too, which the norm before it applies.
    head = model.lm_head.weight.float()
    columns = head.abs().amax(0)
    columns = (columns / columns.max()).nan_to_num(1).clamp(min=1e-3)
    model.lm_head.weight.copy_(_round_rows(head / columns, twin.lm_head) * columns)
    for name, p in model.transformer.ln_f.named_parameters():
        twin.transformer.ln_f.get_parameter(name).copy_(p * columns)


def _round_rows(weight: Tensor, layer: Any) -> Tensor:
    """Give the layer this matrix's codes and scales. Return the values that they stand for."""
    scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127  # (outputs, 1)
    codes = (weight / scales).round()
    layer.weight.copy_(codes)
    layer.scales.copy_(scales[:, 0])
    return codes * scales


def with_the_head_of(twin: GPT, model: GPT) -> GPT:
    """A view of the twin that ends as this model does, in float16."""
    view = copy.copy(twin)
    view._modules = dict(twin._modules)
    view.config = model.config
    view.transformer = nn.ModuleDict({**twin.transformer, "ln_f": model.transformer.ln_f})
    view.lm_head = model.lm_head
    return view


def dtype_name(model: GPT) -> str:
    return "int8" if model.int8 else str(dtype_of(model)).removeprefix("torch.")
