"""Attention for one new token a row, against the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton import next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.backends.operands import Sharing
from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.arithmetic import LOG2_E, sum_of_warps
from nanogpt_inference.kernels.gpu.kv_cache import fetch, store, unpack
from nanogpt_inference.kernels.gpu.launch import launch, overlap_arguments, prefetch, wait
from nanogpt_inference.kernels.gpu.packed_attention import attend_packed as attend_packed
from nanogpt_inference.kernels.gpu.prefix_attention import attend_prefixes


@triton.jit
def _tile(
    KEYS: Value, VALUES: Value, s: Value, pos: Value, D: constexpr, BD: constexpr, SLOT: constexpr
) -> Value:
    """Fetch the slots `s`, as far as they come before `pos`."""
    return fetch(KEYS, VALUES, s, (s >= 0) & (s < pos), D, BD, SLOT, "evict_first")


@triton.jit
def _past(
    KEYS: Value,
    VALUES: Value,
    s: Value,
    pos: Value,
    D: constexpr,
    BD: constexpr,
    SLOT: constexpr,
    R: constexpr,
) -> Value:
    """Fetch R tiles of slots, from `s` on."""
    fetched = ()  # type: Value
    if KEYS.dtype.element_ty == tl.int8:
        # With `static_range`, Triton would take over ten seconds to compile all these loads.
        # With `range`, it sees one tile's loads, and LLVM unrolls the loop afterwards.
        # But a tuple cannot grow in such a loop. So we begin with R blank tiles.
        # Each turn drops the first tile, and appends a real one.
        k, v = _tile(KEYS, VALUES, s, pos, D, BD, SLOT)  # only for their types
        fetched = ((tl.zeros_like(k), tl.zeros_like(v)),) * R
        for r in range(R):
            fetched = fetched[1:] + (_tile(KEYS, VALUES, s + r * s.shape[0], pos, D, BD, SLOT),)
    else:
        for r in tl.static_range(R):
            fetched += (_tile(KEYS, VALUES, s + r * s.shape[0], pos, D, BD, SLOT),)
    return fetched


@triton.jit
def _unpacked(fetched: Value, R: constexpr) -> Value:
    """R tiles of keys and R of values."""
    ks, vs = (), ()  # type: (Value, Value)
    for r in tl.static_range(R):
        k, v = unpack(fetched[r])
        ks, vs = ks + (k,), vs + (v,)
    return ks, vs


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
    ORDER: Value,
    Y: Value,
    PARTIAL: Value,
    ARRIVED: Value,
    PREFIX_LEN: Value,
    PREFIX_OUTPUT: Value,
    PREFIX_LSE: Value,
    head_stride: Value,
    NEXT: Value,
    before: Value,
    after: Value,
    early: Value,
    H: constexpr,
    D: constexpr,
    BD: constexpr,
    SLOT: constexpr,
    LANES: constexpr,
    R: constexpr,
    WARPS: constexpr,
    SPLITS: constexpr,
    PARTS: constexpr,
    PDL: constexpr,
) -> None:
    """Attention for one head of one new token, which it also writes to the cache.

    It reads the live slots only, R for each lane in a round, and the new token counts as slot -1.
    Each lane keeps a running softmax of its own, so the loop needs no barrier; lanes merge at the
    end. Up to SPLITS programs share a long context, and the last to finish merges their parts.

    After a shared prefix, POS counts from that prefix's end, and the first PARTS lanes begin with
    what prefix_attention.py found.
    """
    head = tl.program_id(0)  # counts on through the rows
    if ORDER is not None:
        head = tl.load(ORDER + head // H).to(tl.int32) * H + head % H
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
    fetched = _past(KEYS, VALUES, s, pos, D, BD, SLOT, R)
    # The loads are always one round ahead.
    ahead = _past(KEYS, VALUES, s + SPLITS * ROUND, pos, D, BD, SLOT, R)
    wait(early, PDL)

    d = tl.arange(0, BD)[None, :] + tl.zeros((LANES, BD), tl.int32)
    mine = QKV + (head // H * 3 * H + head % H) * D + d  # QKV is (B, 3, H, D)
    q = tl.load(mine, d < D, 0.0).to(tl.float32)
    new_k, new_v = tl.load(mine + H * D, d < D, 0.0), tl.load(mine + 2 * H * D, d < D, 0.0)
    ks, vs = _unpacked(fetched, R)
    ks, vs = (tl.where(s < 0, new_k, ks[0]),) + ks[1:], (tl.where(s < 0, new_v, vs[0]),) + vs[1:]
    store(KEYS + pos * SLOT, VALUES + pos * SLOT, new_k, new_v, s < 0, D, SLOT)
    nothing = tl.zeros((LANES, 1), tl.float32)
    top, total, values = nothing - 1e30, nothing, tl.zeros_like(q)
    if PREFIX_LEN is not None:
        lane = tl.arange(0, LANES)[:, None]
        has_prefix = tl.load(PREFIX_LEN + head // H) > 0
        begun = lane < tl.where(has_prefix, tl.where(split == 0, PARTS, 0), 0)
        top = tl.load(PREFIX_LSE + head * PARTS + lane, begun, -1e30)
        total = begun.to(tl.float32)
        values = tl.load(PREFIX_OUTPUT + (head * PARTS + lane) * D + d, begun & (d < D), 0.0)
    top, total, values = _round(q, ks, vs, s, pos, top, total, values, D, R)
    for on in range(SPLITS * ROUND, pos + 1 - split * ROUND, SPLITS * ROUND):
        fetched = ahead
        ahead = _past(KEYS, VALUES, s + on + SPLITS * ROUND, pos, D, BD, SLOT, R)
        ks, vs = _unpacked(fetched, R)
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
            PARTIAL += head * SPLITS * 2 * BD  # for each split: its y, then the log of its mass
            tl.store(PARTIAL + split * 2 * BD + d, y)
            tl.store(PARTIAL + split * 2 * BD + BD + d, best + tl.log2(total))
            tl.debug_barrier()  # all threads have stored before one of them says so
            if tl.atomic_add(ARRIVED + head, 1) < busy - 1:
                return
            tl.store(ARRIVED + head, 0)  # for the next layer
            i = tl.arange(0, SPLITS)[:, None]
            ys = tl.load(PARTIAL + i * 2 * BD + d[None, :], i < busy, 0.0, cache_modifier=".cg")
            lse = tl.load(
                PARTIAL + i * 2 * BD + BD + d[None, :], i < busy, -1e30, cache_modifier=".cg"
            )
            share = tl.exp2(lse - tl.max(lse, 0, keep_dims=True))
            y = tl.sum(ys * share, 0) / tl.sum(share, 0)
    tl.store(Y + head * D + d, y, d < D)


def attend(
    qkv: Tensor,
    cache: Tensor,
    pos: Tensor,
    arrived: Tensor,
    overlap: tiles.Overlap = tiles.EARLY,
    then: nn.Linear | None = None,
    sharing: Sharing | None = None,
    layer: int = 0,
    order: Tensor | None = None,
) -> Tensor:
    """`order` has the rows' numbers, as in `RowFields`."""
    _, B, H, S, SLOT = cache.shape
    D = qkv.size(1) // 3 // H
    BD = max(4, next_power_of_2(D))
    int8 = cache.dtype == torch.int8
    R, warps, splits = tiles.decode_attention(B * H, S, tiles.hardware(qkv.device), int8)
    lanes = warps * 256 // max(BD, 64)  # eight values a thread
    y = qkv.new_empty(B, H * D)
    partial = qkv.new_empty(B * H, splits, 2, BD, dtype=torch.float32) if splits > 1 else None
    from_prefixes = attend_prefixes(qkv, sharing, layer, lanes, order) if sharing else None
    # A single warp is slow on a long row. If that began last, the rest of the chip would idle.
    longest_first = warps == 1 and S > tiles.SHORT
    launch(
        _attend,
        (B * H, splits),
        qkv,
        cache[0],
        cache[-1],
        sharing.slot if sharing else pos,
        order if longest_first else None,
        y,
        partial,
        arrived,
        *(from_prefixes or (None, None, None)),
        cache.stride(2),
        *overlap_arguments(overlap, then, qkv),
        H=H,
        D=D,
        BD=BD,
        SLOT=SLOT,
        LANES=lanes,
        R=R,
        WARPS=warps,
        SPLITS=splits,
        PARTS=from_prefixes.lse.size(2) if from_prefixes else 0,
        num_warps=warps,
    )
    return y
