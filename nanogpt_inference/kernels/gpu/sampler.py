"""The fused engine's sampler: temperature, top-k, top-p and the draw, with no sort.

The vocabulary is cut into groups of neighbouring ids. The k best tokens must lie in the k groups
with the highest maxima, so one pass over the logits leaves a short list of groups, and the rest of
the work reads only those. Top-k is a search for a threshold, and top-p is rejection sampling.

For two rows or more, the head's kernel finds those maxima while it has the logits in its registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Value
from triton.language.extra.cuda import gdc_wait

from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.arithmetic import LOG2_E
from nanogpt_inference.kernels.gpu.launch import launch, wait

INF = constexpr(float("inf"))
SIZE = constexpr(16)  # ids in a group: in 16 bits, one 32-byte sector of memory
TILE = constexpr(256)  # groups held in registers; a longer list is read again at every use


@triton.jit
def _read(LOGITS: Value, groups: Value, V: constexpr) -> Value:
    """The logits of these groups, one group a row."""
    ids = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(LOGITS + ids, ids < V, -INF).to(tl.float32)


@triton.jit
def _highest(groups: Value) -> Value:
    """Along the last axis. A NaN counts as infinite, because max would skip it."""
    return tl.max(tl.where(groups == groups, groups, INF), -1)


@triton.jit
def store_maxima(
    MAXIMA: Value, tile: Value, m: Value, M: Value, first: Value, GROUPS: constexpr
) -> None:
    """For the head's kernels: those of a tile with the rows `m`, and the ids from `first` on."""
    groups = first // SIZE + tl.arange(0, tile.shape[1] // SIZE)
    maxima = _highest(tile.reshape(tile.shape[0], tile.shape[1] // SIZE, SIZE))
    tl.store(MAXIMA + m * GROUPS + groups, maxima, m < M)


@triton.jit
def _maxima(
    LOGITS: Value, MAXIMA: Value, V: constexpr, GROUPS: constexpr, BG: constexpr, PDL: constexpr
) -> None:
    """The one pass over all logits."""
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * BG + tl.arange(0, BG)
    wait(True, PDL)
    logits = _read(LOGITS + row * V, groups, V)
    tl.store(MAXIMA + row * GROUPS + groups, _highest(logits))


@triton.jit
def _listed(LIST: Value, n: Value, start: Value, V: constexpr) -> Value:
    """TILE of the short list's n groups. Past its end stands a group whose logits are -inf."""
    entries = start + tl.arange(0, TILE)
    return tl.load(LIST + entries, entries < n, V)


@triton.jit
def _rough_log(count: Value) -> Value:
    """A float's bits rise with its logarithm."""
    return (count + 0.5).to(tl.int32, bitcast=True).to(tl.float32)


@triton.jit
def _search(
    x: Value, low: Value, above_low: Value, high: Value, k: Value, most: Value,
    LOGITS: Value, LIST: Value, n: Value, V: constexpr,  # the row's short list, of n groups
) -> Value:  # fmt: skip
    """A floor that from k to `most` values exceed, or more if ties leave no choice.

    The values are `x` and, with a LIST, its tiles after the first. About `above_low` exceed `low`.
    """
    aim, log_low, log_high = _rough_log((k + most) * 0.5), _rough_log(above_low), _rough_log(0 * k)
    top, searching = high, k > 0
    while searching:
        # Counts fall about exponentially as the floor rises, so guess along that curve, but keep
        # off the ends. Until some floor is known to be low enough, step down in growing strides.
        share = tl.minimum(tl.maximum((log_low - aim) / (log_low - log_high + 1), 0.0625), 0.9375)
        guess = (low * (1 - share) + high * share).to(LOGITS.dtype.element_ty).to(tl.float32)
        stride = top - high + 10 + tl.abs(high) / 64  # the last part outweighs any rounding
        middle = tl.where(low > -INF, low / 2 + high / 2, high - stride)
        middle = middle.to(LOGITS.dtype.element_ty).to(tl.float32)
        middle = tl.where((low < guess) & (guess < high), guess, middle)
        count = tl.sum((x > middle).to(tl.int32))
        if LIST is not None:
            for start in range(TILE, n, TILE):
                count += tl.sum(
                    (_read(LOGITS, _listed(LIST, n, start, V), V) > middle).to(tl.int32)
                )
        searching = (low < middle) & (middle < high) & ((count < k) | (count > most))
        enough, log_count = count >= k, _rough_log(count)
        low, log_low = tl.where(enough, middle, low), tl.where(enough, log_count, log_low)
        high, log_high = tl.where(enough, high, middle), tl.where(enough, log_high, log_count)
    return low


@triton.jit
def _weigh(x: Value, floor: Value, top: Value, scale: Value) -> Value:
    """Probabilities up to a common factor, and 0 for logits that do not exceed the floor."""
    return tl.where(x > floor, tl.exp2((x - top) * scale), 0.0)


@triton.jit
def _total_weight(
    x: Value, floor: Value, top: Value, scale: Value,
    LOGITS: Value, LIST: Value, n: Value, V: constexpr,  # the row's short list, of n groups
) -> Value:  # fmt: skip
    weights = _weigh(x, floor, top, scale)
    for start in range(TILE, n, TILE):
        weights += _weigh(_read(LOGITS, _listed(LIST, n, start, V), V), floor, top, scale)
    return tl.sum(weights)


@triton.jit
def _race(weights: Value, seed: Value, counters: Value, names: Value) -> Value:
    """Random speeds, each with its name in the low bits. The fastest is a draw by weight."""
    speed = tl.where(weights > 0, weights / -tl.log(tl.rand(seed, counters + names)), -1.0)
    return (speed.to(tl.int32, bitcast=True).to(tl.int64) << 32) + names


@triton.jit
def _draw(
    x: Value, groups: Value, floor: Value, top: Value, scale: Value,
    seed: Value, counter: Value,  # decide the random numbers
    LOGITS: Value, LIST: Value, n: Value, V: constexpr,  # the row's short list, of n groups
) -> Value:  # fmt: skip
    """A token above the floor: first a group by its total weight, then a member of that group.

    A group's random number depends on its id and not on its place in the list, so rounding rarely
    changes a draw.
    """
    best = _race(tl.sum(_weigh(x, floor, top, scale), 1), seed, counter + SIZE, groups)
    for start in range(TILE, n, TILE):
        more = _listed(LIST, n, start, V)
        weights = tl.sum(_weigh(_read(LOGITS, more, V), floor, top, scale), 1)
        best = tl.maximum(best, _race(weights, seed, counter + SIZE, more))
    first, members = tl.max(best, 0).to(tl.int32) * SIZE, tl.arange(0, SIZE)
    logits = tl.load(LOGITS + first + members, first + members < V, -INF).to(tl.float32)
    return first + tl.max(_race(_weigh(logits, floor, top, scale), seed, counter, members), 0).to(
        tl.int32
    )


@triton.jit
def _choose(
    LOGITS: Value, MAXIMA: Value, LIST: Value, row: Value,
    seed: Value, temperature: Value, k: Value, p: Value,
    V: constexpr, GROUPS: constexpr,
) -> Value:  # fmt: skip
    """One row's token, or -1 if its logits are not finite."""
    LOGITS += row * V
    MAXIMA += row * GROUPS
    LIST += row * GROUPS
    # Laid out as the list is stored, or else threads would have to swap values.
    every = tl.max_contiguous(tl.arange(0, GROUPS), 1)
    maxima = tl.load(MAXIMA + every, every < (V + SIZE - 1) // SIZE, -INF).to(tl.float32)
    top = tl.max(maxima, 0)
    token = -1
    if tl.abs(top) < INF:
        if temperature == 0:
            ids = tl.min(tl.where(maxima == top, every, GROUPS)) * SIZE + tl.arange(0, SIZE)
            token = tl.min(tl.where(tl.load(LOGITS + ids, ids < V, -INF) == top, ids, V))
        else:
            # The short list: at least the k best groups, and if it can be, no more than one tile.
            floor, scale = top - INF, LOG2_E / temperature
            if k < V // SIZE:
                floor = _search(maxima, floor, k, top, k, tl.maximum(k, TILE), LOGITS, None, 0, V)
            listed = (maxima > floor).to(tl.int32).reshape(GROUPS // TILE, TILE)
            counts = tl.sum(listed, 0)
            # The list is filled column by column.
            places = (tl.cumsum(counts, 0) - counts)[None, :] + tl.cumsum(listed, 0) - 1
            tl.store(LIST + places.reshape(GROUPS), every, maxima > floor)
            n = tl.sum(counts, 0)
            tl.debug_barrier()
            groups = _listed(LIST, n, 0, V)
            x = _read(LOGITS, groups, V)
            if k < V:
                floor = _search(x, floor, n + n // 4, top, k, k, LOGITS, LIST, n, V)
            # A token is within top-p if the likelier ones weigh less than p. If the drawn one is
            # not, neither is any at or below it: raise the floor to it, and draw again.
            nucleus = p * _total_weight(x, floor, top, scale, LOGITS, LIST, n, V)
            likelier = nucleus
            counter = 0
            while likelier >= nucleus:
                token = _draw(x, groups, floor, top, scale, seed, counter, LOGITS, LIST, n, V)
                floor = tl.load(LOGITS + token).to(tl.float32)
                likelier = _total_weight(x, floor, top, scale, LOGITS, LIST, n, V)
                counter += GROUPS + SIZE
    return token


@triton.jit(do_not_specialize=["capacity", "chunk"])
def _sample(
    LOGITS: Value, MAXIMA: Value, LIST: Value,
    TOKENS: Value, LENGTH: Value, LAST: Value, POS: Value, capacity: Value,  # as in `Batch`
    KEY: Value, TEMPERATURE: Value, K: Value, P: Value,  # each row's own
    LEFT: Value, END: Value, MADE: Value, CURSOR: Value, chunk: Value,  # as in `Rows`
    V: constexpr, GROUPS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Draw one row's next token, and append it as `Rows.advance` does."""
    row = tl.program_id(0).to(tl.int64)
    left = tl.load(LEFT + row)
    end = tl.load(END + row)
    key = tl.load(KEY + row)
    pos = tl.load(POS + row)
    temperature, k, p = tl.load(TEMPERATURE + row), tl.load(K + row).to(tl.int32), tl.load(P + row)
    cursor = tl.load(CURSOR + row)
    if PDL:
        gdc_wait()
    token = 0
    if left > 0:
        token = _choose(LOGITS, MAXIMA, LIST, row, key, temperature, k, p, V, GROUPS)
    tl.debug_barrier()  # every thread has read what is stored below
    going = (left > 1) & (token >= 0) & (token != end)
    last, pos = tl.where(going, token, 0), tl.where(going, pos + 1, 0)
    tl.store(MADE + row * chunk + cursor, token)
    tl.store(CURSOR + row, cursor + 1)
    tl.store(KEY + row, key + 1)
    tl.store(LEFT + row, tl.where(going, left - 1, 0))
    tl.store(TOKENS + row * capacity + pos, last)
    tl.store(LAST + row, last)
    tl.store(LENGTH + row, pos + 1)
    tl.store(POS + row, pos)


def new_maxima(logits: Tensor) -> Tensor:
    """Room for those of each row's groups."""
    B, V = logits.shape
    return logits.new_empty(B, max(TILE.value, triton.next_power_of_2(V) // SIZE.value))


def sample(logits: Tensor, rows: Any) -> None:
    """Append a token to each of the scheduler's `Rows`, drawn with its own settings and key."""
    B, V = logits.shape
    maxima = getattr(logits, "maxima", None)  # only logits that come straight from the head
    if maxima is None:
        logits = logits.contiguous()
        maxima = new_maxima(logits)
        BG = min(maxima.size(1), tiles.MAXIMA)
        grid = B, triton.cdiv(V, SIZE.value * BG)
        launch(_maxima, grid, logits, maxima, V=V, GROUPS=maxima.size(1), BG=BG)
    launch(
        _sample, (B,),
        logits, maxima, torch.empty_like(maxima, dtype=torch.int32),
        rows.tokens, rows.length, rows.last, rows.pos, rows.tokens.size(1),
        rows.key, rows.temperature, rows.top_k, rows.top_p,
        rows.left, rows.end, rows.made, rows.cursor, rows.made.size(1),
        V=V, GROUPS=maxima.size(1), **tiles.SAMPLER,
    )  # fmt: skip
