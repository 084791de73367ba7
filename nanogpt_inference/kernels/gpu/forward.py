"""GPT-2's forward pass in fused kernels.

A captured torch step is about 150 small kernels, and each spends longer starting and draining than
working. Three things remove that:

* Fusion. Biases, GELU, norms, residuals and the cache write ride along with a neighbour.
* Dependent launch (Hopper and later). A kernel starts while the one before it still runs, fetches
  what cannot change (weights, past keys and values), and only then waits for its input.
* Prefetching (Hopper too). Memory idles between kernels, so some kernels ask the L2 cache for the
  weights of a later one.

The residual stream `x` is float32, and the rest is in the model's dtype. But GPT-2's logits lie
near -100, where 16 bits are coarse. So they are written in float32, or else shifted to near 0.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
from torch import Tensor, nn

from nanogpt_inference.common import device_of, dtype_of
from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.decode_attention import Step, attend
from nanogpt_inference.kernels.gpu.matmul import matmul
from nanogpt_inference.kernels.gpu.packed_attention import attend_packed
from nanogpt_inference.kernels.gpu.residual import add_norm, embed
from nanogpt_inference.model import GPT, Block, Cache

if TYPE_CHECKING:
    from nanogpt_inference.backends.packed import Prefixes


class Pending(NamedTuple):
    """What a block has still to add to x. The next norm adds it, which saves a kernel."""

    parts: Tensor | None = None  # of a matmul whose sum several programs shared
    bias: Tensor | None = None


def decode(
    model: GPT,
    twin: GPT | None,
    idx: Tensor,
    pos: Tensor,
    cache: Cache,
    prefixes: "Prefixes | None" = None,
    order: Tensor | None = None,
    text_row: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """As `GPT.decode`: seven kernels a layer, or five for the smallest batches.

    A step with few rows reads the weights of the model's int8 `twin`, if it has one.
    `Step` explains `prefixes`, `order` and `text_row`.

    With a `shift` (C,), the logits are those of a head that has it added to every row. That
    moves all of a token's logits by the same number, which changes no probability.
    """
    plan = _plan(model, len(idx))
    if twin and (int8_plan := tiles.int8_plan(len(idx), _width(model))):
        model, plan = twin, int8_plan
    slot = pos - prefixes.length if prefixes else pos
    x, arrived = embed(model, idx, pos)
    step = Step(slot, arrived, order, prefixes, text_row)
    pending = Pending()
    for layer, (block, next_qkv) in enumerate(_blocks(model)):
        qkv = _before_attention(x, pending, block, plan)
        y = attend(qkv, cache, layer, step, plan.attention, prefetch=block.mlp.c_fc)
        pending = _after_attention(x, y, block, plan, prefetch=next_qkv)
    centre = _to_add_to_each_row(model.lm_head, shift)
    offset = None if centre is None else x.new_empty(len(x))
    y = add_norm(x, *pending, model.transformer.ln_f, centre=centre, offset=offset)
    return head(model, y, plan, offset, torch.float32 if shift is None else y.dtype)


def _to_add_to_each_row(lm_head: nn.Linear, shift: Tensor | None) -> Tensor | None:
    """An int8 head is stored without its mean row, its centre. So it is shifted already."""
    centre = getattr(lm_head, "centre", None)
    if centre is None:
        return shift
    return centre if shift is None else None


def _before_attention(x: Tensor, pending: Pending, block: Block, plan: tiles.Plan) -> Tensor:
    """Add what is pending to x, and return this block's queries, keys and values."""
    attn = block.attn
    if plan.folded:  # then nothing is ever pending
        return matmul(x, attn.c_attn, plan.qkv, norm=block.ln_1, prefetch=attn.c_proj)
    y = add_norm(x, *pending, block.ln_1, plan.ln_1, prefetch=attn.c_attn)
    return matmul(y, attn.c_attn, plan.qkv, prefetch=attn.c_proj)


