"""From a state dict to a model."""

from typing import Any

import torch
from torch import Tensor

from nanogpt_inference.model import GPT, GPTConfig


def adopt(config: GPTConfig, weights: dict[str, Tensor], kind: type[GPT] = GPT) -> GPT:
    """A model that takes over the tensors of a state dict, without first filling random ones."""
    with torch.device("meta"):
        model = kind(config)
    for name, p in model.named_parameters():
        if name not in weights or weights[name].shape != p.shape:
            raise ValueError(f"expected GPT-2 weights with {name} of shape {tuple(p.shape)}")
    wte, wanted = weights["transformer.wte.weight"], model.state_dict()
    head = weights.get("lm_head.weight")
    if head is not None and not torch.equal(head.nan_to_num(), wte.nan_to_num()):
        raise ValueError("expected GPT-2 weights, whose lm_head is tied to wte")
    for name in weights:  # old checkpoints hold their causal masks; nothing else may be dropped
        if name not in wanted and not name.endswith((".attn.bias", ".attn.masked_bias")):
            raise ValueError(f"expected GPT-2 weights, but found {name}")
    model.load_state_dict({name: weights.get(name, wte) for name in wanted}, assign=True)
    model.lm_head.weight = model.transformer.wte.weight
    return model.float()


def saved_fields(state_dict: Any) -> dict[str, Any]:
    """The fields of GPTConfig that `GPT.state_dict` noted, because nanoGPT's train.py does not save them."""
    return getattr(state_dict, "_metadata", {}).get("gpt", {})


def saved_gelu(state_dict: Any) -> str | None:
    return saved_fields(state_dict).get("gelu")
