"""Attention for one new token a row, against the cache. Start reading at `_attend`.

It is memory-bound, so the work is divided to keep many loads on their way at once:

* A head's slots are dealt out to up to SPLITS programs, a round at a time, as in Flash-Decoding.
* A program has LANES lanes. A lane here is a few threads, which hold one slot's D numbers between
  them. In a round, it takes R slots.

Each lane keeps an online softmax of its own: the top score so far, the total of the weights
exp(score - top), and the weighted sum of the values. So the loop needs no barrier.

The rows may also be one text's next few tokens, as when guesses are checked. Then all read the same
cache, and each takes the keys and values of the rows before it from the input.

BD is D rounded up to a power of two. PDL says whether the card has programmatic dependent launch.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton import next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value

from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.arithmetic import LOG2_E, sum_of_warps
from nanogpt_inference.kernels.gpu.kv_cache import fetch, store, unpack
from nanogpt_inference.kernels.gpu.launch import launch, overlap_arguments, prefetch_to_l2, wait
from nanogpt_inference.kernels.gpu.prefix_attention import attend_prefixes
from nanogpt_inference.model import Cache

if TYPE_CHECKING:
    from nanogpt_inference.backends.packed import Prefixes


@triton.jit
def _tile(
    KEYS: Value,
    VALUES: Value,
    s: Value,
    cached: Value,
    D: constexpr,
    BD: constexpr,
    SLOT: constexpr,
) -> Value:
    """Fetch the slots `s`, as far as they come before `cached`."""
    return fetch(KEYS, VALUES, s, (s >= 0) & (s < cached), D, BD, SLOT, "evict_first")


@triton.jit
def _past(
    KEYS: Value, VALUES: Value, s: Value, cached: Value,
    D: constexpr, BD: constexpr, SLOT: constexpr, R: constexpr,
) -> Value:  # fmt: skip
    """Fetch R tiles of slots, from `s` on."""
    fetched = ()  # type: Value
    if KEYS.dtype.element_ty == tl.int8:
        # With `static_range`, Triton would take over ten seconds to compile all these loads.
        # With `range`, it sees one tile's loads, and LLVM unrolls the loop afterwards.
        # But a tuple cannot grow in such a loop. So we begin with R blank tiles.
        # Each turn drops the first tile, and appends a real one.
        k, v = _tile(KEYS, VALUES, s, cached, D, BD, SLOT)  # only for their types
        fetched = ((tl.zeros_like(k), tl.zeros_like(v)),) * R
        for r in range(R):
            fetched = fetched[1:] + (_tile(KEYS, VALUES, s + r * s.shape[0], cached, D, BD, SLOT),)
    else:
        for r in tl.static_range(R):
            fetched += (_tile(KEYS, VALUES, s + r * s.shape[0], cached, D, BD, SLOT),)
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
    q: Value, ks: Value, vs: Value, s: Value, cached: Value,
    top: Value, total: Value, values: Value,  # each lane's running softmax
    D: constexpr, R: constexpr,
) -> Value:  # fmt: skip
    """Add those tiles to each lane's running softmax: top score, total weight, weighted values."""
    scores, new_top = (), top  # type: (Value, Value)
    for r in tl.static_range(R):
        score = tl.sum(q * ks[r], 1, keep_dims=True) * (D**-0.5 * LOG2_E)
        scores += (tl.where(s + r * s.shape[0] < cached, score, float("-inf")),)
        new_top = tl.maximum(new_top, scores[r])
    fade = tl.exp2(top - new_top)
    total, values = total * fade, values * fade
    for r in tl.static_range(R):
        weight = tl.exp2(scores[r] - new_top)
        total, values = total + weight, values + weight * vs[r]
    return new_top, total, values


@triton.jit
def _merge_lanes(top: Value, total: Value, values: Value, BD: constexpr, WARPS: constexpr) -> Value:
    """The lanes' running softmaxes as one: top score, total weight (BD,) and output (BD,)."""
    IN_A_WARP: constexpr = top.shape[0] // WARPS
    best = tl.max(top)
    fade = tl.exp2(top - best)
    values = tl.sum((values * fade).reshape(WARPS, IN_A_WARP, BD), 1).trans()  # (BD, WARPS)
    total = tl.sum((total * fade).reshape(WARPS, IN_A_WARP, 1), 1).trans().broadcast_to(BD, WARPS)
    # The warps exchange both sums at once.
    both = sum_of_warps(tl.join(values, total).permute(0, 2, 1).reshape(2 * BD, WARPS))
    values, total = both.reshape(BD, 2).split()
    return best, total, values / total


