"""Someone else's language model, as the rest of the package sees it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nanogpt_inference.common import device_of
from nanogpt_inference.model import GPTConfig


class Fork(nn.Module):
    """It gives a module the `config` and the `forward` of our GPT. It has no KV cache."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        idx = torch.zeros(1, 2, dtype=torch.long, device=device_of(module))
        logits = logits_in(module(idx), idx)
        self.needs_targets = logits.size(1) == 1  # as nanoGPT does, to give every token's logits

        V = min(logits.size(2), getattr(module.config, "vocab_size", logits.size(2)))
        # The other sizes serve only to estimate memory and work.
        n_layer = getattr(module.config, "n_layer", 1)
        C = max(min(p.shape) for p in module.parameters() if p.dim() == 2)
        self.sizes = GPTConfig(module.config.block_size, V, n_layer, max(1, C // 64), C)

    def __getstate__(self) -> dict[str, Any]:
        """A fork's file comes first: pickle has to run it before it meets the module's classes."""
        return {"code": getattr(self.module, "fork_code", None)} | super().__getstate__()

    @property
    def config(self) -> GPTConfig:
        self.sizes.block_size = self.module.config.block_size  # `crop_block_size` changes it
        return self.sizes

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, None]:
        """With `targets`, every token's logits. The loss is not wanted, so any targets will do."""
        idx = idx.contiguous()
        if targets is not None and self.needs_targets:
            return logits_in(self.module(idx, idx), idx), None
        return logits_in(self.module(idx), idx), None


def names_a_fork(model: str) -> bool:
    """Of the setting `model`: is it the file with a fork's code?"""
    return model not in ("auto", "")


def logits_in(output: Any, idx: Tensor) -> Tensor:
    """(B, T or 1, V). They come alone or beside a loss, and some models drop or merge an axis."""
    for found in tree_leaves(output):
        if isinstance(found, Tensor) and found.dim() in (2, 3) and found.is_floating_point():
            if found.dim() == 3:
                return found
            return found[:, None] if found.size(0) == len(idx) else found.unflatten(0, idx.shape)
    raise ValueError("it returned no tensor of the shape (B, T, V)")


def copied(module: nn.Module, weight_for: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy, in which each parameter `p` holds `weight_for(p)`."""
    made: dict[int, Tensor] = {}  # by the id of the original, as `deepcopy` wants them
    for part in module.modules():
        for value in (*vars(part).values(), *part._buffers.values()):
            if isinstance(value, Tensor) and not value.is_leaf:  # left from a step of training
                made[id(value)] = value.detach().clone()
    for p in module.parameters():
        made[id(p)] = nn.Parameter(weight_for(p).detach(), p.requires_grad)
    return copy.deepcopy(module, made)
