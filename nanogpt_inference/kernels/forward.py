"""Step 5, fused kernels: GPT-2's forward pass in five Triton kernels.

A captured torch step is about 150 small kernels, and each spends longer starting and draining than
working. Two things remove that:

* Fusion. Biases, GELU, norms, residuals and the cache write ride along with a neighbour.
* Dependent launch (Hopper and later). A kernel starts while the one before it still runs, fetches
  what cannot change (weights, past keys and values), and only then waits for its input.

One rule makes the overlap safe: before `_wait`, a kernel writes nothing, and reads nothing that an
earlier kernel of this step writes. No sum depends on the order in which programs run, so results
repeat exactly. The residual stream `x` is float32, and the rest is in the model's dtype.

Each kernel is followed by the function that launches it; `prefill` and `decode` at the end put them
together. Capitals are pointers and compile-time constants, and BM, BN, ... are a program's block sizes.
"""

from collections.abc import Iterator
from functools import cache as memoize
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn import functional as F
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.language import tensor as Value
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nanogpt_inference.model import GPT, Block, Cache, LayerNorm

# Up to this n_embd a step waits on the chain of kernels; above it, on memory. Like the tile sizes
# below, it comes from sweeps on H100 and H200 cards, so that nothing is tuned at run time.
NARROW = 1024


class Hardware(NamedTuple):
    sms: int  # multiprocessors: how many programs fill the chip
    shared_bytes: int  # for one program
    pdl: bool  # programmatic dependent launch


@memoize
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":  # Triton's interpreter
        return Hardware(16, 2**17, False)
    gpu: Any = torch.cuda.get_device_properties(device)
    return Hardware(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)


def obstacle(model: GPT) -> str | None:
    """Why these kernels cannot run this model on its GPU, if they cannot."""
    c = model.config
    if torch.version.hip or torch.cuda.get_device_capability(model.lm_head.weight.device) < (8, 0):
        return "needs an NVIDIA GPU from Ampere on"
    if c.n_embd // c.n_head > 256 or c.n_embd > 8192 or c.vocab_size > 131072:
        return "serves heads up to 256 wide, n_embd up to 8,192 and 131,072 token ids"
    if model.training and c.dropout:
        return "has no dropout: call model.eval()"
    triton.runtime.driver.active.get_current_target()  # raises if Triton finds no C compiler
    return None


@triton.jit
def _wait(PDL: constexpr, EARLY: constexpr) -> None:
    """Wait for the kernel before this one to finish, and let the one after it start.

    EARLY lets it start now, to load its weights sooner, at the price of room on the chip.
    """
    if PDL:
        if EARLY:
            gdc_launch_dependents()
        gdc_wait()
        if not EARLY:
            gdc_launch_dependents()


@triton.jit
def _prefetch(NEXT: Value, BYTES: constexpr) -> None:
    """Have each program pull its share of the next kernel's weights into the L2 cache."""
    if BYTES:
        programs = tl.num_programs(0) * tl.num_programs(1)
        share = tl.cdiv(BYTES, programs * 128) * 128
        start = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * share
        if start < BYTES:
            tl.inline_asm_elementwise(
                "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
                "  @first cp.async.bulk.prefetch.L2.global [$1], $2; }",
                "=&r,l,r",
                [NEXT.to(tl.int64) + start, tl.minimum(share, BYTES - start)],
                tl.int32, is_pure=False, pack=1,
            )


def _ahead(then: nn.Linear | None, most: int) -> tuple[Tensor | None, int]:
    """Arguments for `_prefetch`. A few MB fill the pause between two kernels; more holds up real loads."""
    if then is None or not hardware(then.weight.device).pdl:
        return None, 0
    return then.weight, min(then.weight.nbytes, most) // 128 * 128


@triton.jit
def _activate(y: Value, n: Value, GELU: constexpr, VALID: constexpr) -> Value:
    """The end of every product: GELU for the MLP, or -inf for the padding of the vocabulary."""
    if GELU == "tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    if GELU == "exact":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    if VALID is not None:
        y = tl.where(n < VALID, y, float("-inf"))
    return y