@triton.jit
def _merge_splits(PARTIAL: Value, busy: Value, BD: constexpr, SPLITS: constexpr) -> Value:
    """The outputs of the busy splits, each weighted by the exp of its log-sum-exp."""
    split = tl.arange(0, SPLITS)[:, None]
    d = tl.arange(0, BD)[None, :]
    outputs = tl.load(PARTIAL + split * 2 * BD + d, split < busy, 0.0, cache_modifier=".cg")
    lse = tl.load(PARTIAL + split * 2 * BD + BD + d, split < busy, -1e30, cache_modifier=".cg")
    weights = tl.exp2(lse - tl.max(lse, 0, keep_dims=True))
    return tl.sum(outputs * weights, 0) / tl.sum(weights, 0)


@triton.jit(do_not_specialize=["early"])
def _attend(
    QKV: Value, Y: Value,  # the input (B, 3, H, D) and the output (B, H, D)
    KEYS: Value, VALUES: Value, head_stride: Value,  # this layer's cache
    NEW_SLOT: Value, ORDER: Value, TEXT_ROW: Value,  # as in `Step`
    PREFIX_LEN: Value, PREFIX_OUTPUT: Value, PREFIX_LSE: Value,  # from prefix_attention.py
    PARTIAL: Value, ARRIVED: Value,  # where the splits of a head meet
    NEXT: Value, before: Value, after: Value, early: Value,  # the overlap, as in launch.py
    H: constexpr, D: constexpr, BD: constexpr, SLOT: constexpr, PREFIX_PARTS: constexpr,  # sizes
    SPLITS: constexpr, WARPS: constexpr, LANES: constexpr, R: constexpr,  # the tiles
    PDL: constexpr,
) -> None:  # fmt: skip
    """Attention for one split of one head of one row."""
    # 1. Which head, and which of its slots?
    head = tl.program_id(0)  # counts on through the rows
    if ORDER is not None:
        head = tl.load(ORDER + head // H).to(tl.int32) * H + head % H
    row = head // H
    split = tl.program_id(1) if SPLITS > 1 else 0
    new_slot = tl.load(NEW_SLOT + row).to(tl.int32)
    earlier, cache_head = 0, head  # `earlier` tokens of its text are new too
    if TEXT_ROW is not None:
        earlier, cache_head = row, tl.load(TEXT_ROW).to(tl.int32) * H + head % H
    cached = new_slot - earlier
    ROUND: constexpr = R * LANES  # slots
    STRIDE: constexpr = SPLITS * ROUND  # from one round of a split to its next
    busy = tl.minimum(new_slot // ROUND + 1, SPLITS)  # splits that have slots
    prefetch_to_l2(NEXT, before, PDL)
    if SPLITS > 1 and split >= busy:
        return
    KEYS += cache_head.to(tl.int64) * head_stride
    VALUES += cache_head.to(tl.int64) * head_stride
    # Each lane's first slot. Those below 0 stand for new tokens, and -1 for this row's.
    s = split * ROUND + tl.arange(0, LANES)[:, None] - 1 - earlier

    # 2. The past cannot change, so fetch two rounds of it while the kernel before us still runs.
    fetched = _past(KEYS, VALUES, s, cached, D, BD, SLOT, R)
    ahead = _past(KEYS, VALUES, s + STRIDE, cached, D, BD, SLOT, R)
    wait(early, PDL)

    # 3. The new token. The lane with slot -1 attends to it, and stores it in the cache.
    d = tl.arange(0, BD)[None, :] + tl.zeros((LANES, BD), tl.int32)
    Q = QKV + (row * 3 * H + head % H) * D + d
    q = tl.load(Q, d < D, 0.0).to(tl.float32)
    if TEXT_ROW is not None:  # the lane with slot -2 takes the row before this one, and so on
        Q += tl.minimum(s + 1, 0) * (3 * H * D)
    new_k = tl.load(Q + H * D, d < D, 0.0)
    new_v = tl.load(Q + 2 * H * D, d < D, 0.0)
    ks, vs = _unpacked(fetched, R)
    ks = (tl.where(s < 0, new_k, ks[0]),) + ks[1:]
    vs = (tl.where(s < 0, new_v, vs[0]),) + vs[1:]
    store(KEYS + new_slot * SLOT, VALUES + new_slot * SLOT, new_k, new_v, s == -1, D, SLOT)

    # 4. Each lane's softmax begins empty, or with one part of the prefix as if that were one key.
    total = tl.zeros((LANES, 1), tl.float32)
    top = total - 1e30
    values = tl.zeros_like(q)
    if PREFIX_LEN is not None:
        lane = tl.arange(0, LANES)[:, None]
        has_prefix = tl.load(PREFIX_LEN + row) > 0
        begun = lane < tl.where(has_prefix, tl.where(split == 0, PREFIX_PARTS, 0), 0)
        part = head * PREFIX_PARTS + lane
        top = tl.load(PREFIX_LSE + part, begun, -1e30)
        total = begun.to(tl.float32)
        values = tl.load(PREFIX_OUTPUT + part * D + d, begun & (d < D), 0.0)

    # 5. The rounds. The loads are always one ahead.
    top, total, values = _round(q, ks, vs, s, cached, top, total, values, D, R)
    for on in range(STRIDE, new_slot + 1 - split * ROUND, STRIDE):
        fetched = ahead
        ahead = _past(KEYS, VALUES, s + on + STRIDE, cached, D, BD, SLOT, R)
        ks, vs = _unpacked(fetched, R)
        top, total, values = _round(q, ks, vs, s + on, cached, top, total, values, D, R)
    prefetch_to_l2(NEXT, after, PDL)

    # 6. Merge the lanes. The last split to arrive then merges the splits.
    best, total, y = _merge_lanes(top, total, values, BD, WARPS)
    d = tl.arange(0, BD)
    if SPLITS > 1:  # known when compiling; the next condition, only when running
        if busy > 1:
            PARTIAL += head * SPLITS * 2 * BD  # for each split: its output, then its log-sum-exp
            tl.store(PARTIAL + split * 2 * BD + d, y)
            tl.store(PARTIAL + split * 2 * BD + BD + d, best + tl.log2(total))
            tl.debug_barrier()  # all threads have stored before one of them says so
            if tl.atomic_add(ARRIVED + head, 1) < busy - 1:
                return
            tl.store(ARRIVED + head, 0)  # for the next layer
            y = _merge_splits(PARTIAL, busy, BD, SPLITS)
    tl.store(Y + head * D + d, y, d < D)


class Step(NamedTuple):
    """What every layer's attention needs to know of a decode step."""

    slot: Tensor  # (B,): where in its row's own cache the new token goes
    arrived: Tensor  # (B, H): zeros, with which the splits of each head count themselves
    order: Tensor | None = None  # as in `Rows`
    prefixes: "Prefixes | None" = None
    text_row: Tensor | None = None  # if all rows are one text: its row of the cache


def attend(
    qkv: Tensor,
    cache: Cache,
    layer: int,
    step: Step,
    overlap: tiles.Overlap = tiles.EARLY,
    prefetch: nn.Linear | None = None,
) -> Tensor:
    """(B, 3C) -> (B, C). It also stores the new keys and values."""
    kv = cache[layer]
    _, _, H, S, SLOT = kv.shape
    B = len(qkv)
    D = qkv.size(1) // 3 // H
    BD = max(4, next_power_of_2(D))
    int8 = kv.dtype == torch.int8
    R, warps, splits = tiles.decode_attention(B * H, S, tiles.hardware(qkv.device), int8)
    lanes_in_a_warp = 256 // max(BD, 64)  # eight values a thread
    if step.text_row is not None:  # each new token needs a lane
        warps = max(warps, next_power_of_2(B) // lanes_in_a_warp)
    lanes = warps * lanes_in_a_warp
    y = qkv.new_empty(B, H * D)
    partial = qkv.new_empty(B * H, splits, 2, BD, dtype=torch.float32) if splits > 1 else None
    prefix = step.prefixes and attend_prefixes(qkv, step.prefixes, layer, lanes, step.order)
    # A single warp is slow on a long row. If that began last, the rest of the chip would idle.
    longest_first = warps == 1 and S > tiles.SHORT
    launch(
        _attend, (B * H, splits),
        qkv, y,
        kv[0], kv[-1], kv.stride(2),
        step.slot, step.order if longest_first else None, step.text_row,
        *(prefix or (None, None, None)),
        partial, step.arrived,
        *overlap_arguments(overlap, prefetch, qkv),
        H=H, D=D, BD=BD, SLOT=SLOT, PREFIX_PARTS=prefix.lse.size(2) if prefix else 0,
        SPLITS=splits, WARPS=warps, LANES=lanes, R=R, num_warps=warps,
    )  # fmt: skip
    return y
