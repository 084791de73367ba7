"""Attention: for one new token a row against the cache, and for prompts packed end to end."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels import tiles
from nanogpt_inference.kernels.launch import launch, prefetch, prefetch_arguments, wait


@triton.jit
def _past(KEYS: Value, VALUES: Value, s: Value, pos: Value, D: constexpr, BD: constexpr) -> Value:
    """The keys and values in slots `s`, as far as they come before `pos`."""
    d = tl.arange(0, BD)[None, :]
    at, live = s[:, None] * D + d, (s[:, None] < pos) & (d < D)
    return (tl.load(KEYS + at, live, 0.0, eviction_policy="evict_first"),
            tl.load(VALUES + at, live, 0.0, eviction_policy="evict_first"))


@triton.jit(do_not_specialize=["early"])
def _attend(QKV: Value, KEYS: Value, VALUES: Value, POS: Value, Y: Value, SHARED: Value, ARRIVED: Value,
            head_stride: Value, A: Value, a_bytes: Value, B: Value, b_bytes: Value, early: Value,
            H: constexpr, D: constexpr, BD: constexpr, BS: constexpr, SPLITS: constexpr,
            PDL: constexpr) -> None:
    """Attention for one head of one new token, which it also writes to the cache.

    It reads the live slots only, BS at a time. Each of the BS lanes keeps a running softmax of its
    own (top score, total weight, weighted values), so the loop needs no barrier; lanes merge at the
    end. Up to SPLITS programs take turns at a long context, and the last to finish merges them.
    """
    head, split = tl.program_id(0), tl.program_id(1)  # head counts on through the rows
    pos = tl.load(POS + head // H).to(tl.int32)
    busy = tl.minimum(tl.maximum(tl.cdiv(pos, BS), 1), SPLITS)
    prefetch(A, a_bytes, B, b_bytes, PDL)
    if split >= busy:
        return
    KEYS += head.to(tl.int64) * head_stride
    VALUES += head.to(tl.int64) * head_stride
    lane, d = tl.arange(0, BS), tl.arange(0, BD)[None, :]
    k, v = _past(KEYS, VALUES, split * BS + lane, pos, D, BD)
    wait(early, PDL)

    each_lane = d + tl.zeros((BS, BD), tl.int32)
    mine = QKV + (head // H * 3 * H + head % H) * D + each_lane  # QKV is (B, 3, H, D)
    q = tl.load(mine, d < D, 0.0).to(tl.float32) * D**-0.5
    new_k, new_v = tl.load(mine + H * D, d < D, 0.0), tl.load(mine + 2 * H * D, d < D, 0.0)
    first = split * BS + lane == 0  # this lane starts with the new token, the others with nothing
    tl.store(KEYS + pos * D + each_lane, new_k, first[:, None] & (d < D))
    tl.store(VALUES + pos * D + each_lane, new_v, first[:, None] & (d < D))
    top = tl.where(first, tl.sum(q * new_k, 1), -1e30)
    total = tl.where(first, 1.0, 0.0)
    values = total[:, None] * new_v
    for start in range(split * BS, pos, SPLITS * BS):
        next_k, next_v = _past(KEYS, VALUES, start + SPLITS * BS + lane, pos, D, BD)  # one turn ahead
        score = tl.where(start + lane < pos, tl.sum(q * k, 1), float("-inf"))
        new_top = tl.maximum(top, score)
        fade, weight = tl.exp(top - new_top), tl.exp(score - new_top)
        values = values * fade[:, None] + weight[:, None] * v
        top, total, k, v = new_top, total * fade + weight, next_k, next_v
    best = tl.max(top, 0)
    fade = tl.exp(top - best)
    mass = tl.sum(total * fade, 0)
    y = tl.sum(values * fade[:, None], 0, keep_dims=True) / mass

    if SPLITS > 1:  # known when compiling; the next condition, only when running
        if busy > 1:
            SHARED += head * SPLITS * 2 * BD  # for each split: its y, then the log of its mass
            tl.store(SHARED + split * 2 * BD + d, y)
            tl.store(SHARED + split * 2 * BD + BD, best + tl.log(mass))
            tl.debug_barrier()  # all threads have stored before one of them says so
            if tl.atomic_add(ARRIVED + head, 1) < busy - 1:
                return
            tl.store(ARRIVED + head, 0)  # for the next layer
            i = tl.arange(0, SPLITS)[:, None]
            ys = tl.load(SHARED + i * 2 * BD + d, i < busy, 0.0, cache_modifier=".cg")
            logs = tl.load(SHARED + i * 2 * BD + BD, i < busy, -1e30, cache_modifier=".cg")
            share = tl.exp(logs - tl.max(logs))
            y = tl.sum(ys * share, 0, keep_dims=True) / tl.sum(share)
    tl.store(Y + head * D + d, y, d < D)


def attend(qkv: Tensor, cache: Tensor, pos: Tensor, arrived: Tensor, later: Sequence[nn.Linear] = (),
           ahead: float = 0) -> Tensor:
    _, B, H, S, D = cache.shape
    BD, (BS, warps, splits) = next_power_of_2(D), tiles.decode_attention(B * H, S, tiles.hardware(qkv.device))
    y = qkv.new_empty(B, H * D)
    shared = qkv.new_empty(B * H, splits, 2, BD, dtype=torch.float32) if splits > 1 else None
    launch(_attend, (B * H, splits), qkv, cache[0], cache[1], pos, y, shared, arrived, cache.stride(2),
           *prefetch_arguments(later, ahead, qkv), int(tiles.attention_is_early(B, H * D)), H=H, D=D, BD=BD,
           BS=BS * 64 // max(BD, 64), SPLITS=splits, num_warps=warps)
    return y


@triton.jit
def _fold(q: Value, k: Value, v: Value, visible: Value, top: Value, total: Value, values: Value,
          D: constexpr) -> Value:
    """Bring one tile of keys into each query's running softmax: top score, total weight, weighted values."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (D**-0.5 * 1.4426950408889634)  # for exp2
    scores = tl.where(visible, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    fade, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
    values = tl.dot(weights.to(v.dtype), v, values * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), values


@triton.jit(do_not_specialize=["n"])
def _attend_packed(QKV: Value, KEYS: Value, VALUES: Value, SLOT: Value, POS: Value, Y: Value,
                   row_stride: Value, head_stride: Value, n: Value, H: constexpr, D: constexpr, BD: constexpr,
                   BT: constexpr, PDL: constexpr) -> None:
    """Attention for one head of BT packed tokens, which it also writes to the cache.

    Token i sees the pos[i] tokens before it and itself, so prompts need no padding between them.
    """
    head, start = tl.program_id(0) % H, tl.program_id(0) // H * BT
    t, d = tl.arange(0, BT), tl.arange(0, BD)[None, :]
    wait(False, PDL)
    here = (start + t < n)[:, None] & (d < D)
    QKV += start.to(tl.int64) * (3 * H * D) + head * D + t[:, None] * (3 * H * D) + d  # (n, 3, H, D)
    q, k, v = tl.load(QKV, here, 0.0), tl.load(QKV + H * D, here, 0.0), tl.load(QKV + 2 * H * D, here, 0.0)
    pos = tl.load(POS + start + t, start + t < n, 0).to(tl.int32)
    if KEYS is not None:
        slot = tl.load(SLOT + start + t, start + t < n, -1)[:, None]  # padding has slot -1
        at = slot * row_stride + head.to(tl.int64) * head_stride + pos[:, None] * D + d
        tl.store(KEYS + at, k, here & (slot >= 0))
        tl.store(VALUES + at, v, here & (slot >= 0))

    # First this tile's own keys. A value that overflowed must spoil its own prompt and no other,
    # but 0 * NaN is NaN: so leave it out of the product, and mark its token's total instead.
    sound = tl.abs(v) < float("inf")
    visible = (t[None, :] <= t[:, None]) & (t[None, :] >= (t - pos)[:, None])
    total = tl.sum(tl.where(sound, 0.0, float("nan")), 1)
    top, total, values = _fold(q, k, tl.where(sound, v, 0.0).to(v.dtype), visible,
                               tl.full((BT,), -1e30, tl.float32), total, tl.zeros((BT, BD), tl.float32), D)
    Y += start.to(tl.int64) * (H * D) + head * D + t[:, None] * (H * D) + d
    continued = (pos > t)[:, None]  # the tokens of a prompt that began before this tile
    tl.store(Y, values / total[:, None], here & ~continued)
    before = tl.load(POS + start).to(tl.int32)
    if before > 0:
        for back in range(-before, 0, BT):
            earlier = (back + t < 0)[:, None] & (d < D)
            old_k = tl.load(QKV + back * (3 * H * D) + H * D, earlier, 0.0)
            old_v = tl.load(QKV + back * (3 * H * D) + 2 * H * D, earlier, 0.0)
            top, total, values = _fold(q, old_k, old_v, (back + t < 0)[None, :], top, total, values, D)
        tl.store(Y, values / total[:, None], here & continued)


def attend_packed(qkv: Tensor, H: int, slot: Tensor | None, pos: Tensor, cache: Tensor | None) -> Tensor:
    n, D = len(qkv), qkv.size(1) // 3 // H
    BD = max(16, next_power_of_2(D))
    BT, warps, stages = tiles.PACKED_ATTENTION[qkv.element_size() == 2 and BD <= 128]
    y = qkv.new_empty(n, H * D)
    keys, values, strides = (None, None, (0, 0)) if cache is None else (*cache, cache.stride()[1:3])
    launch(_attend_packed, (cdiv(n, BT) * H,), qkv, keys, values, slot, pos, y, *strides, n, H=H, D=D, BD=BD,
           BT=BT, num_warps=warps, num_stages=stages)
    return y
