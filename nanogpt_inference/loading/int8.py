"""Give a model its twin in 8 bits, which backends/quantization.py explains."""

import copy
from typing import Any

import torch
from torch import nn

from nanogpt_inference.backends.quantization import int8_of, update_twin
from nanogpt_inference.loading import half
from nanogpt_inference.model import GPT, dtype_of


def use_int8(model: GPT) -> None:
    """Round the matrices now, and again whenever a state dict is loaded."""
    half.use_half_weights(model)
    shared = {id(thing): thing for thing in (model.config, *model.parameters())}
    with torch.inference_mode(False):
        twin = copy.deepcopy(model, shared)
        twin.transformer.ln_f = copy.deepcopy(model.transformer.ln_f)
        for layer in half.matrices(twin):
            codes = torch.zeros_like(layer.weight, dtype=torch.int8)
            layer.weight = nn.Parameter(codes, requires_grad=False)
            layer.register_buffer("scales", codes.new_zeros(len(codes), dtype=torch.float32))
    vars(model)["int8"] = twin  # not as a submodule, so it stays out of the state dict
    model.register_load_state_dict_post_hook(_round_matrices)
    _round_matrices(model)


def _round_matrices(model: GPT, *_: Any) -> None:
    update_twin(model, round_model=True)


def dtype_name(model: GPT) -> str:
    return "int8" if int8_of(model) else str(dtype_of(model)).removeprefix("torch.")
