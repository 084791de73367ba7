"""Matmuls for few rows: GEMV for one, and skinny GEMM for up to 64.

A program loads its weights into registers before it waits for its input.

Both kernels compute y = activate(norm(x) @ W.T + bias), or add it to y. Each program repeats the
norm, which for few rows is cheaper than one more kernel. K goes in STEPS, because a block's size
is a power of two. If W is int8, SCALES has a factor for each of its rows.

The head has only VALID rows of weights, and pads its N outputs. OFFSET is added to all of a row's.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels.gpu.arithmetic import (
    RAISE,
    activate,
    normalise,
    raised,
    sum_of_warps,
    widen,
)
from nanogpt_inference.kernels.gpu.launch import prefetch_to_l2, wait
from nanogpt_inference.kernels.gpu.sampler import store_maxima


@triton.jit
def _pieces(
    P: Value, k: Value, inside: Value,
    K: constexpr, BK: constexpr, STEPS: constexpr, ONCE: constexpr,
) -> Value:  # fmt: skip
    """A tuple of P[k], P[k + BK] and so on. What is read ONCE should not crowd the L2 cache."""
    pieces = ()  # type: Value
    for i in tl.static_range(STEPS):
        at = k + i * BK
        pieces += (
            tl.load(P + at, inside & (at < K), 0, eviction_policy="evict_first" if ONCE else ""),
        )
    return pieces


@triton.jit
def _moments(xs: Value, STEPS: constexpr) -> Value:
    """(rows, 2): each row's sum, and its sum of squares."""
    total, squares = xs[0], xs[0] * xs[0]
    for i in tl.static_range(1, STEPS):
        total, squares = total + xs[i], squares + xs[i] * xs[i]
    return tl.sum(tl.join(total, squares), 1)


@triton.jit
def _products(ws: Value, xs: Value, STEPS: constexpr) -> Value:
    """(BN, BK): w * x, summed over the steps."""
    sums = tl.zeros(ws[0].shape, tl.float32)
    for i in tl.static_range(STEPS):
        sums += ws[i] * xs[i]
    return sums


