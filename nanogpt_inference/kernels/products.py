"""Matrix products, with the bias, GELU, norm and residual that ride along."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn import functional as F
from triton import cdiv
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels import tiles
from nanogpt_inference.kernels.launch import launch, prefetch, prefetch_arguments, wait
from nanogpt_inference.kernels.rows import normalise
from nanogpt_inference.model import LayerNorm


@triton.jit
def _activate(y: Value, n: Value, GELU: constexpr, VALID: constexpr) -> Value:
    """The end of every product: GELU for the MLP, or -inf for the padding of the vocabulary."""
    if GELU == "tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    if GELU == "exact":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    if VALID is not None:
        y = tl.where(n < VALID, y, float("-inf"))
    return y


@triton.jit(do_not_specialize=["early"])
def _matvec(X: Value, W: Value, BIAS: Value, Y: Value, A: Value, a_bytes: Value, B: Value, b_bytes: Value,
            early: Value, GAIN: Value, SHIFT: Value, N: constexpr, K: constexpr, BN: constexpr, BK: constexpr,
            EPS: constexpr, ADD: constexpr, GELU: constexpr, VALID: constexpr, PDL: constexpr) -> None:
    """y = activate(W @ norm(x) + bias), or y += W @ x + bias, for BN outputs of one row.

    The program holds its BN rows of W in registers before it waits. It takes them in pieces of BK,
    because a block's size is a power of two and K rarely is. Each program repeats the norm, which
    is cheaper than one more kernel.
    """
    row = tl.program_id(0)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    PIECES: constexpr = (K + BK - 1) // BK
    ws, gains, shifts, xs = (), (), (), ()  # type: (Value, Value, Value, Value)
    for i in tl.static_range(PIECES):
        k = i * BK + tl.arange(0, BK)[None, :]
        inside = (n[:, None] < N) & (k < K)
        ws += (tl.load(W + n[:, None] * K + k, inside, 0.0, eviction_policy="evict_first"),)
        if GAIN is not None:
            gains += (tl.load(GAIN + k, k < K, 0.0),)
        if SHIFT is not None:
            shifts += (tl.load(SHIFT + k, k < K, 0.0),)
    bias = 0.0 if BIAS is None else tl.load(BIAS + n, n < N)
    prefetch(A, a_bytes, B, b_bytes, PDL)
    wait(early, PDL)

    sums, squares = tl.zeros((1, BK), tl.float32), tl.zeros((1, BK), tl.float32)
    for i in tl.static_range(PIECES):
        k = i * BK + tl.arange(0, BK)[None, :]
        xs += (tl.load(X + row * K + k, k < K, 0.0).to(tl.float32),)
        sums += xs[i]
        squares += xs[i] * xs[i]
    residual = tl.load(Y + row * N + n, n < N) if ADD else 0.0
    products = tl.zeros((BN, BK), tl.float32)
    for i in tl.static_range(PIECES):
        x = xs[i]
        if GAIN is not None:
            x = normalise(x, tl.sum(sums, 1)[:, None], tl.sum(squares, 1)[:, None], K, EPS)
            x *= gains[i]
        if SHIFT is not None:
            x += shifts[i]
        products += ws[i].to(tl.float32) * x
    y = _activate(tl.sum(products, 1) + bias, n, GELU, VALID)
    tl.store(Y + row * N + n, y + residual, n < N)


@triton.jit(do_not_specialize=["early", "M"])
def _matmul(X: Value, W: Value, BIAS: Value, Y: Value, A: Value, a_bytes: Value, B: Value, b_bytes: Value,
            early: Value, M: Value, N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
            STEPS: constexpr, HELD: constexpr, GELU: constexpr, VALID: constexpr, PDL: constexpr) -> None:
    """y[part] = activate(x @ W.T + bias) for one BM x BN tile, over one part of K, in STEPS of BK.

    It computes the transpose, W @ x.T: Hopper's tensor cores want 64 rows on the left and take few
    columns on the right, so that way round a small batch wastes little. The weights of the first HELD steps
    are in registers before it waits.
    """
    m = tl.program_id(0) % tl.cdiv(M, BM) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(0) // tl.cdiv(M, BM) * BN + tl.arange(0, BN)[:, None]
    part = tl.program_id(1)
    first = part * STEPS * BK + tl.arange(0, BK)[None, :]
    ws, xs = (), ()  # type: (Value, Value)
    for i in tl.static_range(HELD):
        k = first + i * BK
        ws += (tl.load(W + n * K + k, (n < N) & (k < K), 0.0, eviction_policy="evict_first"),)
    columns = tl.program_id(0) // tl.cdiv(M, BM) * BN + tl.arange(0, BN)[None, :]
    bias = 0.0 if BIAS is None else tl.load(BIAS + columns, columns < N)
    prefetch(A, a_bytes, B, b_bytes, PDL)
    wait(early, PDL)  # before the loop: Triton would hoist the loads of x above a wait inside it

    for i in tl.static_range(HELD):
        xs += (tl.load(X + m * K + first + i * BK, (m < M) & (first + i * BK < K), 0.0),)
    total = tl.zeros((BN, BM), tl.float32)
    for step in range(HELD, STEPS):
        at = first + step * BK
        x = tl.load(X + m * K + at, (m < M) & (at < K), 0.0)
        w = tl.load(W + n * K + at, (n < N) & (at < K), 0.0)
        total = tl.dot(w, tl.trans(x), total)
    for i in tl.static_range(HELD):
        total = tl.dot(ws[i], tl.trans(xs[i]), total)
    y = _activate(tl.trans(total) + bias, columns, GELU, VALID)
    tl.store(Y + (part * M + m) * N + columns, y, (m < M) & (columns < N))


def product(x: Tensor, layer: nn.Linear, tile: tiles.Tile, later: Sequence[nn.Linear] = (), *,
            norm: LayerNorm | None = None, add_to: Tensor | None = None, split: bool = False,
            gelu: str = "", valid: int | None = None) -> Tensor:
    """The layer's output (M, N). With `split`: parts (some, M, N) for `add_norm`, without the bias.

    `later` are the layers to prefetch. Only `_matvec` takes `norm` and `add_to`.
    """
    (M, K), N, w, bias = x.shape, len(layer.weight), layer.weight, None if split else layer.bias
    tile = tiles.fitted(tile, M, N, K, tiles.hardware(x.device))
    if tile.BM == 0 and tile.parts > 1:
        pieces = x.view(M, tile.parts, -1).transpose(0, 1)
        return torch.bmm(pieces, w.view(N, tile.parts, -1).permute(1, 2, 0))
    if tile.BM == 0:
        y = _cublas(x, w, bias, gelu, valid)
        return y[None] if split else y
    steps = cdiv(cdiv(K, tile.BK), tile.parts)
    y = w.new_empty(cdiv(K, steps * tile.BK), M, N) if add_to is None else add_to[None]
    arguments = (x, w, bias, y, *prefetch_arguments(later, tile.ahead, w), int(tile.early))
    constants: Any = {"N": N, "K": K, "BN": tile.BN, "BK": tile.BK, "GELU": gelu, "VALID": valid}
    if tile.BM == 1:
        gain, shift, eps = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
        launch(_matvec, (M, cdiv(N, tile.BN)), *arguments, gain, shift, **constants, EPS=eps,
               ADD=add_to is not None, num_warps=tile.warps)
    else:
        launch(_matmul, (cdiv(M, tile.BM) * cdiv(N, tile.BN), len(y)), *arguments, M, **constants, BM=tile.BM,
               STEPS=steps, HELD=min(tile.held, steps), num_warps=tile.warps, num_stages=tile.stages)
    return y if split else y[0]


def _cublas(x: Tensor, w: Tensor, bias: Tensor | None, gelu: str, valid: int | None) -> Tensor:
    if gelu == "tanh" and bias is not None and x.is_cuda:  # the one GELU that cuBLAS can fuse
        return torch._addmm_activation(bias, x, w.T, use_gelu=True)
    y = F.linear(x, w, bias)
    if valid is not None:
        y[:, valid:] = -torch.inf
    return F.gelu(y, approximate="tanh" if gelu == "tanh" else "none") if gelu else y
