"""Sampling in torch, with each row's own settings and its own random numbers."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogpt_inference.cpu import Linear
from nanogpt_inference.model import GPT, lowest_in_top_p

if TYPE_CHECKING:
    from nanogpt_inference.batching.rows import Rows

GROUP = 256  # ids


def filtered(logits: Tensor, rows: Rows, ranks: int) -> Tensor:
    """Logits after temperature, top-k and top-p. No row's filter needs more than the `ranks` best."""
    greedy, V = rows.temperature[:, None] == 0, logits.size(1)
    x = logits.float() / rows.temperature[:, None].where(~greedy, 1.0)
    if ranks:
        (ranked, ids), k, p = x.topk(ranks), rows.top_k[:, None], rows.top_p[:, None]
        x.masked_fill_(
            x < ranked.gather(1, k.clamp(1, ranks) - 1).where(k < V, -torch.inf), -torch.inf
        )
        cut = lowest_in_top_p(x, ids, p)
        x.masked_fill_(x < cut.where(p < 1, -torch.inf), -torch.inf)
    return x


def keep_only_the_best_of_greedy_rows(x: Tensor, rows: Rows) -> None:
    others = torch.arange(x.size(1), device=x.device) != x.argmax(1, keepdim=True)
    x.masked_fill_(others & (rows.temperature[:, None] == 0), -torch.inf)


def draw(x: Tensor, key: Tensor) -> Tensor:
    """A token for each row of logits, by a race among groups of ids and another within the winner.

    Two short races need few random numbers. And unlike a search in running sums, a race comes out the same
    when another batch size rounds the logits a little differently.
    """
    weights = F.pad(x.softmax(1), (0, -x.size(1) % GROUP)).view(len(x), -1, GROUP)
    time = exponentials(key, GROUP + weights.size(1))
    group = (weights.sum(2) / time[:, GROUP:]).argmax(1)
    members = weights[torch.arange(len(x), device=x.device), group]
    return group * GROUP + (members / time[:, :GROUP]).argmax(1)


def exponentials(key: Tensor, n: int) -> Tensor:
    """(B, n) random times that depend on the keys alone: each row is the SplitMix64 stream of its key."""
    z = _mix(
        _mix(key)[:, None]
        + torch.arange(1, n + 1, device=key.device) * (0x9E3779B97F4A7C15 - 2**64)
    )
    return -(((z & (2**23 - 1)) + 0.5) / 2**23).log()


def _mix(z: Tensor) -> Tensor:
    for shift, factor in (
        (30, 0xBF58476D1CE4E5B9 - 2**64),
        (27, 0x94D049BB133111EB - 2**64),
        (31, 1),
    ):
        # Int64 wraps; the mask drops the sign.
        z = (z ^ ((z >> shift) & (2 ** (64 - shift) - 1))) * factor
    return z


@torch.inference_mode(False)
def with_shift_column(model: GPT, view: GPT | None) -> GPT:
    """A view of the model with one more logit: what centring the embeddings took from all the others.

    The repetition penalty multiplies logits, so it needs them as they were. Coming out of the head as a
    logit, the shift reaches the sampler through any engine. An earlier `view` is refreshed in place.
    """
    weight = model.transformer.wte.weight
    centre = model.centre.to(weight)
    if view is None:
        view = copy.copy(model)
        view._modules = dict(model._modules)
        # 64, for alignment.
        view.config = replace(model.config, vocab_size=len(weight) + 64, n_tokens=None)
        view.lm_head = Linear(weight.size(1), len(weight) + 64, bias=False, device="meta")
        view.lm_head.weight = nn.Parameter(weight.new_empty(len(weight) + 64, weight.size(1)))
    view.lm_head.weight.data[:-64], view.lm_head.weight.data[-64:] = weight.data, centre
    return view


def penalised(logits: Tensor, shift: Tensor, rows: Rows) -> Tensor:
    """As transformers does it: the logit of each token in the window moves down by a factor, once."""
    in_window = torch.arange(rows.tokens.size(1), device=logits.device) <= rows.pos[:, None]
    seen, penalty = rows.tokens.where(in_window, rows.last), rows.penalty[:, None]
    centred = logits.gather(1, seen)
    plain = centred + shift
    return logits.scatter(1, seen, centred + plain * (penalty.where(plain < 0, 1 / penalty) - 1))