@triton.jit(do_not_specialize=["T"])
def _embed(IDX: Value, POS: Value, WTE: Value, WPE: Value, X: Value, ARRIVED: Value, T: Value,
           C: constexpr, BC: constexpr, H: constexpr, PDL: constexpr) -> None:
    """x = wte[idx] + wpe[pos], one program a token. Also clears the counters of `_attend`."""
    if PDL:  # launched the plain way, so the last step is over: every later kernel relies on that
        gdc_launch_dependents()
    row, c = tl.program_id(0), tl.arange(0, BC)
    pos = row % T if POS is None else tl.load(POS + row)
    token = tl.load(WTE + tl.load(IDX + row) * C + c, c < C).to(tl.float32)
    tl.store(X + row * C + c, token + tl.load(WPE + pos * C + c, c < C), c < C)
    tl.store(ARRIVED + row * H + c, 0, c < H)


def embed(model: GPT, idx: Tensor, pos: Tensor | None) -> tuple[Tensor, Tensor]:
    """The residual stream (B * T, C), and a zeroed counter for each head of each row."""
    net, C, H = model.transformer, model.config.n_embd, model.config.n_head
    x = idx.new_empty(idx.numel(), C, dtype=torch.float32)
    arrived = idx.new_empty(idx.numel(), H, dtype=torch.int32)
    _embed[(len(x),)](idx.contiguous(), pos, net.wte.weight, net.wpe.weight, x, arrived,
                      idx.size(1), C, next_power_of_2(C), H, hardware(x.device).pdl)
    return x, arrived


@triton.jit
def _matvec(X: Value, W: Value, BIAS: Value, GAIN: Value, SHIFT: Value, Y: Value, NEXT: Value,
            NEXT_BYTES: constexpr, N: constexpr, K: constexpr, BN: constexpr, BK: constexpr,
            EPS: constexpr, ADD: constexpr, GELU: constexpr, VALID: constexpr, PDL: constexpr,
            EARLY: constexpr) -> None:
    """y = activate(W @ norm(x) + bias), or y += W @ x + bias, for BN outputs of one row.

    The program holds its BN rows of W in registers before it waits. It takes them in pieces of BK,
    because a block's size is a power of two and K rarely is. Each program repeats the norm, which
    is cheaper than one more kernel.
    """
    row = tl.program_id(0)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    PIECES: constexpr = (K + BK - 1) // BK
    ws, gains, shifts, xs = (), (), (), ()  # type: (Value, Value, Value, Value)
    for i in tl.static_range(PIECES):
        k = i * BK + tl.arange(0, BK)[None, :]
        inside = (n[:, None] < N) & (k < K)
        ws += (tl.load(W + n[:, None] * K + k, inside, 0.0, eviction_policy="evict_first"),)
        if GAIN is not None:
            gains += (tl.load(GAIN + k, k < K, 0.0),)
        if SHIFT is not None:
            shifts += (tl.load(SHIFT + k, k < K, 0.0),)
    bias = 0.0 if BIAS is None else tl.load(BIAS + n, n < N)
    _prefetch(NEXT, NEXT_BYTES)
    _wait(PDL, EARLY)

    sums, squares = tl.zeros((1, BK), tl.float32), tl.zeros((1, BK), tl.float32)
    for i in tl.static_range(PIECES):
        k = i * BK + tl.arange(0, BK)[None, :]
        xs += (tl.load(X + row * K + k, k < K, 0.0).to(tl.float32),)
        sums += xs[i]
        squares += xs[i] * xs[i]
    residual = tl.load(Y + row * N + n, n < N) if ADD else 0.0
    products = tl.zeros((BN, BK), tl.float32)
    for i in tl.static_range(PIECES):
        x = xs[i]
        if GAIN is not None:
            x = _normalise(x, tl.sum(sums, 1)[:, None], tl.sum(squares, 1)[:, None], K, EPS)
            x *= gains[i]
        if SHIFT is not None:
            x += shifts[i]
        products += ws[i].to(tl.float32) * x
    y = _activate(tl.sum(products, 1) + bias, n, GELU, VALID)
    tl.store(Y + row * N + n, y + residual, n < N)


@triton.jit
def _normalise(x: Value, total: Value, total_of_squares: Value, C: constexpr, EPS: constexpr) -> Value:
    mean = total / C
    return (x - mean) * tl.rsqrt(tl.maximum(total_of_squares / C - mean * mean, 0.0) + EPS)


