"""Log-probabilities, in one pass over the logits.

A token's log-probability is its logit less the row's log-sum-exp. That sum needs the row's maximum,
which seems to call for two passes. But as in FlashAttention, a running sum can be rescaled whenever
the running maximum rises. The entropy is one more such sum.

The row is cut into groups of neighbouring ids, each with a maximum of its own. The likeliest token
lies in the group with the highest, so finding it reads only that group again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.arithmetic import LOG2_E
from nanogpt_inference.kernels.gpu.launch import launch, wait

INF = constexpr(float("inf"))
LOWEST = constexpr(-1e30)  # in place of -inf, where that would give NaN


@triton.jit
def _sums(LOGITS: Value, V: constexpr, GROUPS: constexpr, SIZE: constexpr, BV: constexpr) -> Value:
    """Each group's maximum, the row's log-sum-exp, and the logit that the model expects."""
    maxima = tl.full((GROUPS,), LOWEST, tl.float32)
    total = tl.zeros((GROUPS,), tl.float32)  # of exp(logit - maximum)
    weighted = tl.zeros((GROUPS,), tl.float32)  # the same, each times its logit
    for first in range(0, SIZE, BV):
        ids = tl.arange(0, GROUPS)[:, None] * SIZE + first + tl.arange(0, BV)[None, :]
        x = tl.load(LOGITS + ids, ids < V, -INF).to(tl.float32)
        new_maxima = tl.maximum(maxima, tl.max(x, 1))
        fade = tl.exp2((maxima - new_maxima) * LOG2_E)
        weights = tl.exp2((x - new_maxima[:, None]) * LOG2_E)
        total = total * fade + tl.sum(weights, 1)
        weighted = weighted * fade + tl.sum(weights * tl.maximum(x, LOWEST), 1)
        maxima = new_maxima
    highest = tl.max(maxima)
    fade = tl.exp2((maxima - highest) * LOG2_E)
    row_total = tl.sum(total * fade)
    return maxima, highest + tl.log(row_total), tl.sum(weighted * fade) / row_total


@triton.jit(do_not_specialize=["top"])
def _logprobs(
    LOGITS: Value, TOKENS: Value, top: Value,
    LOGPROBS: Value, GREEDY: Value, ENTROPY: Value, TOP_IDS: Value, TOP_LOGPROBS: Value,  # results
    V: constexpr, GROUPS: constexpr, SIZE: constexpr,  # SIZE ids make a group
    BV: constexpr, BS: constexpr, PDL: constexpr,  # the ids of a group in a tile, and in all
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    LOGITS += row * V
    wait(False, PDL)
    token = tl.load(TOKENS + row)
    logit = tl.load(LOGITS + token, token >= 0, 0.0).to(tl.float32)
    maxima, log_sum_exp, expected = _sums(LOGITS, V, GROUPS, SIZE, BV)
    tl.store(LOGPROBS + row, logit - log_sum_exp)
    tl.store(ENTROPY + row, tl.maximum(log_sum_exp - expected, 0.0))

    # Take the likeliest tokens one by one, and among equals the lowest id first.
    groups = tl.arange(0, GROUPS)
    members = tl.arange(0, BS)
    best = tl.full((), INF, tl.float32)
    best_id = -1
    for rank in range(tl.maximum(top, 1)):
        earlier = best
        best = tl.max(maxima)
        group = tl.min(tl.where(maxima == best, groups, GROUPS))
        ids = group * SIZE + members
        x = tl.load(LOGITS + ids, (members < SIZE) & (ids < V), -INF).to(tl.float32)
        is_left = (x < earlier) | ((x == earlier) & (ids > best_id))
        best_id = tl.min(tl.where(is_left & (x == best), ids, V - 1))
        tl.store(GREEDY + row, best_id == token, rank == 0)
        tl.store(TOP_IDS + row * top + rank, best_id, rank < top)
        tl.store(TOP_LOGPROBS + row * top + rank, best - log_sum_exp, rank < top)
        runner_up = tl.max(tl.where(is_left & (ids != best_id), x, -INF))
        maxima = tl.where(groups == group, runner_up, maxima)


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
    """The fields of `Logprobs`."""
    n, V = logits.shape
    results = [
        logits.new_empty(n, dtype=torch.float32),
        logits.new_empty(n, dtype=torch.bool),
        logits.new_empty(n, dtype=torch.float32),
        logits.new_empty(n, top, dtype=torch.long),
        logits.new_empty(n, top, dtype=torch.float32),
    ]
    groups, BV, warps = tiles.LOGPROBS
    size = cdiv(V, groups * BV) * BV
    launch(
        _logprobs, (n,),
        logits.contiguous(), tokens, top, *results,
        V=V, GROUPS=groups, SIZE=size, BV=BV, BS=next_power_of_2(size), num_warps=warps,
    )  # fmt: skip
    return results
