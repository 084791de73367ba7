"""What a job adds to sampling: each row's own random numbers, and the repetition penalty."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogpt_inference.backends.operands import RowFields
from nanogpt_inference.loading import int8
from nanogpt_inference.loading.half import Linear
from nanogpt_inference.model import GPT, device_of, dtype_of

GROUP = 256  # ids
SHIFT_COLUMNS = 64  # two would do, but the rows of logits should stay aligned


def draw(x: Tensor, key: Tensor) -> Tensor:
    """A token for each row of logits: first a group of ids by its total weight, then a member.

    Each choice is a race: divide every weight by its own exponential random number, and take the
    largest. Two short races need few random numbers. And unlike a search in running sums, a race
    comes out the same when another batch size rounds the logits a little differently.
    """
    B, V = x.shape
    weights = F.pad(x.softmax(1), (0, -V % GROUP)).view(B, -1, GROUP)  # (B, groups, GROUP)
    times = exponentials(key, GROUP + weights.size(1))
    group = (weights.sum(2) / times[:, GROUP:]).argmax(1)
    members = weights[torch.arange(B, device=x.device), group]
    member = (members / times[:, :GROUP]).argmax(1)
    return group * GROUP + member


def exponentials(key: Tensor, n: int) -> Tensor:
    """(B, n) random numbers that depend on the keys alone: each key's SplitMix64 stream."""
    counters = torch.arange(1, n + 1, device=key.device) * _signed(0x9E3779B97F4A7C15)
    bits = _mix(_mix(key)[:, None] + counters) & (2**23 - 1)
    uniform = (bits.float() + 0.5) / 2**23
    return -uniform.log()


def _mix(z: Tensor) -> Tensor:
    z = (z ^ _shift_right(z, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ _shift_right(z, 27)) * _signed(0x94D049BB133111EB)
    return z ^ _shift_right(z, 31)


def _signed(constant: int) -> int:
    """SplitMix64 is defined on uint64. torch has int64, which wraps around in the same way."""
    return constant - 2**64


def _shift_right(z: Tensor, bits: int) -> Tensor:
    return (z >> bits) & (2 ** (64 - bits) - 1)  # the mask drops the copies of the sign bit


class HeadWithShift(nn.Module):
    """The model's own head, whatever that is, with the shift's columns after its logits."""

    def __init__(self, head: nn.Module, weight: Tensor) -> None:
        super().__init__()
        self.head = head
        self.weight = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.head(x), F.linear(x, self.weight)], dim=-1)


@torch.inference_mode(False)
def with_shift_column(model: GPT, earlier: GPT | None, for_kernels: bool) -> GPT:
    """A view of the model whose last two logits add up to what centring took from the others.

    The repetition penalty multiplies logits, so it needs them as they were. Because the shift comes
    out of the head, it reaches the sampler through any engine. An `earlier` view's matrix is used
    again, since graphs point at it.
    """
    V, C = model.config.vocab_size, model.config.n_embd
    centre = model.centre.to(device_of(model), dtype_of(model))
    view: Any = copy.copy(model)
    view._modules = dict(model._modules)
    view.config = replace(model.config, vocab_size=V + SHIFT_COLUMNS, n_tokens=None)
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
    if model.int8:
        vars(view)["int8"] = int8.with_the_head_of(model.int8, view)
    return view


def penalised(logits: Tensor, shift: Tensor, rows: RowFields) -> Tensor:
    """As in transformers: the logit of each token in the window moves down by a factor, once."""
    in_window = torch.arange(rows.tokens.size(1), device=logits.device) <= rows.pos[:, None]
    seen = rows.tokens.where(in_window, rows.last)
    centred = logits.gather(1, seen)
    original = centred + shift
    penalty = rows.penalty[:, None]
    factor = penalty.where(original < 0, 1 / penalty)
    change = (original * (factor - 1)).nan_to_num(0, 0, 0)  # a banned token stays at -inf
    return logits.scatter(1, seen, centred + change)
