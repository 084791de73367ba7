"""Weights in 8 bits, for the fused engine.

A decode step is limited by reading bytes, so this halves them. Each row of a matrix becomes whole
numbers from -127 to 127, its codes, and one scale that turns them back into weights.

The codes go in a twin of the model, which shares all else with it. The model stays as it is.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from nanogpt_inference.model import GPT


@torch.inference_mode(False)
def int8_twin(model: GPT) -> GPT:
    shared = {id(thing): thing for thing in (model.config, *model.parameters())}
    twin = copy.deepcopy(model, shared)
    twin.transformer.ln_f = copy.deepcopy(model.transformer.ln_f)
    for layer in twin.modules():
        if isinstance(layer, nn.Linear):
            codes = torch.zeros_like(layer.weight, dtype=torch.int8)
            layer.weight = nn.Parameter(codes, requires_grad=False)
            layer.register_buffer("scales", codes.new_zeros(len(codes), dtype=torch.float32))
    head = twin.lm_head
    head.register_buffer("centre", head.weight.new_zeros(model.config.n_embd, dtype=torch.float32))
    round_into(twin, model)
    return twin


@torch.no_grad()
def round_into(twin: Any, model: Any) -> None:
    """Give the twin the model's present weights, in place."""
    for name, layer in twin.transformer.named_modules():
        if isinstance(layer, nn.Linear):
            round_rows(model.transformer.get_submodule(name).weight.float(), layer)

    # The head is harder. Its rows have much in common, which would use up the codes' range. So
    # their mean is kept apart, in floats, and the kernels add its product to every logit.
    head = model.lm_head.weight.float()
    centre = head[: model.config.n_tokens].mean(0)
    head = head - centre
    # A few channels of its input are huge, and their weights tiny: a row's scale would be far too
    # coarse for those. So each column has a scale too, which the norm before it applies.
    columns = column_scales(head)
    round_rows(head / columns, twin.lm_head)
    twin.lm_head.centre.copy_(centre / columns)
    for name, p in model.transformer.ln_f.named_parameters():
        twin.transformer.ln_f.get_parameter(name).copy_(p * columns)


def column_scales(weight: Tensor) -> Tensor:
    largest = weight.abs().amax(0)
    return (largest / largest.max()).nan_to_num(1).clamp(min=1e-3)


def codes_and_scales(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Their product stands for the matrix. The scales are (outputs, 1)."""
    scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (weight / scales).round(), scales


def round_rows(weight: Tensor, layer: Any) -> None:
    codes, scales = codes_and_scales(weight)
    layer.weight.copy_(codes)
    layer.scales.copy_(scales[:, 0])
