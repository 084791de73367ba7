"""Step 5, fused kernels."""

import torch
import triton

from nanogpt_inference.kernels import tiles
from nanogpt_inference.kernels.attention import attend, attend_packed
from nanogpt_inference.kernels.launch import compile_together
from nanogpt_inference.kernels.products import product
from nanogpt_inference.kernels.rows import add_norm, embed


def obstacle(model):
    c = model.config
    if torch.version.hip or torch.cuda.get_device_capability(model.lm_head.weight.device) < (8, 0):
        return "needs an NVIDIA GPU from Ampere on"
    if c.n_embd // c.n_head > 256 or c.n_embd > 8192 or c.vocab_size > 131072:
        return "serves heads up to 256 wide, n_embd up to 8,192 and 131,072 token ids"
    if model.training and c.dropout:
        return "has no dropout: call model.eval()"
    triton.runtime.driver.active.get_current_target()  # raises if Triton finds no C compiler
    return None


def _blocks(model, x, plan, attention, cache=None, pos=None, until_cached=False):
    blocks, parts, bias = list(model.transformer.h), None, None
    for i, block in enumerate(blocks):
        attn, mlp = block.attn, block.mlp
        layers = dict(qkv=attn.c_attn, proj=attn.c_proj, fc=mlp.c_fc, out=mlp.c_proj, head=model.lm_head,
                      next=blocks[i + 1].attn.c_attn if i + 1 < len(blocks) else model.lm_head)

        def ahead(role):
            found = []
            for name, start, size in plan.get(role + ">", ()):
                start += size * (len(blocks) - 1 - i) if name == "head" else 0
                w = layers[name].weight.view(-1)[int(start * 5e5) // 64 * 64 :][: int(size * 5e5)]
                found += [w] * (len(w) > 0)
            return found

        def into(role, norm, which, **kw):
            if plan[role].fold and parts is None:
                return product(x, layers[role], plan[role], ahead(role), norm=norm, **kw)
            past, j = plan.get("kv" + which), i + (which == "2")
            past = (cache[j], pos, *past) if past and j < len(blocks) else None
            y = add_norm(x, parts, bias, norm, ahead("norm" + which), past, plan["norm_warps"])
            return product(y, layers[role], plan[role], ahead(role), **kw)

        def back(role, y):
            if plan[role].fold:
                product(y, layers[role], plan[role], ahead(role), add_to=x)
                return None, None
            return product(y, layers[role], plan[role], ahead(role), split=True), layers[role].bias

        y = attention(i, into("qkv", block.ln_1, "1"), ahead("attn"))
        if until_cached and i + 1 == len(blocks):
            break
        parts, bias = back("proj", y)
        parts, bias = back("out", into("fc", block.ln_2, "2", gelu=model.config.gelu))
    return parts, bias


def packed(model, idx, slot, pos, cache, wanted=None):
    x, _ = embed(model, idx, pos)
    H = model.config.n_head
    parts, bias = _blocks(model, x, tiles.PREFILL, lambda i, qkv, _: attend_packed(qkv, H, slot, pos, cache[i] if cache else None), until_cached=wanted is None)
    if wanted is not None:
        return add_norm(x[wanted], parts[:, wanted], bias, model.transformer.ln_f, warps=4)


def prefill(model, idx, pos, cache):
    B, T = idx.shape
    every = torch.arange(B * T, device=idx.device)
    y = packed(model, idx, every // T, every % T, cache, every[::T] + pos)
    return product(y, model.lm_head, tiles.PREFILL["head"], valid=model.config.n_tokens)


def decode(model, idx, pos, cache):
    plan = tiles.decode(len(idx), model.config, cache[0].element_size() == 2, tiles.hardware(idx.device))
    x, arrived = embed(model, idx, pos)
    parts, bias = _blocks(model, x, plan, lambda i, qkv, ahead: attend(qkv, cache[i], pos, arrived, ahead, plan["attn"]), cache, pos)
    ln_f, valid = model.transformer.ln_f, model.config.n_tokens
    if plan["head"].fold and parts is None:
        return product(x, model.lm_head, plan["head"], norm=ln_f, valid=valid)
    return product(add_norm(x, parts, bias, ln_f, warps=plan["norm_warps"]), model.lm_head, plan["head"], valid=valid)


prefill.packed = packed
decode.compile_together = compile_together
