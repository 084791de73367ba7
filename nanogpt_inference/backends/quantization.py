"""Weights in 8 bits, for the fused engine.

A decode step is limited by reading bytes, so this halves them. Each row of a matrix becomes whole
numbers from -127 to 127, its codes, and one scale that turns them back into weights.

The model's own float16 matrices get those rounded values, for matmuls that are so large that
reading is not their limit. The codes go in a twin, `model.int8`, which shares all else with it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from nanogpt_inference.kernels import int8_of as int8_of
from nanogpt_inference.model import GPT, weights_of


def follow_edits(model: GPT) -> None:
    """Make new codes if a parameter was replaced or changed. The model keeps its exact values."""
    twin = int8_of(model)
    if twin and getattr(twin, "made_from", None) != _versions(model):
        update_twin(model, round_model=False)


def _versions(model: GPT) -> list[tuple[int, int]]:
    """torch counts a tensor's changes, but not those through `.data` or in inference mode."""
    return [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in weights_of(model)]


@torch.inference_mode()
def update_twin(model: GPT, round_model: bool) -> None:
    """With `round_model`, the model's own matrices get the values that the codes stand for."""
    twin = int8_of(model)
    for name, part in twin.named_modules():
        original: Any = model.get_submodule(name)
        if part is twin.transformer.ln_f:
            continue
        for key in part._parameters:  # all but the codes are the model's own
            if not (key == "weight" and isinstance(part, nn.Linear)):
                part._parameters[key] = original._parameters[key]
        if isinstance(part, nn.Linear) and part is not twin.lm_head:
            values = _round_rows(original.weight.float(), part)
            if round_model:
                original.weight.copy_(values)

    # A few channels of the head's input are huge, and their weights tiny: a row's scale would be
    # far too coarse for those. So each column has a scale too, which the norm before it applies.
    head = model.lm_head.weight.float()
    columns = _best_columns(head, twin.lm_head)
    # Rounding a block's matrix twice changes nothing. But the head would get other scales.
    is_new = not _is_close(head, _values(twin.lm_head) * columns)
    if is_new:
        columns = head.abs().amax(0)
        columns = (columns / columns.max()).nan_to_num(1).clamp(min=1e-3)
        values = _round_rows(head / columns, twin.lm_head) * columns
        if round_model:
            model.lm_head.weight.copy_(values)
    for name, p in model.transformer.ln_f.named_parameters():
        scaled = twin.transformer.ln_f.get_parameter(name)
        if is_new or not _is_close(scaled.float(), p * columns):
            scaled.copy_(p * columns)
    twin.made_from = _versions(model)


def _values(layer: Any) -> Tensor:
    return layer.weight * layer.scales[:, None]


def _best_columns(head: Tensor, layer: Any) -> Tensor:
    """The columns' scales with which the layer's present codes come closest to this head."""
    values = _values(layer)
    return ((head * values).sum(0) / values.square().sum(0)).nan_to_num(1)


def _is_close(a: Tensor, b: Tensor) -> bool:
    """Within float16's rounding."""
    return torch.allclose(a, b, rtol=2e-3, atol=1e-7)


def _round_rows(weight: Tensor, layer: Any) -> Tensor:
    """Give the layer this matrix's codes and scales. Return the values that they stand for."""
    scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127  # (outputs, 1)
    codes = (weight / scales).round()
    layer.weight.copy_(codes)
    layer.scales.copy_(scales[:, 0])
    return codes * scales
