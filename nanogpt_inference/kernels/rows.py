"""Kernels with one program a token: the embedding, and the residual sum with its norm."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value
from triton.language.extra.cuda import gdc_launch_dependents

from nanogpt_inference.kernels.launch import launch, prefetch, prefetch_arguments, wait
from nanogpt_inference.model import GPT, LayerNorm


@triton.jit
def _embed(IDX: Value, POS: Value, WTE: Value, WPE: Value, X: Value, ARRIVED: Value, C: constexpr,
           BC: constexpr, H: constexpr, PDL: constexpr) -> None:
    """x = wte[idx] + wpe[pos]. Also clears the counters of `_attend`."""
    if PDL:  # launched the plain way, so the last step is over: every later kernel relies on that
        gdc_launch_dependents()
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BC)
    token = tl.load(WTE + tl.load(IDX + row) * C + c, c < C).to(tl.float32)
    tl.store(X + row * C + c, token + tl.load(WPE + tl.load(POS + row) * C + c, c < C), c < C)
    tl.store(ARRIVED + row * H + c, 0, c < H)


def embed(model: GPT, idx: Tensor, pos: Tensor | None) -> tuple[Tensor, Tensor]:
    """The residual stream (B * T, C) in float32, and a zeroed counter for each head of each row."""
    net, C, H = model.transformer, model.config.n_embd, model.config.n_head
    if pos is None:
        pos = torch.arange(idx.size(1), device=idx.device).repeat(len(idx))
    x = idx.new_empty(idx.numel(), C, dtype=torch.float32)
    arrived = idx.new_empty(idx.numel(), H, dtype=torch.int32)
    launch(_embed, (len(x),), idx.contiguous(), pos, net.wte.weight, net.wpe.weight, x, arrived,
           C=C, BC=next_power_of_2(C), H=H, overlap=False)
    return x, arrived


@triton.jit
def normalise(x: Value, total: Value, total_of_squares: Value, C: constexpr, EPS: constexpr) -> Value:
    mean = total / C
    return (x - mean) * tl.rsqrt(tl.maximum(total_of_squares / C - mean * mean, 0.0) + EPS)


@triton.jit(do_not_specialize=["first", "last", "rows"])
def _add_norm(X: Value, PARTS: Value, BIAS: Value, GAIN: Value, SHIFT: Value, Y: Value,
              A: Value, a_bytes: Value, B: Value, b_bytes: Value,
              KEYS: Value, VALUES: Value, POS: Value, head_stride: Value, first: Value, last: Value, rows: Value,
              C: constexpr, BC: constexpr, N_PARTS: constexpr, EPS: constexpr, H: constexpr,
              THREADS: constexpr, PDL: constexpr) -> None:
    """x += the parts of a projection + its bias; y = norm(x)."""
    # Four channels a thread for both dtypes: otherwise values are reshuffled through shared memory.
    row, c = tl.program_id(0).to(tl.int64), tl.max_contiguous(tl.arange(0, BC), 4)
    gain = tl.load(GAIN + c, c < C)
    shift = 0.0 if SHIFT is None else tl.load(SHIFT + c, c < C)
    bias = 0.0 if BIAS is None else tl.load(BIAS + c, c < C, 0.0)
    if KEYS is not None:
        slots = tl.minimum(tl.load(POS + row).to(tl.int32), last) - first
    else:
        prefetch(A, a_bytes, B, b_bytes, PDL)
    wait(True, PDL)

    x = tl.load(X + row * C + c, c < C, 0.0) + bias
    for i in tl.static_range(N_PARTS):
        x += tl.load(PARTS + (i * tl.num_programs(0) + row) * C + c, c < C, 0.0)
    y = normalise(x, tl.sum(x, 0), tl.sum(x * x, 0), C, EPS)
    # Only after the sums, whose barrier follows every load: in a narrow row, threads share channels.
    tl.store(X + row * C + c, x, c < C)
    tl.store(Y + row * C + c, y * gain + shift, c < C)
    if KEYS is not None:
        prefetch(A, a_bytes, B, b_bytes, PDL)
        if PDL:
            if (slots > 0) & (row < rows):
                t = tl.arange(0, THREADS)
                lane = t % 32 * (THREADS // 32) + t // 32
                at = (row * H + lane // 2) * head_stride + first * (C // H)
                address = tl.where(lane % 2 == 0, (KEYS + at).to(tl.int64), (VALUES + at).to(tl.int64))
                tl.inline_asm_elementwise(
                    "{ .reg .pred some; setp.gt.s32 some, $2, 0; mov.u32 $0, 0;"
                    "  @some cp.async.bulk.prefetch.L2.global [$1], $2; }",
                    "=&r,l,r", [address, tl.where(lane < 2 * H, slots * (C // H * 2), 0)],
                    tl.int32, is_pure=False, pack=1,
                )


def add_norm(x: Tensor, parts: Tensor | None, bias: Tensor | None, norm: LayerNorm,
             ahead: Sequence[Tensor] = (), past: tuple | None = None, warps: int = 0) -> Tensor:
    M, C = x.shape
    y = norm.weight.new_empty(M, C)
    warps = warps or (8 if M <= 256 else 4)
    kv, H = (None, None, None, 0, 0, 0, 0), 1
    if past:
        cache, pos, first, last, rows = past
        kv, H = (cache[0], cache[1], pos, cache.stride(2), first, last, rows), cache.size(2)
    launch(_add_norm, (M,), x, parts, bias, norm.weight, norm.bias, y, *prefetch_arguments(ahead, y), *kv,
           C=C, BC=next_power_of_2(C), N_PARTS=0 if parts is None else len(parts), EPS=norm.eps, H=H,
           THREADS=32 * warps, num_warps=warps)
    return y
