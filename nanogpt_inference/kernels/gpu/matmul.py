"""Matmuls, with the bias, GELU, norm and residual that ride along."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn import functional as F
from triton import cdiv
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.common import round_up
from nanogpt_inference.kernels.gpu import sampler, tiles
from nanogpt_inference.kernels.gpu.arithmetic import activate, widen
from nanogpt_inference.kernels.gpu.gemv import _gemv, _skinny_gemm
from nanogpt_inference.kernels.gpu.launch import launch, overlap_arguments, prefetch_to_l2, wait
from nanogpt_inference.kernels.gpu.sampler import store_maxima
from nanogpt_inference.model import LayerNorm


@triton.jit(do_not_specialize=["early", "M"])
def _matmul(
    X: Value, W: Value, SCALES: Value, BIAS: Value, Y: Value,
    NEXT: Value, before: Value, after: Value, early: Value,  # the overlap, as in launch.py
    OFFSET: Value, MAXIMA: Value,  # for the head: as in gemv.py, and in sampler.py
    M: Value, N: constexpr, K: constexpr, GROUPS: constexpr,  # sizes
    BM: constexpr, BN: constexpr, BK: constexpr, STEPS: constexpr,  # the tiles
    GELU: constexpr, VALID: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """y[part] = activate(x @ W.T + bias) for one BM x BN tile, over one part of K, in STEPS of BK.

    It computes the transpose, W @ x.T: Hopper's tensor cores want 64 rows on the left and take few
    columns on the right, so that way round a small batch wastes little. But a large head goes the
    plain way round, in which few threads share a group of logits.
    """
    TRANSPOSED: constexpr = VALID is None or BM < 128
    m = tl.program_id(0) % tl.cdiv(M, BM) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(0) // tl.cdiv(M, BM) * BN + tl.arange(0, BN)
    part = tl.program_id(1)
    OUTPUTS: constexpr = N if VALID is None else VALID
    scale = 1.0 if SCALES is None else tl.load(SCALES + n[None, :], n[None, :] < OUTPUTS)
    bias = 0.0 if BIAS is None else tl.load(BIAS + n[None, :], n[None, :] < OUTPUTS)
    prefetch_to_l2(NEXT, before, PDL)
    wait(early, PDL)  # before the loop: Triton would hoist the loads of x above a wait inside it

    total = tl.zeros((BN, BM) if TRANSPOSED else (BM, BN), tl.float32)
    for step in range(STEPS):
        k = (part * STEPS + step) * BK + tl.arange(0, BK)[None, :]
        x = tl.load(X + m * K + k, (m < M) & (k < K), 0.0)
        w = tl.load(W + n[:, None] * K + k, (n[:, None] < OUTPUTS) & (k < K), 0)
        if TRANSPOSED:
            total = tl.dot(widen(w), tl.trans(x), total)
        else:
            total = tl.dot(x, tl.trans(widen(w)), total)
    prefetch_to_l2(NEXT, after, PDL)
    y = tl.trans(total) if TRANSPOSED else total
    y = activate(y * scale + bias, n[None, :], GELU, VALID)
    if OFFSET is not None:
        y += tl.load(OFFSET + m, m < M)
    tl.store(Y + (part * M + m) * N + n[None, :], y, (m < M) & (n[None, :] < N))
    if MAXIMA is not None:
        store_maxima(MAXIMA, y, m, M, tl.program_id(0) // tl.cdiv(M, BM) * BN, GROUPS)


def matmul(
    x: Tensor,
    layer: nn.Linear,
    tile: tiles.Tile,
    prefetch: nn.Linear | None = None,
    *,
    norm: LayerNorm | None = None,
    add_to: Tensor | None = None,
    split: bool = False,
    gelu: str = "",
    valid: int | None = None,
    offset: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The layer's output (M, N). With `split`: parts (some, M, N) for `add_norm`, without the bias.

    `prefetch` is a later layer, whose weights it asks for.
    Only the kernels of gemv.py take `norm` and `add_to`.

    `valid` marks the head, and is its number of token ids. `offset` (M,) is added to its logits,
    which are then written in `dtype`.
    """
    (M, K), N, w, bias = x.shape, len(layer.weight), layer.weight, None if split else layer.bias
    tile = tiles.fitted(tile, M, N, K, tiles.hardware(x.device))
    if tile.kernel == "cublas" and tile.parts > 1:
        pieces = x.view(M, tile.parts, -1).transpose(0, 1)
        return torch.bmm(pieces, w.view(N, tile.parts, -1).permute(1, 2, 0))
    if tile.kernel == "cublas":
        y = _cublas(x, w, bias, gelu, valid)
        return y[None] if split else y

    steps = cdiv(cdiv(K, tile.BK), tile.parts)
    scales, usual = (layer.scales, torch.float16) if w.dtype == torch.int8 else (None, w.dtype)
    if valid is not None:  # padding aligns the rows, which makes them faster to write and to read
        N = round_up(valid, 64)
    parts = cdiv(K, steps * tile.BK)
    y = w.new_empty(parts, M, N, dtype=dtype or usual) if add_to is None else add_to[None]
    grid = cdiv(M, tile.BM) * cdiv(N, tile.BN), len(y)
    arguments = (x, w, scales, bias, y, *overlap_arguments(tile.overlap, prefetch, w), offset)
    options: Any = {
        "N": N,
        "K": K,
        "BN": tile.BN,
        "BK": tile.BK,
        "STEPS": steps,
        "GELU": gelu,
        "VALID": valid,
        "num_warps": tile.warps,
    }
    gain, shift, eps = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
    few_rows: Any = {"WARPS": tile.warps, "EPS": eps, "ADD": add_to is not None}
    result: Any = y if split else y[0]
    if tile.kernel == "gemv":
        launch(_gemv, (M, cdiv(N, tile.BN)), *arguments, gain, shift, **options, **few_rows)
        return result

    maxima = None
    if valid is not None:
        result.maxima = maxima = sampler.new_maxima(result)  # which saves the sampler a pass
    options |= {"BM": tile.BM, "GROUPS": 0 if maxima is None else maxima.size(1)}
    if tile.kernel == "skinny_gemm":
        options |= few_rows | {"maxnreg": tile.registers}
        launch(_skinny_gemm, grid, *arguments, maxima, M, gain, shift, **options)
    else:
        launch(_matmul, grid, *arguments, maxima, M, **options, num_stages=tile.stages)
    return result


def _cublas(x: Tensor, w: Tensor, bias: Tensor | None, gelu: str, valid: int | None) -> Tensor:
    if gelu == "tanh" and bias is not None and x.is_cuda:  # the one GELU that cuBLAS can fuse
        return torch._addmm_activation(bias, x, w.T, use_gelu=True)
    y = F.linear(x, w, bias)
    if valid is not None:
        y[:, valid:] = -torch.inf
    return F.gelu(y, approximate="tanh" if gelu == "tanh" else "none") if gelu else y
