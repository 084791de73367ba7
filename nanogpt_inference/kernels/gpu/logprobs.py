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
LOWEST = constexpr(-(2.0**100))  # stands for -inf, since 0 * -inf is NaN; its products are exact


@triton.jit
def sums_of(x: Value, maxima: Value) -> Value:
    """For each row of logits: the sum of exp(logit - maximum), and of that times the logit."""
    weights = tl.exp2(x * LOG2_E - maxima[:, None] * LOG2_E)  # one multiply-add for each
    return tl.sum(weights, 1), tl.sum(weights * x, 1)


@triton.jit
def join_groups(maxima: Value, totals: Value, weighted: Value) -> Value:
    """From the sums of groups, along axis 0, to the log-sum-exp and the entropy."""
    highest = tl.max(maxima, 0)
    fade = tl.exp2((maxima - highest) * LOG2_E)
    total = tl.sum(totals * fade, 0)
    log_sum_exp = highest + tl.log(total)
    expected_logit = tl.sum(weighted * fade, 0) / total
    return log_sum_exp, tl.maximum(log_sum_exp - expected_logit, 0.0)


@triton.jit
def _read_groups(
    LOGITS: Value, V: constexpr, GROUPS: constexpr, SIZE: constexpr, BV: constexpr
) -> Value:
    """The one pass. It gives each group's maximum and its two sums."""
    maxima = tl.full((GROUPS,), LOWEST, tl.float32)
    totals = tl.zeros((GROUPS,), tl.float32)
    weighted = tl.zeros((GROUPS,), tl.float32)
    for first in range(0, SIZE, BV):
        ids = tl.arange(0, GROUPS)[:, None] * SIZE + first + tl.arange(0, BV)[None, :]
        x = tl.load(LOGITS + ids, ids < V, -INF).to(tl.float32)
        x = tl.maximum(x, LOWEST, tl.PropagateNan.ALL)
        new_maxima = tl.maximum(maxima, tl.max(x, 1))
        fade = tl.exp2((maxima - new_maxima) * LOG2_E)
        more_totals, more_weighted = sums_of(x, new_maxima)
        totals = totals * fade + more_totals
        weighted = weighted * fade + more_weighted
        maxima = new_maxima
    return maxima, totals, weighted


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
    maxima, totals, weighted = _read_groups(LOGITS, V, GROUPS, SIZE, BV)
    log_sum_exp, entropy = join_groups(maxima, totals, weighted)
    tl.store(LOGPROBS + row, logit - log_sum_exp)
    tl.store(ENTROPY + row, entropy)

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


def new_results(rows: Tensor, top: int) -> list[Tensor]:
    """The fields of `Logprobs`, with an entry for each of the rows."""
    n = len(rows)
    return [
        rows.new_empty(n, dtype=torch.float32),
        rows.new_empty(n, dtype=torch.bool),
        rows.new_empty(n, dtype=torch.float32),
        rows.new_empty(n, top, dtype=torch.long),
        rows.new_empty(n, top, dtype=torch.float32),
    ]


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
    n, V = logits.shape
    results = new_results(logits, top)
    groups, BV, warps = tiles.LOGPROBS
    size = cdiv(V, groups * BV) * BV
    launch(
        _logprobs, (n,),
        logits.contiguous(), tokens, top, *results,
        V=V, GROUPS=groups, SIZE=size, BV=BV, BS=next_power_of_2(size), num_warps=warps,
    )  # fmt: skip
    return results
