"""Small pieces of arithmetic that several kernels share."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

LOG2_E = constexpr(1.4426950408889634)  # exp(x) is exp2(x * LOG2_E), and exp2 is one instruction
INTERPRETED = constexpr(triton.knobs.runtime.interpret)
RAISE = constexpr(32768 + 128)


@triton.jit
def widen(x: Value) -> Value:
    """int8 as float16. A float stays as it is.

    A plain cast is slow, so this does four at a time. The float16 with the high byte 0x64 and the
    low byte b is 1024 + b. So add 128 to each code, put 0x64 above it, and subtract 1152.
    """
    if x.dtype == tl.int8:
        if INTERPRETED:
            x = x.to(tl.float16)
        else:
            x = tl.inline_asm_elementwise(
                """{ .reg .b32 raised, offset;
                xor.b32 raised, $2, 0x80808080;
                prmt.b32 $0, raised, 0x64646464, 0x4140;
                prmt.b32 $1, raised, 0x64646464, 0x4342;
                mov.b32 offset, 0x64806480;
                sub.f16x2 $0, $0, offset;
                sub.f16x2 $1, $1, offset; }""",
                "=r,=r,r",
                [x],
                tl.float16,
                is_pure=True,
                pack=4,
            )
    return x


@triton.jit
def raised(codes: Value) -> Value:
    """int8 as float32, plus RAISE. As in `widen`, the float32 0x4700bb00 is 32768 + bb."""
    if INTERPRETED:
        numbers = codes.to(tl.float32) + RAISE
    else:
        numbers = tl.inline_asm_elementwise(
            """{ .reg .b32 bytes;
            xor.b32 bytes, $4, 0x80808080;
            prmt.b32 $0, bytes, 0x47000000, 0x7404;
            prmt.b32 $1, bytes, 0x47000000, 0x7414;
            prmt.b32 $2, bytes, 0x47000000, 0x7424;
            prmt.b32 $3, bytes, 0x47000000, 0x7434; }""",
            "=r,=r,=r,=r,r",
            [codes],
            tl.float32,
            is_pure=True,
            pack=4,
        )
    return numbers


@triton.jit
def normalise(
    x: Value, total: Value, total_of_squares: Value, C: constexpr, EPS: constexpr
) -> Value:
    mean = total * (1 / C)
    scale = tl.rsqrt(tl.maximum(total_of_squares * (1 / C) - mean * mean, 0.0) + EPS)
    return x * scale - mean * scale


@triton.jit
def activate(y: Value, n: Value, GELU: constexpr, VALID: constexpr) -> Value:
    """The end of every matmul: GELU for the MLP, or -inf for the padding of the vocabulary."""
    if GELU == "tanh":  # (1 + tanh(z)) / 2 is 1 / (1 + exp(-2z))
        y /= 1 + tl.exp2(y * (-1.5957691216057308 * LOG2_E) * (1 + 0.044715 * y * y))
    if GELU == "exact":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    if VALID is not None:
        y = tl.where(n < VALID, y, float("-inf"))
    return y


@triton.jit
def sum_of_warps(t: Value) -> Value:
    """(n, warps) -> (n, 1).

    `split` brings a row into one thread, where `tl.sum` would exchange it twice.
    """
    for _ in tl.static_range(5):
        if t.shape[1] > 1:
            even, odd = t.reshape(t.shape[0], t.shape[1] // 2, 2).split()
            t = even + odd
    return t


@triton.jit
def fold(
    q: Value, k: Value, v: Value, visible: Value,
    top: Value, total: Value, values: Value,  # each query's running softmax
    D: constexpr,
) -> Value:  # fmt: skip
    """Add a tile of keys to each query's running softmax: top score, total weight, values."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (D**-0.5 * LOG2_E)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    fade, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
    values = tl.dot(weights.to(v.dtype), v, values * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), values
