"""Attention to shared prefixes, on the tensor cores.

A token that comes after a prefix attends in two parts. Here, all tokens with the same prefix meet
its keys in one matmul, so the prefix is read once for a whole tile of them. Each token gets an
output and the log-sum-exp of its scores. The other attention kernels treat that pair as one more
value with its score.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.arithmetic import fold
from nanogpt_inference.kernels.gpu.kv_cache import fetch, unpack
from nanogpt_inference.kernels.gpu.launch import launch, wait

if TYPE_CHECKING:
    from nanogpt_inference.backends.packed import Prefixes

NONE = constexpr(2**30)  # in place of a prefix


class Attended(NamedTuple):
    """What the tokens got from their prefixes. Where `prefix_len` is 0, the rest is not written."""

    prefix_len: Tensor  # (n,)
    output: Tensor  # (n, H, parts, D)
    lse: Tensor  # (n, H, parts), to base 2

    def merged(self, other: "Attended") -> "Attended":
        """As if the two prefixes were one."""
        has = torch.stack([self.prefix_len, other.prefix_len])[:, :, None, None] > 0
        lse = torch.stack([self.lse, other.lse]).where(has, -1e30)
        outputs = torch.stack([self.output, other.output]).where(has[..., None], 0)
        total = torch.logaddexp2(*lse)
        output = (outputs * (lse - total).exp2()[..., None]).sum(0)
        return Attended(self.prefix_len + other.prefix_len, output, total)


@triton.jit(do_not_specialize=["n"])
def _attend_prefixes(
    QKV: Value, KEYS: Value, VALUES: Value,  # the input, and this layer's prefix cache
    ORDER: Value, PREFIX: Value, PREFIX_LEN: Value,  # for each token
    PREFIX_OUTPUT: Value, PREFIX_LSE: Value,  # the results
    row_stride: Value, head_stride: Value, n: Value,  # the cache's strides, and the tokens
    H: constexpr, D: constexpr, BD: constexpr, SLOT: constexpr,  # sizes
    BT: constexpr, BS: constexpr, PARTS: constexpr, PDL: constexpr,  # the tiles
) -> None:  # fmt: skip
    """One head of BT tokens, against one of PARTS shares of their prefixes, BS slots at a time."""
    head = tl.program_id(0) % H
    part = tl.program_id(1)
    token = tl.program_id(0) // H * BT + tl.arange(0, BT)
    inside = token < n
    if ORDER is not None:
        token = tl.load(ORDER + token, inside, 0).to(tl.int32)
    prefix_len = tl.load(PREFIX_LEN + token, inside, 0).to(tl.int32)
    prefix = tl.where(prefix_len > 0, tl.load(PREFIX + token, inside, 0).to(tl.int32), NONE)
    wait(False, PDL)

    s = tl.arange(0, BS)
    d = tl.arange(0, BD)[None, :]
    QKV += token[:, None].to(tl.int64) * (3 * H * D) + head * D + d  # QKV is (n, 3, H, D)
    q = tl.load(QKV, inside[:, None] & (d < D), 0.0)
    result = (token.to(tl.int64) * H + head) * PARTS + part

    # The tokens are sorted by prefix, so a tile has one prefix, or few.
    current = tl.min(prefix)
    while current < NONE:
        mine = prefix == current
        length = tl.max(tl.where(mine, prefix_len, 0))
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
        total = tl.where(total == 0, 1.0, total)  # a short prefix leaves some parts with no slots
        tl.store(
            PREFIX_OUTPUT + result[:, None] * D + d,
            values / total[:, None],
            mine[:, None] & (d < D),
        )
        tl.store(PREFIX_LSE + result, top + tl.log2(total), mine)
        prefix = tl.where(mine, NONE, prefix)
        current = tl.min(prefix)


def attend_prefixes(
    qkv: Tensor, prefixes: "Prefixes", layer: int, most_parts: int = 1, order: Tensor | None = None
) -> Attended:
    """With few tokens, up to `most_parts` programs divide a prefix, to fill the chip.

    `order` has the tokens' numbers sorted by prefix, if the tokens themselves are not.
    """
    cache = prefixes.cache[layer]
    _, _, H, _, SLOT = cache.shape
    D = qkv.size(1) // 3 // H
    n = len(qkv)
    BD = max(16, next_power_of_2(D))
    fast = qkv.element_size() == 2 and BD <= 128
    BT, BS, warps, stages = tiles.prefix_attention(n, fast)
    programs = cdiv(n, BT) * H
    parts = tiles.splits(programs, most_parts, tiles.hardware(qkv.device))
    output = qkv.new_empty(n, H, parts, D, dtype=torch.float32)
    lse = qkv.new_empty(n, H, parts, dtype=torch.float32)
    launch(
        _attend_prefixes, (programs, parts),
        qkv, cache[0], cache[-1],
        order, prefixes.row, prefixes.length,
        output, lse,
        *cache.stride()[1:3], n,
        H=H, D=D, BD=BD, SLOT=SLOT,
        BT=BT, BS=BS, PARTS=parts, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return Attended(prefixes.length, output, lse)
