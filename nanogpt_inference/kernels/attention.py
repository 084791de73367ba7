"""Attention: for one new token a row against the cache, and for prompts packed end to end."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels import tiles
from nanogpt_inference.kernels.arithmetic import LOG2_E, sum_of_warps
from nanogpt_inference.kernels.launch import launch, overlap_arguments, prefetch, wait


@triton.jit
def _past(
    KEYS: Value, VALUES: Value, s: Value, pos: Value, D: constexpr, BD: constexpr, R: constexpr
) -> Value:
    """R tiles of keys and R of values, from slots `s` on, as far as they come before `pos`."""
    d, keys, values = tl.arange(0, BD)[None, :], (), ()  # type: (Value, Value, Value)
    for r in tl.static_range(R):
        slot = s + r * s.shape[0]
        live = (slot >= 0) & (slot < pos) & (d < D)
        keys += (tl.load(KEYS + slot * D + d, live, 0.0, eviction_policy="evict_first"),)
        values += (tl.load(VALUES + slot * D + d, live, 0.0, eviction_policy="evict_first"),)
    return keys, values


@triton.jit
def _round(
    q: Value,
    ks: Value,
    vs: Value,
    s: Value,
    pos: Value,
    top: Value,
    total: Value,
    values: Value,
    D: constexpr,
    R: constexpr,
) -> Value:
    """Add those tiles to each lane's running softmax: top score, total weight, weighted values."""
    scores, new_top = (), top  # type: (Value, Value)
    for r in tl.static_range(R):
        score = tl.sum(q * ks[r], 1, keep_dims=True) * (D**-0.5 * LOG2_E)
        scores += (tl.where(s + r * s.shape[0] < pos, score, float("-inf")),)
        new_top = tl.maximum(new_top, scores[r])
    fade = tl.exp2(top - new_top)
    total, values = total * fade, values * fade
    for r in tl.static_range(R):
        weight = tl.exp2(scores[r] - new_top)
        total, values = total + weight, values + weight * vs[r]
    return new_top, total, values


