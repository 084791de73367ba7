"""The head's matmul fused with logprobs.py, so that scoring writes no logits.

A token's logits are 100 kB, and would go to memory and back. Here each tile of the matmul is one
group of ids, and leaves only that group's three sums. A second kernel joins the groups. It also
computes each token's own logit again, which is cheaper than picking that out of every tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.launch import launch, wait
from nanogpt_inference.kernels.gpu.logprobs import LOWEST, join_groups, new_results, sums_of

BAND = constexpr(16)  # tiles of tokens that meet a tile of weights while it is in the L2 cache
TIE = constexpr(1e-4)  # logits that are this close may be one logit, rounded in two ways


@triton.jit
def _add_products(
    sums: Value, X: Value, W: Value, steps: Value, K: constexpr, BK: constexpr
) -> Value:
    """sums + x @ w.T, for the rows at the pointers X (m, 1) and W (n, 1).

    `steps` is K / BK. If it were a constant, the assembler would spend seconds on this loop.
    """
    k = tl.arange(0, BK)[None, :]
    for step in range(0, steps * BK, BK):
        inside = (K % BK == 0) | (step + k < K)
        x = tl.load(X + step + k, inside, 0.0)
        w = tl.load(W + step + k, inside, 0.0)
        sums = tl.dot(x, tl.trans(w), sums)
    return sums


@triton.jit(do_not_specialize=["M"])
def _head(
    X: Value, W: Value, M: Value, steps: Value,
    MAXIMA: Value, TOTALS: Value, WEIGHTED: Value,  # results (groups, M)
    V: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The logits of BM tokens for one group of BN ids."""
    band_size = BAND * tl.cdiv(V, BN)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    first = (band * BAND + within % BAND) * BM
    group = within // BAND
    wait(False, PDL)
    if first >= M:  # the last band may be narrower
        return
    m = first + tl.arange(0, BM)
    ids = group * BN + tl.arange(0, BN)
    X += tl.minimum(m, M - 1)[:, None] * K  # past an edge, read the last row again
    W += tl.minimum(ids, V - 1)[:, None] * K
    logits = tl.zeros((BM, BN), tl.float32) + tl.where(ids < V, 0.0, LOWEST)[None, :]
    logits = _add_products(logits, X, W, steps, K, BK)

    maxima = tl.max(logits, 1)
    total, weighted = sums_of(logits, maxima)
    tl.store(MAXIMA + group * M + m, maxima, m < M)
    tl.store(TOTALS + group * M + m, total, m < M)
    tl.store(WEIGHTED + group * M + m, weighted, m < M)


@triton.jit(do_not_specialize=["M"])
def _join(
    X: Value, W: Value, TOKENS: Value, M: Value, steps: Value,
    MAXIMA: Value, TOTALS: Value, WEIGHTED: Value,  # from `_head`
    LOGPROBS: Value, GREEDY: Value, ENTROPY: Value,  # results
    GROUPS: constexpr, K: constexpr, BG: constexpr, BM: constexpr, BK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, BM)
    m = tl.program_id(0) * BM + i
    row = tl.minimum(m, M - 1)
    groups = tl.arange(0, BG)[:, None]
    at = groups * M + row[None, :]
    wait(False, PDL)
    maxima = tl.load(MAXIMA + at, groups < GROUPS, LOWEST)
    totals = tl.load(TOTALS + at, groups < GROUPS, 0.0)
    weighted = tl.load(WEIGHTED + at, groups < GROUPS, 0.0)
    log_sum_exp, entropy = join_groups(maxima, totals, weighted)
    highest = tl.max(maxima, 0)

    # A matmul rounds as `_head` did, where a plain sum would not. We want only its diagonal.
    W += tl.load(TOKENS + row)[:, None] * K
    X += row[:, None] * K
    logits = _add_products(tl.zeros((BM, BM), tl.float32), X, W, steps, K, BK)
    logit = tl.sum(tl.where(i[:, None] == i[None, :], logits, 0.0), 1)
    tl.store(LOGPROBS + m, tl.minimum(logit, highest) - log_sum_exp, m < M)
    tl.store(GREEDY + m, logit >= highest - TIE, m < M)
    tl.store(ENTROPY + m, entropy, m < M)


def head_logprobs(x: Tensor, weight: Tensor, tokens: Tensor, V: int) -> list[Tensor]:
    """As `logprobs` of the first V columns of x @ weight.T, for 16-bit inputs and no top tokens."""
    M, K = x.shape
    tile = tiles.fitted(tiles.HEAD, M, V, K, tiles.hardware(x.device))
    groups = cdiv(V, tile.BN)
    steps = cdiv(K, tile.BK)
    sums = [x.new_empty(groups, M, dtype=torch.float32) for _ in range(3)]
    launch(
        _head, (cdiv(M, tile.BM * BAND.value) * BAND.value * groups,),
        x, weight, M, steps, *sums,
        V=V, K=K, BM=tile.BM, BN=tile.BN, BK=tile.BK, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    results = new_results(x, top=0)
    launch(
        _join, (cdiv(M, tiles.JOIN),),
        x, weight, tokens, M, steps, *sums, *results[:3],
        GROUPS=groups, K=K, BG=next_power_of_2(groups), BM=tiles.JOIN, BK=tile.BK,
    )  # fmt: skip
    return results
