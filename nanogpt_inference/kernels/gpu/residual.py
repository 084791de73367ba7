"""Kernels with one program a token: the embedding, and the residual sum with its norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton import next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value
from triton.language.extra.cuda import gdc_launch_dependents

from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.arithmetic import normalise
from nanogpt_inference.kernels.gpu.launch import launch, overlap_arguments, prefetch_to_l2, wait
from nanogpt_inference.model import GPT, LayerNorm


@triton.jit
def _embed(
    IDX: Value, POS: Value, WTE: Value, WPE: Value,
    X: Value, ARRIVED: Value,  # the results
    C: constexpr, BC: constexpr, H: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """x = wte[idx] + wpe[pos]. Also clears the counters of `_attend`."""
    if PDL:  # launched the plain way, so the last step is over: every later kernel relies on that
        gdc_launch_dependents()
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BC)
    token = tl.load(WTE + tl.load(IDX + row) * C + c, c < C).to(tl.float32)
    tl.store(X + row * C + c, token + tl.load(WPE + tl.load(POS + row) * C + c, c < C), c < C)
    tl.store(ARRIVED + row * H + c, 0, c < H)


def embed(model: GPT, idx: Tensor, pos: Tensor) -> tuple[Tensor, Tensor]:
    """The residual stream (tokens, C) in float32, and a zeroed counter for each token and head."""
    net, C, H = model.transformer, model.config.n_embd, model.config.n_head
    x = idx.new_empty(idx.numel(), C, dtype=torch.float32)
    arrived = idx.new_empty(idx.numel(), H, dtype=torch.int32)
    launch(
        _embed, (len(x),),
        idx.contiguous(), pos, net.wte.weight, net.wpe.weight,
        x, arrived,
        C=C, BC=next_power_of_2(C), H=H, overlap=False,
    )  # fmt: skip
    return x, arrived


@triton.jit(do_not_specialize=["early"])
def _add_norm(
    X: Value, PARTS: Value, BIAS: Value,  # the residual stream, and what to add to it
    GAIN: Value, SHIFT: Value, Y: Value,  # the norm, and its output
    CENTRE: Value, OFFSET: Value,  # before the head: a vector, and each row's product with it
    NEXT: Value, before: Value, after: Value, early: Value,  # the overlap, as in launch.py
    C: constexpr, BC: constexpr, N_PARTS: constexpr, EPS: constexpr, STORE: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """y = norm(x + the parts of a projection + its bias). With STORE, x becomes that sum."""
    # Four channels a thread for both dtypes: otherwise values are reshuffled through shared memory.
    row, c = tl.program_id(0).to(tl.int64), tl.max_contiguous(tl.arange(0, BC), 4)
    gain = tl.load(GAIN + c, c < C)
    shift = 0.0 if SHIFT is None else tl.load(SHIFT + c, c < C)
    bias = 0.0 if BIAS is None else tl.load(BIAS + c, c < C, 0.0)
    centre = 0.0 if CENTRE is None else tl.load(CENTRE + c, c < C)
    prefetch_to_l2(NEXT, before, PDL)
    wait(early, PDL)

    x = tl.load(X + row * C + c, c < C, 0.0) + bias
    for i in tl.static_range(N_PARTS):
        x += tl.load(PARTS + (i * tl.num_programs(0) + row) * C + c, c < C, 0.0)
    total, squares = tl.sum(tl.join(x, x * x), 0).split()
    y = normalise(x, total, squares, C, EPS)
    # Store only after the sums, whose barrier follows every load. In a narrow row, several
    # threads hold the same channel.
    if STORE:
        tl.store(X + row * C + c, x, c < C)
    y = y * gain + shift
    tl.store(Y + row * C + c, y, c < C)
    if CENTRE is not None:
        tl.store(OFFSET + row, tl.sum(tl.where(c < C, y * centre, 0.0)))
    prefetch_to_l2(NEXT, after, PDL)


def add_norm(
    x: Tensor,
    parts: Tensor | None,
    bias: Tensor | None,
    norm: LayerNorm,
    overlap: tiles.Overlap = tiles.EARLY,
    prefetch: nn.Linear | None = None,
    store: bool = True,
    centre: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    """With a `centre` (C,), each row's product with it goes in `offset` (M,)."""
    M, C = x.shape
    y = norm.weight.new_empty(M, C)
    launch(
        _add_norm, (M,),
        x, parts, bias,
        norm.weight, norm.bias, y,
        centre, offset,
        *overlap_arguments(overlap, prefetch, y),
        C=C, BC=next_power_of_2(C), N_PARTS=0 if parts is None else len(parts),
        EPS=norm.eps, STORE=store and parts is not None, num_warps=tiles.norm_warps(M),
    )  # fmt: skip
    return y