@triton.jit(do_not_specialize=["early"])
def _attend(
    QKV: Value,
    KEYS: Value,
    VALUES: Value,
    POS: Value,
    Y: Value,
    SHARED: Value,
    ARRIVED: Value,
    head_stride: Value,
    NEXT: Value,
    before: Value,
    after: Value,
    early: Value,
    H: constexpr,
    D: constexpr,
    BD: constexpr,
    LANES: constexpr,
    R: constexpr,
    WARPS: constexpr,
    SPLITS: constexpr,
    PDL: constexpr,
) -> None:
    """Attention for one head of one new token, which it also writes to the cache.

    It reads the live slots only, R for each lane in a round, and the new token counts as slot -1.
    Each lane keeps a running softmax of its own, so the loop needs no barrier; lanes merge at the
    end. Up to SPLITS programs share a long context, and the last to finish merges their parts.
    """
    head = tl.program_id(0)  # counts on through the rows
    split = tl.program_id(1) if SPLITS > 1 else 0
    pos = tl.load(POS + head // H).to(tl.int32)
    ROUND: constexpr = R * LANES
    busy = tl.minimum(pos // ROUND + 1, SPLITS)
    prefetch(NEXT, before, PDL)
    if SPLITS > 1 and split >= busy:
        return
    KEYS += head.to(tl.int64) * head_stride
    VALUES += head.to(tl.int64) * head_stride
    s = split * ROUND + tl.arange(0, LANES)[:, None] - 1
    ks, vs = _past(KEYS, VALUES, s, pos, D, BD, R)
    # The loads are always one round ahead.
    next_ks, next_vs = _past(KEYS, VALUES, s + SPLITS * ROUND, pos, D, BD, R)
    wait(early, PDL)

    d = tl.arange(0, BD)[None, :] + tl.zeros((LANES, BD), tl.int32)
    mine = QKV + (head // H * 3 * H + head % H) * D + d  # QKV is (B, 3, H, D)
    q = tl.load(mine, d < D, 0.0).to(tl.float32)
    new_k, new_v = tl.load(mine + H * D, d < D, 0.0), tl.load(mine + 2 * H * D, d < D, 0.0)
    ks, vs = (tl.where(s < 0, new_k, ks[0]),) + ks[1:], (tl.where(s < 0, new_v, vs[0]),) + vs[1:]
    tl.store(KEYS + pos * D + d, new_k, (s < 0) & (d < D))
    tl.store(VALUES + pos * D + d, new_v, (s < 0) & (d < D))
    nothing = tl.zeros((LANES, 1), tl.float32)
    top, total, values = _round(q, ks, vs, s, pos, nothing - 1e30, nothing, tl.zeros_like(q), D, R)
    for on in range(SPLITS * ROUND, pos + 1 - split * ROUND, SPLITS * ROUND):
        ks, vs = next_ks, next_vs
        next_ks, next_vs = _past(KEYS, VALUES, s + on + SPLITS * ROUND, pos, D, BD, R)
        top, total, values = _round(q, ks, vs, s + on, pos, top, total, values, D, R)
    prefetch(NEXT, after, PDL)

    best = tl.max(top)
    fade = tl.exp2(top - best)
    values = tl.sum((values * fade).reshape(WARPS, LANES // WARPS, BD), 1).trans()
    total = (
        tl.sum((total * fade).reshape(WARPS, LANES // WARPS, 1), 1).trans().broadcast_to(BD, WARPS)
    )
    # The warps exchange both sums at once.
    both = sum_of_warps(tl.join(values, total).permute(0, 2, 1).reshape(2 * BD, WARPS))
    values, total = both.reshape(BD, 2).split()
    y, d = values / total, tl.arange(0, BD)

    if SPLITS > 1:  # known when compiling; the next condition, only when running
        if busy > 1:
            SHARED += head * SPLITS * 2 * BD  # for each split: its y, then the log of its mass
            tl.store(SHARED + split * 2 * BD + d, y)
            tl.store(SHARED + split * 2 * BD + BD + d, best + tl.log2(total))
            tl.debug_barrier()  # all threads have stored before one of them says so
            if tl.atomic_add(ARRIVED + head, 1) < busy - 1:
                return
            tl.store(ARRIVED + head, 0)  # for the next layer
            i = tl.arange(0, SPLITS)[:, None]
            ys = tl.load(SHARED + i * 2 * BD + d[None, :], i < busy, 0.0, cache_modifier=".cg")
            logs = tl.load(
                SHARED + i * 2 * BD + BD + d[None, :], i < busy, -1e30, cache_modifier=".cg"
            )
            share = tl.exp2(logs - tl.max(logs, 0, keep_dims=True))
            y = tl.sum(ys * share, 0) / tl.sum(share, 0)
    tl.store(Y + head * D + d, y, d < D)


def attend(
    qkv: Tensor,
    cache: Tensor,
    pos: Tensor,
    arrived: Tensor,
    overlap: tiles.Overlap = tiles.EARLY,
    then: nn.Linear | None = None,
) -> Tensor:
    _, B, H, S, D = cache.shape
    BD, (R, warps, splits) = (
        next_power_of_2(D),
        tiles.decode_attention(B * H, S, tiles.hardware(qkv.device)),
    )
    lanes = warps * 256 // max(BD, 64)  # eight values a thread
    y = qkv.new_empty(B, H * D)
    shared = qkv.new_empty(B * H, splits, 2, BD, dtype=torch.float32) if splits > 1 else None
    launch(
        _attend,
        (B * H, splits),
        qkv,
        cache[0],
        cache[1],
        pos,
        y,
        shared,
        arrived,
        cache.stride(2),
        *overlap_arguments(overlap, then, qkv),
        H=H,
        D=D,
        BD=BD,
        LANES=lanes,
        R=R,
        WARPS=warps,
        SPLITS=splits,
        num_warps=warps,
    )
    return y


@triton.jit
def _fold(
    q: Value,
    k: Value,
    v: Value,
    visible: Value,
    top: Value,
    total: Value,
    values: Value,
    D: constexpr,
) -> Value:
    """Add a tile of keys to each query's running softmax: top score, total weight, values."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (D**-0.5 * LOG2_E)
    scores = tl.where(visible, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    fade, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
    values = tl.dot(weights.to(v.dtype), v, values * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), values


@triton.jit(do_not_specialize=["n"])
def _attend_packed(
    QKV: Value,
    KEYS: Value,
    VALUES: Value,
    ROW: Value,
    POS: Value,
    Y: Value,
    row_stride: Value,
    head_stride: Value,
    n: Value,
    H: constexpr,
    D: constexpr,
    BD: constexpr,
    BT: constexpr,
    PDL: constexpr,
) -> None:
    """Attention for one head of BT packed tokens, which it also writes to the cache.

    Token i sees the pos[i] tokens before it and itself, so prompts need no padding between them.
    """
    head, start = tl.program_id(0) % H, tl.program_id(0) // H * BT
    t, d = tl.arange(0, BT), tl.arange(0, BD)[None, :]
    wait(False, PDL)
    here = (start + t < n)[:, None] & (d < D)
    # QKV is (n, 3, H, D).
    QKV += start.to(tl.int64) * (3 * H * D) + head * D + t[:, None] * (3 * H * D) + d
    q, k, v = (
        tl.load(QKV, here, 0.0),
        tl.load(QKV + H * D, here, 0.0),
        tl.load(QKV + 2 * H * D, here, 0.0),
    )
    pos = tl.load(POS + start + t, start + t < n, 0).to(tl.int32)
    if KEYS is not None:
        row = tl.load(ROW + start + t, start + t < n, -1)[:, None]  # padding has row -1
        at = row * row_stride + head.to(tl.int64) * head_stride + pos[:, None] * D + d
        tl.store(KEYS + at, k, here & (row >= 0))
        tl.store(VALUES + at, v, here & (row >= 0))

    # First this tile's own keys. A value that overflowed must spoil its own prompt and no other,
    # but 0 * NaN is NaN: so leave it out of the product, and mark its token's total instead.
    sound = tl.abs(v) < float("inf")
    visible = (t[None, :] <= t[:, None]) & (t[None, :] >= (t - pos)[:, None])
    total = tl.sum(tl.where(sound, 0.0, float("nan")), 1)
    top, total, values = _fold(
        q,
        k,
        tl.where(sound, v, 0.0).to(v.dtype),
        visible,
        tl.full((BT,), -1e30, tl.float32),
        total,
        tl.zeros((BT, BD), tl.float32),
        D,
    )
    Y += start.to(tl.int64) * (H * D) + head * D + t[:, None] * (H * D) + d
    continued = (pos > t)[:, None]  # the tokens of a prompt that began before this tile
    tl.store(Y, values / total[:, None], here & ~continued)
    before = tl.load(POS + start).to(tl.int32)
    if before > 0:
        for back in range(-before, 0, BT):
            earlier = (back + t < 0)[:, None] & (d < D)
            old_k = tl.load(QKV + back * (3 * H * D) + H * D, earlier, 0.0)
            old_v = tl.load(QKV + back * (3 * H * D) + 2 * H * D, earlier, 0.0)
            top, total, values = _fold(
                q, old_k, old_v, (back + t < 0)[None, :], top, total, values, D
            )
        tl.store(Y, values / total[:, None], here & continued)


def attend_packed(
    qkv: Tensor, H: int, row: Tensor | None, pos: Tensor, cache: Tensor | None
) -> Tensor:
    n, D = len(qkv), qkv.size(1) // 3 // H
    BD = max(16, next_power_of_2(D))
    BT, warps, stages = tiles.PACKED_ATTENTION[qkv.element_size() == 2 and BD <= 128]
    y = qkv.new_empty(n, H * D)
    keys, values, strides = (None, None, (0, 0)) if cache is None else (*cache, cache.stride()[1:3])
    launch(
        _attend_packed,
        (cdiv(n, BT) * H,),
        qkv,
        keys,
        values,
        row,
        pos,
        y,
        *strides,
        n,
        H=H,
        D=D,
        BD=BD,
        BT=BT,
        num_warps=warps,
        num_stages=stages,
    )
    return y
