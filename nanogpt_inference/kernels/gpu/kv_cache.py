"""Read and write the slots of one head's cache, in floats or in 8 bits.

In a float cache, a slot is D keys at KEYS and D values at VALUES, so SLOT is D.

In an int8 cache, KEYS and VALUES are one array, and a slot is SLOT bytes: the key's codes, the
value's codes, and eight bytes that hold their two scales. A code times its scale is the number.
Codes are read as 32-bit words, because Triton would give each byte a register of its own.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels.gpu.arithmetic import INTERPRETED, RAISE


@triton.jit
def fetch(
    KEYS: Value, VALUES: Value, slot: Value, live: Value,
    D: constexpr, BD: constexpr, SLOT: constexpr, EVICTION: constexpr,
) -> Value:  # fmt: skip
    """The slots (n, 1) as they are stored. Only `unpack` waits for them to arrive."""
    if KEYS.dtype.element_ty == tl.int8:
        CODES: constexpr = (SLOT - 8) // 8  # words of a key
        WORDS = KEYS.to(tl.pointer_type(tl.int32)) + slot * (SLOT // 4)
        w = tl.arange(0, BD // 4)[None, :]
        k = tl.load(WORDS + w, live & (w < CODES), 0, eviction_policy=EVICTION)
        v = tl.load(WORDS + CODES + w, live & (w < CODES), 0, eviction_policy=EVICTION)
        scales = tl.load(WORDS + 2 * CODES, live, 0, eviction_policy=EVICTION)
        k = tl.join(k, scales.broadcast_to(k.shape))  # each word's thread gets the scales too
    else:
        d = tl.arange(0, BD)[None, :]
        k = tl.load(KEYS + slot * D + d, live & (d < D), 0.0, eviction_policy=EVICTION)
        v = tl.load(VALUES + slot * D + d, live & (d < D), 0.0, eviction_policy=EVICTION)
    return k, v


@triton.jit
def unpack(fetched: Value) -> Value:
    """Keys (n, BD) and values (n, BD)."""
    k, v = fetched
    if k.dtype == tl.int32:
        k, scales = k.split()  # `scales` holds two float16s
        k = _numbers(k, scales.to(tl.int16))
        v = _numbers(v, (scales >> 16).to(tl.int16))
    return k, v


@triton.jit
def _numbers(words: Value, scale_bits: Value) -> Value:
    """(n, w) words of four codes each -> (n, 4w) float32.

    It raises each code as `arithmetic.raised` does. One multiply-add then takes RAISE off again,
    and applies the scale.
    """
    scale = scale_bits.to(tl.float16, bitcast=True).to(tl.float32)[:, :, None, None]
    words ^= -0x7F7F7F80  # 0x80808080, which adds 128 to each code
    even = tl.join(_in_a_float(words, 0), _in_a_float(words, 2))
    odd = tl.join(_in_a_float(words, 1), _in_a_float(words, 3))
    numbers = tl.fma(tl.join(even, odd), scale, scale * -RAISE)
    return numbers.reshape(words.shape[0], 4 * words.shape[1])


@triton.jit
def _in_a_float(words: Value, BYTE: constexpr) -> Value:
    if INTERPRETED:
        bits = 0x47000000 | ((words >> 8 * BYTE) & 0xFF) << 8
    else:  # the same in one instruction
        choice = tl.full(words.shape, 0x7404 + 16 * BYTE, tl.int32)
        bits = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, 0x47000000, $2;", "=r,r,r", [words, choice], tl.int32, True, 1
        )
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def store(
    KEYS: Value, VALUES: Value, k: Value, v: Value, live: Value, D: constexpr, SLOT: constexpr
) -> None:
    """Write keys and values (n, BD). The pointers are at their slots already."""
    d = tl.arange(0, k.shape[1])[None, :] + tl.zeros(k.shape, tl.int32)
    if KEYS.dtype.element_ty == tl.int8:
        k, k_scale = _rounded(k)
        v, v_scale = _rounded(v)
        VALUES += (SLOT - 8) // 2
        SCALES = (KEYS + (SLOT - 8)).to(tl.pointer_type(tl.int32))
        tl.store(SCALES + tl.zeros(live.shape, tl.int32), k_scale | v_scale << 16, live)
    tl.store(KEYS + d, k, live & (d < D))
    tl.store(VALUES + d, v, live & (d < D))


@triton.jit
def _rounded(x: Value) -> Value:
    """Each row's codes, and the bits of its scale."""
    x = x.to(tl.float32)
    least = 2**-24  # the step of the smallest float16s; adding it keeps the codes within 127
    scale = (tl.max(tl.abs(x), 1, keep_dims=True) * (1 / 127) + least).to(tl.float16)
    codes = tl.floor(x * (1 / scale.to(tl.float32)) + 0.5).to(tl.int8)
    return codes, scale.to(tl.uint16, bitcast=True).to(tl.int32)
