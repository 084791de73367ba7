"""Attention for texts that lie end to end."""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.arithmetic import fold
from nanogpt_inference.kernels.gpu.kv_cache import store
from nanogpt_inference.kernels.gpu.launch import launch, wait
from nanogpt_inference.kernels.gpu.prefix_attention import Attended, attend_prefixes

if TYPE_CHECKING:
    from nanogpt_inference.backends.packed import Prefixes


@triton.jit(do_not_specialize=["n"])
def _attend_packed(
    QKV: Value, KEYS: Value, VALUES: Value,  # the input, and this layer's cache
    ROW: Value, POS: Value, OWN_SLOT: Value,  # for each token, as in `Packed`
    PREFIX_LEN: Value, PREFIX_OUTPUT: Value, PREFIX_LSE: Value,  # from prefix_attention.py
    Y: Value,  # the output
    row_stride: Value, head_stride: Value, n: Value,  # the cache's strides, and the tokens
    H: constexpr, D: constexpr, BD: constexpr, SLOT: constexpr, BT: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Attention for one head of BT packed tokens, which it also writes to the cache.

    Token i sees the pos[i] tokens before it and itself, so prompts need no padding between them.
    After a shared prefix, that many of them are in what prefix_attention.py found.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # a text's last tiles take longest
    head = program % H
    first = program // H * BT
    t = tl.arange(0, BT)
    d = tl.arange(0, BD)[None, :]
    wait(False, PDL)
    inside = first + t < n
    here = inside[:, None] & (d < D)
    # QKV is (n, 3, H, D).
    QKV += first.to(tl.int64) * (3 * H * D) + head * D + t[:, None] * (3 * H * D) + d
    q = tl.load(QKV, here, 0.0)
    k = tl.load(QKV + H * D, here, 0.0)
    v = tl.load(QKV + 2 * H * D, here, 0.0)
    earlier = tl.load(POS + first + t, inside, 0).to(tl.int32)  # tokens of its text in this pass
    before = tl.load(POS + first).to(tl.int32)  # the same for the tile's first token
    slot = earlier
    top = tl.full((BT,), -1e30, tl.float32)
    total = tl.zeros((BT,), tl.float32)
    values = tl.zeros((BT, BD), tl.float32)
    if PREFIX_LEN is not None:
        prefix_len = tl.load(PREFIX_LEN + first + t, inside, 0).to(tl.int32)
        earlier -= prefix_len
        before -= tl.load(PREFIX_LEN + first).to(tl.int32)
        slot = tl.load(OWN_SLOT + first + t, inside, 0).to(tl.int32)
        result = (first + t).to(tl.int64) * H + head
        top = tl.load(PREFIX_LSE + result, prefix_len > 0, -1e30)
        total = (prefix_len > 0).to(tl.float32)
        values = tl.load(
            PREFIX_OUTPUT + result[:, None] * D + d, (prefix_len > 0)[:, None] & (d < D), 0.0
        )
    if KEYS is not None:
        row = tl.load(ROW + first + t, inside, -1)[:, None]  # padding has row -1
        at = row * row_stride + head.to(tl.int64) * head_stride + slot[:, None] * SLOT
        store(KEYS + at, VALUES + at, k, v, row >= 0, D, SLOT)

    # First this tile's own keys. A value that overflowed must spoil its own prompt and no other,
    # but 0 * NaN is NaN: so leave it out of the matmul, and mark its token's total instead.
    sound = tl.abs(v) < float("inf")
    visible = (t[None, :] <= t[:, None]) & (t[None, :] >= (t - earlier)[:, None])
    total += tl.sum(tl.where(sound, 0.0, float("nan")), 1)
    v = tl.where(sound, v, 0.0).to(v.dtype)
    top, total, values = fold(q, k, v, visible, top, total, values, D)
    Y += first.to(tl.int64) * (H * D) + head * D + t[:, None] * (H * D) + d
    continued = (earlier > t)[:, None]  # the tokens of a prompt that began before this tile
    tl.store(Y, values / total[:, None], here & ~continued)
    if before > 0:
        rest = before % BT  # the tokens before those fill whole tiles, which need no mask
        for back in range(-before, -rest, BT):
            old_k = tl.load(QKV + back * (3 * H * D) + H * D, d < D, 0.0)
            old_v = tl.load(QKV + back * (3 * H * D) + 2 * H * D, d < D, 0.0)
            top, total, values = fold(q, old_k, old_v, None, top, total, values, D)
        if rest > 0:
            live = (t < rest)[:, None] & (d < D)
            old_k = tl.load(QKV - rest * (3 * H * D) + H * D, live, 0.0)
            old_v = tl.load(QKV - rest * (3 * H * D) + 2 * H * D, live, 0.0)
            top, total, values = fold(q, old_k, old_v, (t < rest)[None, :], top, total, values, D)
        tl.store(Y, values / total[:, None], here & continued)


def attend_packed(
    qkv: Tensor,
    H: int,
    row: Tensor | None,
    pos: Tensor,
    cache: Tensor | None,
    prefixes: Sequence["Prefixes"] = (),
    slot: Tensor | None = None,
    layer: int = 0,
) -> Tensor:
    """(n, 3C) -> (n, C). `prefixes` hold what comes before each text's tokens, if anything does."""
    n, D = len(qkv), qkv.size(1) // 3 // H
    BD = max(16, next_power_of_2(D))
    BT, warps, stages, registers = tiles.packed_attention(BD, half=qkv.element_size() == 2)
    y = qkv.new_empty(n, H * D)
    keys, values = (None, None) if cache is None else (cache[0], cache[-1])
    strides = (0, 0) if cache is None else cache.stride()[1:3]
    parts = [attend_prefixes(qkv, some, layer) for some in prefixes]
    after_prefixes = (slot, *reduce(Attended.merged, parts)) if parts else (None,) * 4
    launch(
        _attend_packed, (cdiv(n, BT) * H,),
        qkv, keys, values,
        row, pos, *after_prefixes,
        y, *strides, n,
        H=H, D=D, BD=BD, SLOT=0 if cache is None else cache.size(-1),
        BT=BT, num_warps=warps, num_stages=stages, maxnreg=registers,
    )  # fmt: skip
    return y
