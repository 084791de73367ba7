"""The fused engine's sampler: temperature, top-k, top-p and the draw in one kernel, with no sort.

The vocabulary is cut into groups of neighbouring ids. The k best tokens must lie in the k groups
with the highest maxima, so one pass over the logits leaves a short list of groups, and the rest of
the work reads only those. Top-k is a bisection for a threshold, and top-p is rejection sampling.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Value
from triton.language.extra.cuda import gdc_wait

from nanogpt_inference.kernels import forward as fused
from nanogpt_inference.model import Batch, Sampling

INF = constexpr(float("inf"))
SIZE = constexpr(16)  # ids in a group: one 32-byte sector of memory
TILE = constexpr(256)  # groups held in registers; a longer list is read again at every use


@triton.jit
def _read(LOGITS: Value, groups: Value, V: constexpr) -> Value:
    """The logits of these groups, one group a row."""
    ids = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(LOGITS + ids, ids < V, -INF).to(tl.float32)


@triton.jit
def _tile(LOGITS: Value, LIST: Value, n: Value, start: Value, V: constexpr) -> Value:
    """The logits of TILE groups of the short list, which has n. Past its end they are -inf."""
    entries = start + tl.arange(0, TILE)
    return _read(LOGITS, tl.load(LIST + entries, entries < n, V), V)


@triton.jit
def _bisect(x: Value, low: Value, high: Value, k: Value, most: Value, LOGITS: Value, LIST: Value,
            n: Value, V: constexpr) -> Value:
    """A floor that from k to `most` values exceed, or more if ties leave no choice.

    The values are `x` and, with a LIST, its tiles after the first.
    """
    searching = k > 0
    while searching:
        # Until some floor is known to be low enough, step down in growing strides.
        middle = tl.where(low > -INF, low / 2 + high / 2, high - tl.abs(high) - 8)
        middle = middle.to(LOGITS.dtype.element_ty).to(tl.float32)
        count = tl.sum((x > middle).to(tl.int32))
        if LIST is not None:
            for start in range(TILE, n, TILE):
                count += tl.sum((_tile(LOGITS, LIST, n, start, V) > middle).to(tl.int32))
        searching = (low < middle) & (middle < high) & ((count < k) | (count > most))
        low, high = tl.where(count >= k, middle, low), tl.where(count >= k, high, middle)
    return low


@triton.jit
def _weigh(x: Value, floor: Value, top: Value, scale: Value) -> Value:
    """Probabilities up to a common factor, and 0 for logits that do not exceed the floor."""
    return tl.where(x > floor, tl.exp((x - top) * scale), 0.0)


@triton.jit
def _mass(x: Value, floor: Value, top: Value, scale: Value, LOGITS: Value, LIST: Value, n: Value,
          V: constexpr) -> Value:
    weights = _weigh(x, floor, top, scale)
    for start in range(TILE, n, TILE):
        weights += _weigh(_tile(LOGITS, LIST, n, start, V), floor, top, scale)
    return tl.sum(weights)


@triton.jit
def _race(weights: Value, seed: Value, counters: Value) -> Value:
    """Random speeds. Each entry is the fastest with a chance in proportion to its weight."""
    return tl.where(weights > 0, weights / -tl.log(tl.rand(seed, counters)), -1.0)


@triton.jit
def _draw(x: Value, floor: Value, top: Value, scale: Value, seed: Value, counter: Value, LOGITS: Value,
          LIST: Value, n: Value, V: constexpr) -> Value:
    """A token above the floor: first a group by its total weight, then a member of that group."""
    lanes, members = tl.arange(0, TILE), tl.arange(0, SIZE)
    best = _race(tl.sum(_weigh(x, floor, top, scale), 1), seed, counter + SIZE + lanes)
    entry = lanes
    for start in range(TILE, n, TILE):
        weights = tl.sum(_weigh(_tile(LOGITS, LIST, n, start, V), floor, top, scale), 1)
        speed = _race(weights, seed, counter + SIZE + start + lanes)
        entry, best = tl.where(speed > best, start + lanes, entry), tl.maximum(speed, best)
    first = tl.load(LIST + tl.min(tl.where(best == tl.max(best, 0), entry, V), 0)) * SIZE
    logits = tl.load(LOGITS + first + members, first + members < V, -INF).to(tl.float32)
    return first + tl.argmax(_race(_weigh(logits, floor, top, scale), seed, counter + members), 0)


@triton.jit(do_not_specialize=["capacity", "k"])
def _sample(LOGITS: Value, LIST: Value, SEED: Value, TOKENS: Value, LENGTH: Value, LAST: Value,
            POS: Value, capacity: Value, scale: Value, k: Value, p: Value, V: constexpr,
            GROUPS: constexpr, GREEDY: constexpr, PDL: constexpr) -> None:
    """Draw one row's next token, and append it as `Batch.append` does."""
    row = tl.program_id(0).to(tl.int64)
    LOGITS += row * V
    LIST += row * GROUPS
    if PDL:
        gdc_wait()
    length, pos = tl.load(LENGTH + row), tl.load(POS + row)
    seed = tl.load(SEED) + (row << 32) + length  # a stream of its own for each row and step

    groups = tl.arange(0, GROUPS)
    logits = _read(LOGITS, groups, V)
    maxima = tl.max(tl.where(logits == logits, logits, INF), 1)  # max alone would skip a NaN
    top = tl.max(maxima, 0)
    token = -1
    if tl.abs(top) < INF:
        if GREEDY:
            ids = tl.min(tl.where(maxima == top, groups, GROUPS)) * SIZE + tl.arange(0, SIZE)
            token = tl.min(tl.where(tl.load(LOGITS + ids, ids < V, -INF) == top, ids, V))
        else:
            # The short list: at least the k best groups, and if it can be, no more than one tile.
            floor = -INF
            if k < V // SIZE:
                floor = _bisect(maxima, floor, top, k, tl.maximum(k, TILE), LOGITS, None, 0, V)
            listed = (maxima > floor).to(tl.int32)
            tl.store(LIST + tl.cumsum(listed, 0) - 1, groups, listed == 1)
            n = tl.sum(listed, 0)
            tl.debug_barrier()
            x = _tile(LOGITS, LIST, n, 0, V)
            if k < V:
                floor = _bisect(x, floor, top, k, k, LOGITS, LIST, n, V)
            # A token is within top-p if the likelier ones weigh less than p. If the drawn one is
            # not, neither is any at or below it: raise the floor to it, and draw again.
            nucleus = p * _mass(x, floor, top, scale, LOGITS, LIST, n, V)
            likelier = nucleus
            counter = 0
            while likelier >= nucleus:
                token = _draw(x, floor, top, scale, seed, counter, LOGITS, LIST, n, V)
                floor = tl.load(LOGITS + token).to(tl.float32)
                likelier = _mass(x, floor, top, scale, LOGITS, LIST, n, V)
                counter += GROUPS + SIZE

    tl.store(TOKENS + row * capacity + length, token)
    tl.store(LAST + row, tl.maximum(token, 0))
    tl.store(LENGTH + row, length + 1)
    tl.store(POS + row, pos + 1)


def sample(logits: Tensor, sampling: Sampling, batch: Batch) -> None:
    (B, V), pdl = logits.shape, fused.hardware(logits.device).pdl
    k, p = sampling.limits(V)
    groups = max(TILE.value, triton.next_power_of_2(V) // SIZE.value)
    short_list = logits.new_empty(B, groups, dtype=torch.int32)
    scale = 1.0 if sampling.greedy else 1 / sampling.temperature
    _sample[(B,)](logits.contiguous(), short_list, batch.seed, batch.tokens, batch.length,
                  batch.last, batch.pos, batch.tokens.size(1), scale, k, float(p), V, groups,
                  sampling.greedy, pdl, num_warps=8, launch_pdl=pdl)
