"""Get back the logits as they were before centring.

Loading takes the embeddings' mean out of the head, which shifts all logits of a position alike.
Softmax ignores that, but the repetition penalty multiplies logits, and a user's function may do
anything. So the head gets a few more columns, which compute the shift. They reach us through any
`decode`, a user's own too.
"""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogpt_inference.backends.linear import Linear
from nanogpt_inference.kernels import int8_of
from nanogpt_inference.model import GPT, GPTConfig, device_of, dtype_of

SHIFT_COLUMNS = 64  # two would do, but the rows of logits should stay aligned


class HeadWithShift(nn.Module):
    """The model's own head, whatever that is, with the shift's columns after its logits."""

    def __init__(self, head: nn.Module, weight: Tensor) -> None:
        super().__init__()
        self.head = head
        self.weight = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.head(x), F.linear(x, self.weight)], dim=-1)


@torch.inference_mode(False)
def with_shift_columns(model: GPT, earlier: GPT | None, for_kernels: bool) -> GPT:
    """A view of the model. An `earlier` view's matrix is used again, since graphs point at it."""
    V, C = model.config.vocab_size, model.config.n_embd
    centre = model.centre.to(device_of(model), dtype_of(model))
    view = _view_of(model, replace(model.config, vocab_size=V + SHIFT_COLUMNS, n_tokens=None))
    if for_kernels:  # which call no module, so the whole head becomes one longer matrix
        head = model.lm_head.weight.data
        weight = earlier.lm_head.weight.data if earlier else head.new_empty(V + SHIFT_COLUMNS, C)
        weight[:V] = head
        view.lm_head = Linear(C, V + SHIFT_COLUMNS, bias=False, device="meta")
        view.lm_head.weight = nn.Parameter(weight)
    else:
        weight = earlier.lm_head.weight.data if earlier else centre.new_empty(SHIFT_COLUMNS, C)
        view.lm_head = HeadWithShift(model.lm_head, weight)
    # Where the weights are narrower than the activations, a second row holds what rounding lost.
    weight[-SHIFT_COLUMNS:] = centre
    weight[-2] = centre - weight[-1]
    if twin := int8_of(model):  # its blocks stay in 8 bits, and it ends as the view does
        twin = vars(view)["int8"] = _view_of(twin, view.config)
        twin.transformer = nn.ModuleDict({**twin.transformer, "ln_f": model.transformer.ln_f})
        twin.lm_head = view.lm_head
    return view


def _view_of(model: GPT, config: GPTConfig) -> Any:
    view = copy.copy(model)
    view._modules = dict(model._modules)
    view.config = config
    return view


def uncentred(logits: Tensor, config: GPTConfig) -> Tensor:
    """From such a view's logits to the model's own, in float32."""
    if logits.size(1) != config.vocab_size + SHIFT_COLUMNS:
        raise ValueError(
            "`repetition_penalty` and `logits_processor` need logits from the model's lm_head"
        )
    shift = logits[:, -2:].sum(1, keepdim=True, dtype=torch.float32)
    logits = (logits[:, : config.vocab_size] + shift).float()
    logits[:, config.unpadded_vocab_size :] = -torch.inf
    return logits
