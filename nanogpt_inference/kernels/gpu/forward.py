"""GPT-2's forward pass in fused kernels.

A captured torch step is about 150 small kernels, and each spends longer starting and draining than
working. Three things remove that:

* Fusion. Biases, GELU, norms, residuals and the cache write ride along with a neighbour.
* Dependent launch (Hopper and later). A kernel prefixes while the one before it still runs, fetches
  what cannot change (weights, past keys and values), and only then waits for its input.
* Prefetching (Hopper too). Memory idles between kernels, so some kernels ask the L2 cache for the
  weights of a later one.

The residual stream `x` is float32, and the rest is in the model's dtype.
"""

from collections.abc import Iterator

import torch
import triton
from torch import Tensor, nn

from nanogpt_inference.backends.operands import Sharing
from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.decode_attention import attend
from nanogpt_inference.kernels.gpu.matmul import matmul
from nanogpt_inference.kernels.gpu.packed_attention import attend_packed
from nanogpt_inference.kernels.gpu.residual import add_norm, embed
from nanogpt_inference.model import GPT, Block, Cache, device_of, dtype_of


def decode(
    model: GPT,
    idx: Tensor,
    pos: Tensor,
    cache: Cache,
    sharing: Sharing | None = None,
    order: Tensor | None = None,
) -> Tensor:
    """As `GPT.decode`: seven kernels a layer, or five for the smallest batches."""
    model, plan = _form_and_plan(model, len(idx))
    c, ln_f = model.config, model.transformer.ln_f
    x, arrived = embed(model, idx, pos)
    parts = bias = None
    for i, (block, following) in enumerate(_layers(model)):
        attn, mlp = block.attn, block.mlp
        if plan.folded:
            qkv = matmul(x, attn.c_attn, plan.qkv, attn.c_proj, norm=block.ln_1)
            y = attend(qkv, cache[i], pos, arrived, plan.attention, mlp.c_fc, sharing, i, order)
            matmul(y, attn.c_proj, plan.projection, mlp.c_fc, add_to=x)
            y = matmul(x, mlp.c_fc, plan.mlp_in, mlp.c_proj, norm=block.ln_2, gelu=c.gelu)
            matmul(y, mlp.c_proj, plan.mlp_out, following, add_to=x)
        else:
            qkv = _before_attention(x, parts, bias, block, plan)
            y = attend(qkv, cache[i], pos, arrived, plan.attention, mlp.c_fc, sharing, i, order)
            parts, bias = _after_attention(x, y, block, following, plan), mlp.c_proj.bias
    return matmul(add_norm(x, parts, bias, ln_f), model.lm_head, plan.head, valid=c.n_tokens)


def _form_and_plan(model: GPT, rows: int) -> tuple[GPT, tiles.Plan]:
    """An int8 model has its weights in two forms. A step with few rows reads the 8-bit one."""
    if model.int8 and (plan := tiles.int8_plan(rows, _width(model))):
        return model.int8, plan
    return model, _plan(model, rows)


def _width(model: GPT) -> int:
    return max(model.config.n_embd, (model.config.n_inner or 0) // 4)


def _plan(model: GPT, rows: int, vectors: bool = True) -> tiles.Plan:
    return tiles.plan(rows, _width(model), dtype_of(model).itemsize == 2, vectors)


def _before_attention(
    x: Tensor, parts: Tensor | None, bias: Tensor | None, block: Block, plan: tiles.Plan
) -> Tensor:
    """Add the last block's parts and bias to x, and return this block's QKV."""
    y = add_norm(x, parts, bias, block.ln_1, plan.ln_1, block.attn.c_attn)
    return matmul(y, block.attn.c_attn, plan.qkv, block.attn.c_proj)


def _after_attention(
    x: Tensor, y: Tensor, block: Block, following: nn.Linear, plan: tiles.Plan
) -> Tensor:
    """Add attention's output `y` to x, and return the parts of the MLP's."""
    attn, mlp = block.attn, block.mlp
    parts = matmul(y, attn.c_proj, plan.projection, mlp.c_fc, split=True)
    y = add_norm(x, parts, attn.c_proj.bias, block.ln_2, plan.ln_2, mlp.c_fc)
    y = matmul(y, mlp.c_fc, plan.mlp_in, mlp.c_proj, gelu=mlp.config.gelu)
    return matmul(y, mlp.c_proj, plan.mlp_out, following, split=True)


def _layers(model: GPT) -> Iterator[tuple[Block, nn.Linear]]:
    """Each block, with the linear layer that comes after it."""
    blocks = list(model.transformer.h)
    return zip(blocks, [block.attn.c_attn for block in blocks[1:]] + [model.lm_head], strict=True)


def packed(
    model: GPT,
    idx: Tensor,
    row: Tensor | None,
    pos: Tensor,
    cache: Cache | None,
    wanted: Tensor | None = None,
    sharing: Sharing | None = None,
) -> Tensor | None:
    """Run texts that lie end to end. Each token has its position, and its cache row in `row`.

    Returns the head's input for the tokens numbered `wanted`. Only those finish the last block.
    """
    c, (x, _) = model.config, embed(model, idx, pos)
    few = cache and len(x) <= 128  # more tiles would be more to compile
    plan = _plan(model, len(x), vectors=False) if few else tiles.ALL_CUBLAS
    parts = bias = None
    for i, (block, following) in enumerate(_layers(model)):
        qkv = _before_attention(x, parts, bias, block, plan)
        y = attend_packed(qkv, c.n_head, row, pos, cache[i] if cache else None, sharing, i)
        if i == c.n_layer - 1:
            if wanted is None or len(wanted) == 0:
                return None
            x, y = x[wanted], y[wanted]
        parts, bias = _after_attention(x, y, block, following, plan), block.mlp.c_proj.bias
    return add_norm(x, parts, bias, model.transformer.ln_f)


def prefill(model: GPT, idx: Tensor, pos: Tensor, cache: Cache | None) -> Tensor:
    """As `GPT.prefill`."""
    every, T = torch.arange(idx.numel(), device=idx.device), idx.size(1)
    y = packed(model, idx, every // T, every % T, cache, wanted=every[::T] + pos)
    assert y is not None
    return matmul(y, model.lm_head, tiles.CUBLAS, valid=model.config.n_tokens)


def obstacle(model: GPT) -> str | None:
    """Why these kernels cannot run this model on its GPU, if they cannot."""
    c = model.config
    if torch.version.hip or torch.cuda.get_device_capability(device_of(model)) < (8, 0):
        return "needs an NVIDIA GPU from Ampere on"
    if c.n_embd // c.n_head > 256 or c.n_embd > 8192 or c.vocab_size > 131072:
        return "serves heads up to 256 wide, n_embd up to 8,192 and 131,072 token ids"
    triton.runtime.driver.active.get_current_target()  # raises if Triton finds no C compiler
    return None