def matvec(x: Tensor, layer: nn.Linear, then: nn.Linear | None = None, norm: LayerNorm | None = None,
           add_to: Tensor | None = None, gelu: str = "", valid: int | None = None) -> Tensor:
    """The layer's output for a few rows. `then` is a layer to prefetch."""
    (N, K), pdl = layer.weight.shape, hardware(x.device).pdl
    y = layer.weight.new_empty(len(x), N) if add_to is None else add_to
    gain, shift, eps = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
    warps = min(16, next_power_of_2(cdiv(K, 1024)))  # one warp alone needs no barriers
    BK = 256 * warps  # one 16-byte load for each thread
    BN = 4 if K <= 1024 or N >= 4 * K else 2  # fewer outputs where rows of W are long, or few
    wide = min(N, K) > NARROW  # then memory is busy already, and a prefetch only gets in the way
    _matvec[(len(x), cdiv(N, BN))](
        x, layer.weight, layer.bias, gain, shift, y, *_ahead(None if wide else then, 2_500_000), N, K, BN, BK,
        eps, add_to is not None, gelu, valid, PDL=pdl, EARLY=wide or norm is not None, num_warps=warps,
        launch_pdl=pdl)
    return y


@triton.jit(do_not_specialize=["M"])
def _matmul(X: Value, W: Value, BIAS: Value, Y: Value, NEXT: Value, NEXT_BYTES: constexpr, M: Value,
            N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr, STEPS: constexpr,
            GELU: constexpr, VALID: constexpr, PDL: constexpr, EARLY: constexpr) -> None:
    """y[part] = activate(x @ W.T + bias) for one BM x BN tile, over one part of K.

    It computes the transpose, W @ x.T: Hopper's tensor cores want 64 rows on the left and take few
    columns on the right, so that way round a small batch wastes little.
    """
    m = tl.program_id(0) % tl.cdiv(M, BM) * BM + tl.arange(0, BM)
    n = tl.program_id(0) // tl.cdiv(M, BM) * BN + tl.arange(0, BN)
    part = tl.program_id(1)
    bias = 0.0 if BIAS is None else tl.load(BIAS + n, n < N)[None, :]
    _prefetch(NEXT, NEXT_BYTES)
    _wait(PDL, EARLY)  # before the loop: Triton would hoist the loads of x above a wait inside it

    total = tl.zeros((BN, BM), tl.float32)
    for i in range(STEPS):
        k = (part * STEPS + i) * BK + tl.arange(0, BK)[None, :]
        x = tl.load(X + m[:, None] * K + k, (m[:, None] < M) & (k < K), 0.0)
        w = tl.load(W + n[:, None] * K + k, (n[:, None] < N) & (k < K), 0.0)
        total = tl.dot(w, tl.trans(x), total)
    y = _activate(tl.trans(total) + bias, n[None, :], GELU, VALID)
    tl.store(Y + (part * M + m[:, None]) * N + n[None, :], y, (m[:, None] < M) & (n[None, :] < N))


