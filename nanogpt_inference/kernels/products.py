"""Matrix products, with the bias, GELU, norm and residual that ride along."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn import functional as F
from triton import cdiv
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels.launch import launch, prefetch, prefetch_arguments, wait
from nanogpt_inference.kernels.rows import normalise
from nanogpt_inference.kernels.tiles import Tile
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
def _held(X: Value, W: Value, BIAS: Value, Y: Value, A: Value, a_bytes: Value, B: Value, b_bytes: Value,
          early: Value, M: Value, GAIN: Value, SHIFT: Value, N: constexpr, K: constexpr, BM: constexpr,
          BN: constexpr, BK: constexpr, STEPS: constexpr, SLICES: constexpr, EPS: constexpr, ADD: constexpr,
          GELU: constexpr, VALID: constexpr, PDL: constexpr) -> None:
    """As `_matvec`, for BM rows, on the tensor cores. With SLICES, each warp sums its own slice of K."""
    m = tl.program_id(0) % tl.cdiv(M, BM) * BM + tl.arange(0, BM)
    n = tl.program_id(0) // tl.cdiv(M, BM) * BN + tl.arange(0, BN)
    part = tl.program_id(1)
    ws, gains, shifts, xs = (), (), (), ()  # type: (Value, Value, Value, Value)
    for i in tl.static_range(STEPS):
        k = (part * STEPS + i) * BK + tl.arange(0, BK)[None, :]
        w = tl.load(W + n[:, None] * K + k, (n[:, None] < N) & (k < K), 0.0, eviction_policy="evict_first")
        if SLICES > 1:
            w = tl.permute(tl.reshape(w, (BN, SLICES, BK // SLICES)), (1, 0, 2))
        ws += (w,)
        if GAIN is not None:
            gains += (tl.load(GAIN + k, k < K, 0.0),)
        if SHIFT is not None:
            shifts += (tl.load(SHIFT + k, k < K, 0.0),)
    bias = 0.0 if BIAS is None else tl.load(BIAS + n, n < N)[None, :]
    prefetch(A, a_bytes, B, b_bytes, PDL)
    wait(early, PDL)

    sums, squares = tl.zeros((BM, BK), tl.float32), tl.zeros((BM, BK), tl.float32)
    for i in tl.static_range(STEPS):
        k = (part * STEPS + i) * BK + tl.arange(0, BK)[None, :]
        xs += (tl.load(X + m[:, None] * K + k, (m[:, None] < M) & (k < K), 0.0),)
        if GAIN is not None:
            sums += xs[i]
            squares += xs[i] * xs[i]
    Y += (part * M + m[:, None]) * N + n[None, :]
    inside = (m[:, None] < M) & (n[None, :] < N)
    residual = tl.load(Y, inside) if ADD else 0.0
    total = tl.zeros((SLICES, BN, BM) if SLICES > 1 else (BN, BM), tl.float32)
    for i in tl.static_range(STEPS):
        x = xs[i]
        if GAIN is not None:
            x = normalise(x, tl.sum(sums, 1)[:, None], tl.sum(squares, 1)[:, None], K, EPS) * gains[i]
        if SHIFT is not None:
            x += shifts[i]
        x = x.to(W.dtype.element_ty)
        if SLICES > 1:
            total = tl.dot(ws[i], tl.permute(tl.reshape(x, (BM, SLICES, BK // SLICES)), (1, 2, 0)), total)
        else:
            total = tl.dot(ws[i], tl.trans(x), total)
    if SLICES > 1:
        total = tl.sum(total, 0)
    tl.store(Y, _activate(tl.trans(total) + bias, n[None, :], GELU, VALID) + residual, inside)


@triton.jit(do_not_specialize=["early", "M"])
def _matmul(X: Value, W: Value, BIAS: Value, Y: Value, A: Value, a_bytes: Value, B: Value, b_bytes: Value,
            early: Value, M: Value, N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
            STEPS: constexpr, ADD: constexpr, FLIP: constexpr, GELU: constexpr, VALID: constexpr,
            PDL: constexpr) -> None:
    """y[part] = activate(x @ W.T + bias) for one BM x BN tile, over one part of K.

    It computes the transpose, W @ x.T: Hopper's tensor cores want 64 rows on the left and take few
    columns on the right, so that way round a small batch wastes little.
    """
    m = tl.program_id(0) % tl.cdiv(M, BM) * BM + tl.arange(0, BM)
    n = tl.program_id(0) // tl.cdiv(M, BM) * BN + tl.arange(0, BN)
    part = tl.program_id(1)
    bias = 0.0 if BIAS is None else tl.load(BIAS + n, n < N)[None, :]
    prefetch(A, a_bytes, B, b_bytes, PDL)
    wait(early, PDL)  # before the loop: Triton would hoist the loads of x above a wait inside it

    Y += (part * M + m[:, None]) * N + n[None, :]
    inside = (m[:, None] < M) & (n[None, :] < N)
    residual = tl.load(Y, inside) if ADD else 0.0
    total = tl.zeros((BN, BM) if FLIP else (BM, BN), tl.float32)
    for i in range(STEPS):
        k = (part * STEPS + i) * BK + tl.arange(0, BK)[None, :]
        x = tl.load(X + m[:, None] * K + k, (m[:, None] < M) & (k < K), 0.0)
        w = tl.load(W + n[:, None] * K + k, (n[:, None] < N) & (k < K), 0.0)
        total = tl.dot(w, tl.trans(x), total) if FLIP else tl.dot(x, tl.trans(w), total)
    if FLIP:
        total = tl.trans(total)
    tl.store(Y, _activate(total + bias, n[None, :], GELU, VALID) + residual, inside)


def product(x: Tensor, layer: nn.Linear, tile: Tile, ahead: Sequence[Tensor] = (), *,
            norm: LayerNorm | None = None, add_to: Tensor | None = None, split: bool = False,
            gelu: str = "", valid: int | None = None) -> Tensor:
    """The layer's output (M, N). With `split`: parts (some, M, N) for `add_norm`, without the bias.

    A projection has too few output tiles to occupy the chip, so programs share each tile's sum.
    """
    (M, K), w, bias = x.shape, layer.weight, None if split else layer.bias
    N = len(w)
    if tile.kernel == "cublas":
        if split and tile.parts > 1:
            return torch.bmm(x.view(M, tile.parts, -1).transpose(0, 1), w.view(N, tile.parts, -1).permute(1, 2, 0))
        y = _cublas(x, w, bias, gelu, valid)
        return y[None] if split else y
    steps = cdiv(cdiv(K, tile.BK), tile.parts if split else 1)
    parts = cdiv(K, steps * tile.BK)
    y = w.new_empty(parts, M, N) if add_to is None else add_to[None]
    shared = (x, w, bias, y, *prefetch_arguments(ahead, w), int(tile.early))
    options = {"N": N, "K": K, "BN": tile.BN, "BK": tile.BK, "ADD": add_to is not None, "GELU": gelu,
               "VALID": valid, "num_warps": tile.warps}
    gain, shift, eps = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
    grid = (cdiv(M, tile.BM) * cdiv(N, tile.BN), parts)
    if tile.kernel == "matvec":
        launch(_matvec, (M, cdiv(N, tile.BN)), *shared, gain, shift, EPS=eps, **options)
    elif tile.kernel == "held":
        launch(_held, grid, *shared, M, gain, shift, BM=tile.BM, STEPS=steps, SLICES=tile.stages, EPS=eps, **options)
    else:
        launch(_matmul, grid, *shared, M, BM=tile.BM, STEPS=steps, FLIP=tile.kernel == "matmul",
               num_stages=tile.stages, **options)
    return y if split else y[0]


def _cublas(x: Tensor, w: Tensor, bias: Tensor | None, gelu: str, valid: int | None) -> Tensor:
    if gelu == "tanh" and bias is not None and x.is_cuda:  # the one GELU that cuBLAS can fuse
        return torch._addmm_activation(bias, x, w.T, use_gelu=True)
    y = F.linear(x, w, bias)
    if valid is not None:
        y[:, valid:] = -torch.inf
    return F.gelu(y, approximate="tanh" if gelu == "tanh" else "none") if gelu else y