@triton.jit
def _code_products(codes: Value, xs: Value, STEPS: constexpr) -> Value:
    """(BN, BK / 8): code * x, summed over the steps and over each thread's eight columns.

    With int8, arithmetic is the limit. It is cheapest to turn a code into the float code + RAISE.
    So this sums (code + RAISE) * x, and subtracts RAISE * sum(x) only once, at the end.
    """
    sums = tl.zeros((codes[0].shape[0], codes[0].shape[1] // 8), tl.float32)
    sum_of_x = tl.zeros(xs[0].shape, tl.float32)
    for i in tl.static_range(STEPS):
        sums += _sums_of_eight(raised(codes[i]) * xs[i])
        sum_of_x += xs[i]
    return sums - _sums_of_eight(sum_of_x) * RAISE


@triton.jit
def _sums_of_eight(t: Value) -> Value:
    """Eight neighbours lie in one thread."""
    return tl.sum(t.reshape(t.shape[0], t.shape[1] // 8, 8), 2)


@triton.jit(do_not_specialize=["early"])
def _gemv(
    X: Value, W: Value, SCALES: Value, BIAS: Value, Y: Value,
    NEXT: Value, before: Value, after: Value, early: Value,  # the overlap, as in launch.py
    OFFSET: Value, GAIN: Value, SHIFT: Value,  # the last two are the norm's, if there is one
    N: constexpr, K: constexpr, BN: constexpr, BK: constexpr, WARPS: constexpr, STEPS: constexpr,
    EPS: constexpr, ADD: constexpr, GELU: constexpr, VALID: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """BN outputs of one row, without the tensor cores."""
    row, n = tl.program_id(0), tl.program_id(1) * BN + tl.arange(0, BN)[:, None]
    k = tl.max_contiguous(tl.arange(0, BK), 8)[None, :]  # eight a thread, whatever their size
    OUTPUTS: constexpr = N if VALID is None else VALID
    ws = _pieces(W + n * K, k, n < OUTPUTS, K, BK, STEPS, ONCE=True)
    if GAIN is not None:
        gains = _pieces(GAIN, k, True, K, BK, STEPS, ONCE=False)
    if SHIFT is not None:
        shifts = _pieces(SHIFT, k, True, K, BK, STEPS, ONCE=False)
    scale = 1.0 if SCALES is None else tl.load(SCALES + n, n < OUTPUTS)
    bias = 0.0 if BIAS is None else tl.load(BIAS + n, n < OUTPUTS)
    prefetch_to_l2(NEXT, before, PDL)
    wait(early, PDL)

    xs = _pieces(X + row * K, k, True, K, BK, STEPS, ONCE=False)
    residual = tl.load(Y + row * N + n, n < N) if ADD else 0.0
    if OFFSET is not None:
        residual += tl.load(OFFSET + row)
    prefetch_to_l2(NEXT, after, PDL)
    if GAIN is not None:
        total, squares = _moments(xs, STEPS)[:, None, :].split()
    inputs = ()  # type: Value
    for i in tl.static_range(STEPS):
        x = xs[i].to(tl.float32)
        if GAIN is not None:
            x = normalise(x, total, squares, K, EPS) * gains[i]
        if SHIFT is not None:
            x += shifts[i]
        inputs += (x,)
    sums = _products(ws, inputs, STEPS) if SCALES is None else _code_products(ws, inputs, STEPS)
    y = sum_of_warps(tl.sum(sums.reshape(BN, WARPS, sums.shape[1] // WARPS), 2))
    tl.store(Y + row * N + n, activate(y * scale + bias, n, GELU, VALID) + residual, n < N)


@triton.jit
def _places(ROWS: constexpr, WARPS: constexpr) -> Value:
    """Rows and columns for a load that gives each warp its own 32 columns, eight rows at a time."""
    i = tl.arange(0, ROWS * WARPS)[:, None]
    columns = tl.max_contiguous(tl.arange(0, 32), 8)  # eight a thread, whatever their size
    return i // (8 * WARPS) * 8 + i % 8, i // 8 % WARPS * 32 + columns[None, :]


@triton.jit
def _operand(t: Value, WARPS: constexpr, RUN: constexpr) -> Value:
    """Such a load as (WARPS, rows, 32), with the 32 in the order in which a tensor core wants them.

    It wants a row's four threads to take turns, RUN columns each. A sum over k may go in any order,
    and in this one each value is already in the right thread.
    """
    ROWS: constexpr = t.shape[0] // WARPS
    t = t.reshape(ROWS // 8, WARPS, 8, 4, 8 // RUN, RUN)
    return t.permute(1, 0, 2, 4, 3, 5).reshape(WARPS, ROWS, 32)


@triton.jit(do_not_specialize=["early", "M"])
def _skinny_gemm(
    X: Value, W: Value, SCALES: Value, BIAS: Value, Y: Value,
    NEXT: Value, before: Value, after: Value, early: Value,  # the overlap, as in launch.py
    OFFSET: Value, MAXIMA: Value,  # for the head; sampler.py explains the maxima
    M: Value, GAIN: Value, SHIFT: Value,  # M rows, and the norm if there is one
    N: constexpr, K: constexpr, GROUPS: constexpr,  # sizes
    BM: constexpr, BN: constexpr, BK: constexpr, WARPS: constexpr, STEPS: constexpr,  # the tiles
    EPS: constexpr, ADD: constexpr, GELU: constexpr, VALID: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One BM x BN tile, over one part of K. The warps divide K, so a small tile keeps all busy."""
    top, left = tl.program_id(0) % tl.cdiv(M, BM) * BM, tl.program_id(0) // tl.cdiv(M, BM) * BN
    part = tl.program_id(1) if STEPS * BK < K else 0
    m, x_k = _places(BM, WARPS)
    n, w_k = _places(BN, WARPS)
    m, n, x_k, w_k = top + m, left + n, part * STEPS * BK + x_k, part * STEPS * BK + w_k
    OUTPUTS: constexpr = N if VALID is None else VALID
    ws = _pieces(W + n * K, w_k, n < OUTPUTS, K, BK, STEPS, ONCE=True)
    if GAIN is not None:
        gains = _pieces(GAIN, x_k, True, K, BK, STEPS, ONCE=False)
    if SHIFT is not None:
        shifts = _pieces(SHIFT, x_k, True, K, BK, STEPS, ONCE=False)
    out = tl.arange(0, BM * BN)[:, None]
    row, column = top + out // BN, left + out % BN
    Y += (part * M + row) * N + column
    scale = 1.0 if SCALES is None else tl.load(SCALES + column, column < OUTPUTS)
    bias = 0.0 if BIAS is None else tl.load(BIAS + column, column < OUTPUTS)
    prefetch_to_l2(NEXT, before, PDL)
    wait(early, PDL)

    xs = _pieces(X + m * K, x_k, m < M, K, BK, STEPS, ONCE=False)
    residual = tl.load(Y, (row < M) & (column < N)) if ADD else 0.0
    if OFFSET is not None:
        residual += tl.load(OFFSET + row, row < M)
    prefetch_to_l2(NEXT, after, PDL)  # its branch also keeps the assembler from putting those off
    if GAIN is not None:
        moments = tl.sum(_moments(xs, STEPS).reshape(BM // 8, WARPS, 8, 2), 1, keep_dims=True)
        total, squares = (
            moments.broadcast_to(BM // 8, WARPS, 8, 2).reshape(BM * WARPS, 1, 2).split()
        )
    RUN: constexpr = 32 // W.dtype.element_ty.primitive_bitwidth  # the weights in a register
    sums, other = tl.zeros((WARPS, BN, BM), tl.float32), tl.zeros((WARPS, BN, BM), tl.float32)
    for i in tl.static_range(STEPS):
        x = xs[i]
        if GAIN is not None:
            x = normalise(x, total, squares, K, EPS) * gains[i]
        if SHIFT is not None:
            x += shifts[i]
        w = widen(ws[i])
        x = _operand(x.to(w.dtype), WARPS, RUN).permute(0, 2, 1)
        sums = tl.dot(_operand(w, WARPS, RUN), x, sums)
        if BM * BN <= 256:  # or each product would wait for the last
            sums, other = other, sums
    if BM * BN <= 256:
        sums += other
    y = sum_of_warps(sums.permute(2, 1, 0).reshape(BM * BN, WARPS))
    y = activate(y * scale + bias, column, GELU, VALID) + residual
    tl.store(Y, y, (row < M) & (column < N))
    if MAXIMA is not None:
        store_maxima(MAXIMA, y.reshape(BM, BN), top + tl.arange(0, BM)[:, None], M, left, GROUPS)