def matmul(x: Tensor, layer: nn.Linear, then: nn.Linear | None = None, split: bool = False, gelu: str = "",
           valid: int | None = None) -> Tensor:
    """The layer's output (M, N). With `split`: parts (some, M, N) for `add_norm`, without the bias.

    A projection has too few output tiles to occupy the chip, so programs share each tile's sum.
    """
    (M, K), N, gpu = x.shape, layer.weight.size(0), hardware(x.device)
    bias = None if split else layer.bias
    BN, BK = 64, 128
    # The smallest tile at which all programs run at once. The head's tiles never fit, but it has
    # weights enough to keep memory busy. If there is no such tile, cuBLAS is faster.
    heights, room = ((16, 32, 64, 128), gpu.sms // 4) if split else ((16, 32, 64), gpu.sms)
    BM = next((h for h in heights if cdiv(M, h) * cdiv(N, BN) <= room or M <= h <= 32), None)
    if BM is None or x.dtype == torch.float32:
        if split and M <= 512 and K > N and K % 16 == 0:  # cuBLAS is short of tiles too: halve K
            return torch.bmm(x.view(M, 2, -1).transpose(0, 1), layer.weight.view(N, 2, -1).permute(1, 2, 0))
        y = _cublas(x, layer.weight, bias, gelu, valid)
        return y[None] if split else y
    tiles = cdiv(M, BM) * cdiv(N, BN)
    sharers = max(1, min(6, gpu.sms // tiles, K // 256)) if split else 1  # enough to fill the chip
    steps = cdiv(cdiv(K, BK), sharers)
    parts = cdiv(K, steps * BK)
    stages = 4 if tiles > gpu.sms else 7 if BM == 16 else 5  # tiles of K on their way from memory
    stages = min(stages, gpu.shared_bytes // ((BM + BN) * BK * 2))
    y = x.new_empty(parts, M, N)
    early = K > NARROW and N == 3 * K  # during a wide model's QKV, attention can fetch its keys
    _matmul[(tiles, parts)](x, layer.weight, bias, y, *_ahead(then, 4_000_000), M, N, K, BM, BN, BK, steps,
                            gelu, valid, gpu.pdl, early, num_stages=stages, launch_pdl=gpu.pdl)
    return y if split else y[0]


def _cublas(x: Tensor, w: Tensor, bias: Tensor | None, gelu: str, valid: int | None) -> Tensor:
    if gelu == "tanh" and bias is not None and x.is_cuda:  # the one GELU that cuBLAS can fuse
        return torch._addmm_activation(bias, x, w.T, use_gelu=True)
    y = F.linear(x, w, bias)
    if valid is not None:
        y[:, valid:] = -torch.inf
    return F.gelu(y, approximate="tanh" if gelu == "tanh" else "none") if gelu else y


@triton.jit
def _add_norm(X: Value, PARTS: Value, BIAS: Value, GAIN: Value, SHIFT: Value, Y: Value, C: constexpr,
              BC: constexpr, N_PARTS: constexpr, EPS: constexpr, PDL: constexpr) -> None:
    """x += the parts of a projection + its bias; y = norm(x). One program a row."""
    # Four channels a thread for both dtypes: otherwise values are reshuffled through shared memory.
    row, c = tl.program_id(0), tl.max_contiguous(tl.arange(0, BC), 4)
    gain = tl.load(GAIN + c, c < C)
    shift = 0.0 if SHIFT is None else tl.load(SHIFT + c, c < C)
    bias = 0.0 if BIAS is None else tl.load(BIAS + c, c < C, 0.0)
    _wait(PDL, True)

    x = tl.load(X + row * C + c, c < C, 0.0) + bias
    for i in tl.static_range(N_PARTS):
        x += tl.load(PARTS + (i * tl.num_programs(0) + row) * C + c, c < C, 0.0)
    y = _normalise(x, tl.sum(x, 0), tl.sum(x * x, 0), C, EPS)
    # Only after the sums, whose barrier follows every load: in a narrow row, threads share channels.
    tl.store(X + row * C + c, x, c < C)
    tl.store(Y + row * C + c, y * gain + shift, c < C)


def add_norm(x: Tensor, parts: Tensor | None, bias: Tensor | None, norm: LayerNorm) -> Tensor:
    (M, C), pdl = x.shape, hardware(x.device).pdl
    y = norm.weight.new_empty(M, C)
    _add_norm[(M,)](x, parts, bias, norm.weight, norm.bias, y, C, next_power_of_2(C),
                    0 if parts is None else len(parts), norm.eps, pdl,
                    num_warps=8 if M <= 256 else 4, launch_pdl=pdl)
    return y


@triton.jit
def _past(KEYS: Value, VALUES: Value, s: Value, pos: Value, D: constexpr, BD: constexpr) -> Value:
    """The keys and values in slots `s`, as far as they come before `pos`."""
    d = tl.arange(0, BD)[None, :]
    at, live = s[:, None] * D + d, (s[:, None] < pos) & (d < D)
    return (tl.load(KEYS + at, live, 0.0, eviction_policy="evict_first"),
            tl.load(VALUES + at, live, 0.0, eviction_policy="evict_first"))


@triton.jit
def _attend(QKV: Value, KEYS: Value, VALUES: Value, POS: Value, Y: Value, SHARED: Value, ARRIVED: Value,
            head_stride: Value, H: constexpr, D: constexpr, BD: constexpr, BS: constexpr,
            SPLITS: constexpr, PDL: constexpr, EARLY: constexpr) -> None:
    """Attention for one head of one new token, which it also writes to the cache.

    It reads the live slots only, BS at a time. Each of the BS lanes keeps a running softmax of its
    own (top score, total weight, weighted values), so the loop needs no barrier; lanes merge at the
    end. Up to SPLITS programs take turns at a long context, and the last to finish merges them.
    """
    head, split = tl.program_id(0), tl.program_id(1)  # head counts on through the rows
    pos = tl.load(POS + head // H).to(tl.int32)
    busy = tl.minimum(tl.maximum(tl.cdiv(pos, BS), 1), SPLITS)
    if split >= busy:
        return
    KEYS += head.to(tl.int64) * head_stride
    VALUES += head.to(tl.int64) * head_stride
    lane, d = tl.arange(0, BS), tl.arange(0, BD)[None, :]
    k, v = _past(KEYS, VALUES, split * BS + lane, pos, D, BD)
    _wait(PDL, EARLY)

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


def attend(qkv: Tensor, cache: Tensor, pos: Tensor, arrived: Tensor) -> Tensor:
    (_, B, H, _, D), gpu = cache.shape, hardware(qkv.device)
    BD = next_power_of_2(D)
    # Few heads get large programs, which finish in one turn. Many get small ones, which pack well.
    sizes = ((1, 128, 8), (2, 64, 4), (6.5, 32, 2), (12, 16, 2))  # heads a multiprocessor, BS, warps
    BS, warps = next(((s, w) for crowd, s, w in sizes if B * H <= crowd * gpu.sms), (8, 1))
    splits = next((s for s in (8, 4, 2) if s * B * H <= gpu.sms), 1)
    y = qkv.new_empty(B, H * D)
    shared = qkv.new_empty(B * H, splits, 2, BD, dtype=torch.float32) if splits > 1 else None
    _attend[(B * H, splits)](qkv, cache[0], cache[1], pos, y, shared, arrived, cache.stride(2), H,
                             D, BD, BS * 64 // max(BD, 64), splits, PDL=gpu.pdl,
                             EARLY=B > 2 or H * D > NARROW, num_warps=warps, launch_pdl=gpu.pdl)
    return y


def _layers(model: GPT) -> Iterator[tuple[Block, nn.Linear | None]]:
    """Each block, with the first linear layer of the block after it."""
    blocks = list(model.transformer.h)
    return zip(blocks, [block.attn.c_attn for block in blocks[1:]] + [None], strict=True)


def _blocks(model: GPT, idx: Tensor, pos: Tensor | None, cache: Cache | None) -> Tensor:
    """Seven kernels a layer, for any number of tokens. With `pos` it decodes, else it prefills."""
    x, arrived = embed(model, idx, pos)
    parts = bias = None
    for i, (block, following) in enumerate(_layers(model)):
        attn, mlp = block.attn, block.mlp
        qkv = matmul(add_norm(x, parts, bias, block.ln_1), attn.c_attn, attn.c_proj)
        if pos is not None and cache:
            y = attend(qkv, cache[i], pos, arrived)
        else:  # with many queries, torch's flash attention is the right kernel
            y = attn.attend(qkv.view(*idx.shape, -1), cache[i] if cache else None).flatten(0, 1)
        parts = matmul(y.contiguous(), attn.c_proj, mlp.c_fc, split=True)
        y = add_norm(x, parts, attn.c_proj.bias, block.ln_2)
        y = matmul(y, mlp.c_fc, mlp.c_proj, gelu=model.config.gelu)
        parts, bias = matmul(y, mlp.c_proj, following, split=True), mlp.c_proj.bias
    return add_norm(x, parts, bias, model.transformer.ln_f)


def prefill(model: GPT, idx: Tensor, pos: Tensor, cache: Cache | None) -> Tensor:
    """As `GPT.prefill`."""
    y = _blocks(model, idx, None, cache).view(*idx.shape, -1)
    last = y[torch.arange(len(idx), device=idx.device), pos]
    return matmul(last, model.lm_head, valid=model.config.n_tokens)


def decode(model: GPT, idx: Tensor, pos: Tensor, cache: Cache) -> Tensor:
    """As `GPT.decode`. The smallest batches take five kernels a layer."""
    if len(idx) > max(1, 2048 // model.config.n_embd):  # `matvec` reads the weights again for each row
        return matmul(_blocks(model, idx, pos, cache), model.lm_head, valid=model.config.n_tokens)
    x, arrived = embed(model, idx, pos)
    for (block, following), kv in zip(_layers(model), cache, strict=True):
        attn, mlp = block.attn, block.mlp
        qkv = matvec(x, attn.c_attn, norm=block.ln_1)
        y = attend(qkv, kv, pos, arrived)
        matvec(y, attn.c_proj, mlp.c_fc, add_to=x)
        y = matvec(x, mlp.c_fc, norm=block.ln_2, gelu=model.config.gelu)
        matvec(y, mlp.c_proj, following, add_to=x)
    return matvec(x, model.lm_head, norm=model.transformer.ln_f, valid=model.config.n_tokens)
