"""The head's matmul fused with logprobs.py, so that scoring writes no logits.

A token's logits are 100 kB, and would go to memory and back. Here each tile of the matmul is one
group of ids, and leaves only that group's three sums. A second kernel joins the groups.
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


@triton.jit(do_not_specialize=["M"])
def _head(
    X: Value, W: Value, TOKENS: Value, M: Value,
    steps: Value,  # K / BK; as a constant, it would keep the assembler busy for seconds
    MAXIMA: Value, TOTALS: Value, WEIGHTED: Value,  # results (groups, M)
    LOGIT: Value,  # and each token's own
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
    k = tl.arange(0, BK)[None, :]
    X += tl.minimum(m, M - 1)[:, None] * K + k  # past an edge, read the last row again
    W += tl.minimum(ids, V - 1)[:, None] * K + k
    token = tl.load(TOKENS + m, m < M, 0).to(tl.int32)

    logits = tl.zeros((BM, BN), tl.float32) + tl.where(ids < V, 0.0, LOWEST)[None, :]
    for step in range(0, steps * BK, BK):
        inside = (K % BK == 0) | (step + k < K)
        x = tl.load(X + step, inside, 0.0)
        w = tl.load(W + step, inside, 0.0)
        logits = tl.dot(x, tl.trans(w), logits)

    maxima = tl.max(logits, 1)
    total, weighted = sums_of(logits, maxima)
    tl.store(MAXIMA + group * M + m, maxima, m < M)
    tl.store(TOTALS + group * M + m, total, m < M)
    tl.store(WEIGHTED + group * M + m, weighted, m < M)
    logit = tl.sum(tl.where(ids[None, :] == token[:, None], logits, 0.0), 1)
    tl.store(LOGIT + m, logit, (m < M) & (token // BN == group))


@triton.jit(do_not_specialize=["M"])
def _join(
    MAXIMA: Value, TOTALS: Value, WEIGHTED: Value, LOGIT: Value, M: Value,  # from `_head`
    LOGPROBS: Value, GREEDY: Value, ENTROPY: Value,  # results
    GROUPS: constexpr, BG: constexpr, BM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    groups = tl.arange(0, BG)[:, None]
    at = groups * M + tl.minimum(m, M - 1)[None, :]
    wait(False, PDL)
    maxima = tl.load(MAXIMA + at, groups < GROUPS, LOWEST)
    totals = tl.load(TOTALS + at, groups < GROUPS, 0.0)
    weighted = tl.load(WEIGHTED + at, groups < GROUPS, 0.0)
    log_sum_exp, entropy = join_groups(maxima, totals, weighted)
    logit = tl.load(LOGIT + m, m < M)
    tl.store(LOGPROBS + m, logit - log_sum_exp, m < M)
    tl.store(GREEDY + m, logit == tl.max(maxima, 0), m < M)
    tl.store(ENTROPY + m, entropy, m < M)


def head_logprobs(x: Tensor, weight: Tensor, tokens: Tensor, V: int) -> list[Tensor]:
    """As `logprobs` of the first V columns of x @ weight.T, for 16-bit inputs and no top tokens."""
    M, K = x.shape
    tile = tiles.fitted(tiles.HEAD, M, V, K, tiles.hardware(x.device))
    groups = cdiv(V, tile.BN)
    sums = [x.new_empty(groups, M, dtype=torch.float32) for _ in range(3)]
    logit = x.new_empty(M, dtype=torch.float32)
    launch(
        _head, (cdiv(M, tile.BM * BAND.value) * BAND.value * groups,),
        x, weight, tokens, M, cdiv(K, tile.BK), *sums, logit,
        V=V, K=K, BM=tile.BM, BN=tile.BN, BK=tile.BK, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    results = new_results(x, top=0)
    launch(
        _join, (cdiv(M, tiles.JOIN),),
        *sums, logit, M, *results[:3],
        GROUPS=groups, BG=next_power_of_2(groups), BM=tiles.JOIN,
    )  # fmt: skip
    return results
