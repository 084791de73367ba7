"""Attention to shared starts, on the tensor cores.

A token that comes after a start attends in two parts. Here, all tokens with the same start meet its
keys as one matrix product, so the start is read once for a whole tile of them. Each token gets the
values' mean and the log of the softmax's mass. attention.py then treats that pair as one more key.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.backends.operands import Sharing
from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.arithmetic import fold
from nanogpt_inference.kernels.gpu.kv_cache import fetch, unpack
from nanogpt_inference.kernels.gpu.launch import launch, wait

NONE = constexpr(2**30)  # in place of a start


class Attended(NamedTuple):
    """What the tokens got from their starts. Where `shared` is 0, the rest is not written."""

    shared: Tensor  # (n,)
    means: Tensor  # (n, H, parts, D)
    logs: Tensor  # (n, H, parts), to base 2


@triton.jit(do_not_specialize=["n"])
def _attend_starts(
    QKV: Value,
    KEYS: Value,
    VALUES: Value,
    ORDER: Value,
    START: Value,
    SHARED: Value,
    MEANS: Value,
    LOGS: Value,
    row_stride: Value,
    head_stride: Value,
    n: Value,
    H: constexpr,
    D: constexpr,
    BD: constexpr,
    SLOT: constexpr,
    BT: constexpr,
    BS: constexpr,
    PARTS: constexpr,
    PDL: constexpr,
) -> None:
    """One head of BT tokens, against one of PARTS shares of their starts, BS slots at a time."""
    head = tl.program_id(0) % H
    part = tl.program_id(1)
    token = tl.program_id(0) // H * BT + tl.arange(0, BT)
    inside = token < n
    if ORDER is not None:
        token = tl.load(ORDER + token, inside, 0).to(tl.int32)
    shared = tl.load(SHARED + token, inside, 0).to(tl.int32)
    start = tl.where(shared > 0, tl.load(START + token, inside, 0).to(tl.int32), NONE)
    wait(False, PDL)

    s = tl.arange(0, BS)
    d = tl.arange(0, BD)[None, :]
    QKV += token[:, None].to(tl.int64) * (3 * H * D) + head * D + d  # QKV is (n, 3, H, D)
    q = tl.load(QKV, inside[:, None] & (d < D), 0.0)
    result = (token.to(tl.int64) * H + head) * PARTS + part

    # The tokens are sorted by start, so a tile has one start, or few.
    current = tl.min(start)
    while current < NONE:
        mine = start == current
        length = tl.max(tl.where(mine, shared, 0))
        at = current.to(tl.int64) * row_stride + head.to(tl.int64) * head_stride
        top = tl.full((BT,), -1e30, tl.float32)
        total = tl.zeros((BT,), tl.float32)
        values = tl.zeros((BT, BD), tl.float32)
        for first in range(part * BS, length, PARTS * BS):
            live = first + s < length
            slots = (first + s)[:, None]
            k, v = unpack(fetch(KEYS + at, VALUES + at, slots, live[:, None], D, BD, SLOT, ""))
            k, v = k.to(q.dtype), v.to(q.dtype)
            top, total, values = fold(q, k, v, live[None, :], top, total, values, D)
        total = tl.where(total == 0, 1.0, total)  # a short start leaves some parts with no slots
        tl.store(MEANS + result[:, None] * D + d, values / total[:, None], mine[:, None] & (d < D))
        tl.store(LOGS + result, top + tl.log2(total), mine)
        start = tl.where(mine, NONE, start)
        current = tl.min(start)


def attend_starts(
    qkv: Tensor, sharing: Sharing, layer: int, most_parts: int = 1, order: Tensor | None = None
) -> Attended:
    """With few tokens, up to `most_parts` programs divide a start, to fill the chip.

    `order` has the tokens' numbers sorted by start, if the tokens themselves are not.
    """
    cache = sharing.cache[layer]
    _, _, H, _, SLOT = cache.shape
    D = qkv.size(1) // 3 // H
    n = len(qkv)
    BD = max(16, next_power_of_2(D))
    fast = qkv.element_size() == 2 and BD <= 128
    BT, BS, warps, stages = tiles.start_attention(n, fast)
    programs = cdiv(n, BT) * H
    parts = tiles.splits(programs, most_parts, tiles.hardware(qkv.device))
    means = qkv.new_empty(n, H, parts, D, dtype=torch.float32)
    logs = qkv.new_empty(n, H, parts, dtype=torch.float32)
    launch(
        _attend_starts,
        (programs, parts),
        qkv,
        cache[0],
        cache[-1],
        order,
        sharing.start,
        sharing.shared,
        means,
        logs,
        *cache.stride()[1:3],
        n,
        H=H,
        D=D,
        BD=BD,
        SLOT=SLOT,
        BT=BT,
        BS=BS,
        PARTS=parts,
        num_warps=warps,
        num_stages=stages,
    )
    return Attended(sharing.shared, means, logs)