def _after_attention(
    x: Tensor, y: Tensor, block: Block, plan: tiles.Plan, prefetch: nn.Linear
) -> Pending:
    """Project attention's output `y`, add it to x, and run the MLP."""
    attn, mlp = block.attn, block.mlp
    gelu = mlp.config.gelu
    if plan.folded:
        matmul(y, attn.c_proj, plan.projection, add_to=x, prefetch=mlp.c_fc)
        y = matmul(x, mlp.c_fc, plan.mlp_in, norm=block.ln_2, gelu=gelu, prefetch=mlp.c_proj)
        matmul(y, mlp.c_proj, plan.mlp_out, add_to=x, prefetch=prefetch)
        return Pending()
    if plan is tiles.ALL_CUBLAS:
        # For so many rows, it pays to write x only once. So the MLP's output is added to
        # attention's, and the next block's norm adds their sum to x.
        update = matmul(y, attn.c_proj, plan.projection)
        y = add_norm(x, update[None], None, block.ln_2, store=False)
        y = matmul(y, mlp.c_fc, plan.mlp_in, gelu=gelu)
        return Pending(update.addmm_(y, mlp.c_proj.weight.T)[None], mlp.c_proj.bias)
    parts = matmul(y, attn.c_proj, plan.projection, split=True, prefetch=mlp.c_fc)
    y = add_norm(x, parts, attn.c_proj.bias, block.ln_2, plan.ln_2, prefetch=mlp.c_fc)
    y = matmul(y, mlp.c_fc, plan.mlp_in, gelu=gelu, prefetch=mlp.c_proj)
    parts = matmul(y, mlp.c_proj, plan.mlp_out, split=True, prefetch=prefetch)
    return Pending(parts, mlp.c_proj.bias)


def extend(
    model: GPT,
    idx: Tensor,
    pos: Tensor,
    row: Tensor,
    cache: Cache | None,
    wanted: Tensor | None = None,
    prefixes: Sequence["Prefixes"] = (),
    slot: Tensor | None = None,
) -> Tensor | None:
    """Run texts that lie end to end, as in `Packed`. Return the `wanted` tokens' hidden states."""
    config = model.config
    x, _ = embed(model, idx, pos)
    few = cache and len(x) <= 128  # more tiles would be more to compile
    plan = _plan(model, len(x), vectors=False) if few else tiles.ALL_CUBLAS
    pending = Pending()
    for layer, (block, next_qkv) in enumerate(_blocks(model)):
        qkv = _before_attention(x, pending, block, plan)
        kv = cache[layer] if cache else None
        y = attend_packed(qkv, config.n_head, row, pos, kv, prefixes, slot, layer)
        if layer == config.n_layer - 1:  # the cache is full, so only the wanted tokens go on
            if wanted is None:
                return None
            if len(wanted) < len(x):
                x, y = x[wanted], y[wanted]
        pending = _after_attention(x, y, block, plan, prefetch=next_qkv)
    return add_norm(x, *pending, model.transformer.ln_f, store=False)


def head(
    model: GPT,
    hidden: Tensor,
    plan: tiles.Plan | None = None,
    offset: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    tile = (plan or _plan(model, len(hidden))).head
    if tile is tiles.CUBLAS and hidden.itemsize == 2:
        tile = tiles.HEAD  # cuBLAS is slow on rows of 50,257, and would find no maxima
    V = model.config.unpadded_vocab_size
    return matmul(hidden, model.lm_head, tile, valid=V, offset=offset, dtype=dtype)


def _blocks(model: GPT) -> Iterator[tuple[Block, nn.Linear]]:
    """Each block, with the linear layer that comes after it."""
    blocks = list(model.transformer.h)
    return zip(blocks, [block.attn.c_attn for block in blocks[1:]] + [model.lm_head], strict=True)


def _plan(model: GPT, rows: int, vectors: bool = True) -> tiles.Plan:
    return tiles.plan(rows, _width(model), dtype_of(model).itemsize == 2, vectors)


def _width(model: GPT) -> int:
    return max(model.config.n_embd, (model.config.n_inner or 0) // 4)


def obstacle(model: GPT) -> str | None:
    """Why these kernels cannot run this model on its GPU, if they cannot."""
    c = model.config
    if torch.version.hip or torch.cuda.get_device_capability(device_of(model)) < (8, 0):
        return "needs an NVIDIA GPU from Ampere on"
    if dtype_of(model) == torch.float64:
        return "does not compute in float64"
    if c.n_embd // c.n_head > 256 or c.n_embd > 8192 or c.vocab_size > 131072:
        return "serves heads up to 256 wide, n_embd up to 8,192 and 131,072 token ids"
    triton.runtime.driver.active.get_current_target()  # raises if Triton finds no C compiler
    return None
