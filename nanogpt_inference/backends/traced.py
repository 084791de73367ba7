"""The back end for a traced model: tracing.py's step, with attention through our KV cache."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nanogpt_inference.backends import padding
from nanogpt_inference.backends.packed import Packed
from nanogpt_inference.backends.policy import PREFILL_TOKENS
from nanogpt_inference.backends.pytorch import PackedBackend, SamplerKernel
from nanogpt_inference.backends.rows import Rows
from nanogpt_inference.backends.tracing import Trace
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.common import generating
from nanogpt_inference.model import GPT, Engine


class TracedBackend(PackedBackend):
    """Scoring needs no cache, and so stays with the model's own `forward`."""

    def __init__(
        self,
        model: GPT,
        trace: Trace,
        engine: Engine,
        sampler: SamplerKernel | None = None,
        compile: bool = False,
        gpu_kernels: bool = False,
    ) -> None:
        """With `gpu_kernels`, the fused engine's attention serves each layer that has no mask."""
        super().__init__(model, engine, sampler)
        self.trace = trace
        self.cache_spec = trace.cache_spec
        self.decode_step = torch.compile(trace.step) if compile else trace.step
        self.gpu_kernels = gpu_kernels and trace.cache_spec.slot_size <= 256
        if compile:
            self.policy = self.policy.with_one_shape(model.config.block_size)
        if self.gpu_kernels and not any(trace.masks.values()):
            from nanogpt_inference.kernels.gpu.tiles import SHORT

            self.policy = self.policy._replace(cache_widths=(SHORT, model.config.block_size))

    def decode(self, rows: Rows, cache: Tensor) -> Tensor:
        """The fused sampler would copy logits that are cut off, so it gets the padding too."""
        if not self.kernel:
            return super().decode(rows, cache)
        logits = self._step(rows.last, rows.pos, cache)[:, : self.model.config.vocab_size]
        logits[:, self.vocab_size :] = -torch.inf
        return logits

    def decode_at(self, idx: Tensor, pos: Tensor, cache: Tensor) -> Tensor:
        return self._step(idx, pos, cache)[:, : self.vocab_size]

    def _step(self, idx: Tensor, pos: Tensor, cache: Tensor) -> Tensor:
        arrived = None
        if self.gpu_kernels:
            arrived = idx.new_zeros(len(idx), self.cache_spec.heads, dtype=torch.int32)
        attend = partial(_attend_to_the_cache, cache, pos, arrived)
        return self.decode_step(idx.view(1, -1), pos, attend, None)[0][:, 0]

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        if tokens.cached.any():
            return super().extend(tokens, cache, wanted)
        run = self.trace.prefill if wanted is None else self.trace.step
        attend = partial(self._attend_within_texts, tokens, cache)
        with generating(self.device):
            result = run(tokens.ids[None], tokens.pos, attend, wanted)
        return None if wanted is None else result[0][:, 0, : self.vocab_size]

    def _attend_within_texts(
        self, tokens: Packed, cache: Tensor | None, layer: int, qkv: Tensor, bias: Tensor | None
    ) -> Tensor:
        N, _, H, D = qkv.shape
        kv = None if cache is None else cache[layer]
        if self.gpu_kernels and bias is None:
            from nanogpt_inference.kernels.gpu.packed_attention import attend_packed

            return attend_packed(qkv.view(N, -1), H, tokens.row, tokens.pos, kv).view(N, H, D)
        if kv is not None:
            kv[:, tokens.row, :, tokens.pos] = qkv[:, 1:]
        lengths = tokens.lengths
        if lengths.min() == lengths.max():  # as in `recompute`, which a graph may hold
            return _attend_causally(qkv.view(len(lengths), -1, 3, H, D), bias).reshape(N, H, D)

        y = qkv.new_empty(N + 1, H, D)  # the last is for the padding's results
        for texts in padding.groups(lengths, PREFILL_TOKENS, self.device):
            width = lengths[texts[0]]
            numbers = self._numbers(tokens, texts, width)
            is_padding = put(np.arange(width) >= lengths[texts, None], self.device)
            y[numbers.masked_fill(is_padding, N)] = _attend_causally(qkv[numbers], bias)
        return y[:N]


def _attend_causally(qkv: Tensor, bias: Tensor | None) -> Tensor:
    """(B, T, 3, H, D) -> (B, T, H, D)"""
    T = qkv.size(1)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    mask = None if bias is None else bias[None, :, :T, :T]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=bias is None).transpose(1, 2)


def _attend_to_the_cache(
    cache: Tensor, pos: Tensor, arrived: Tensor | None, layer: int, qkv: Tensor, bias: Tensor | None
) -> Tensor:
    attention = _opaque_attention if torch.compiler.is_compiling() else _decode_attention
    return attention(qkv, cache, layer, pos, bias, arrived)


def _decode_attention(
    qkv: Tensor, cache: Tensor, layer: int, pos: Tensor, bias: Tensor | None, arrived: Tensor | None
) -> Tensor:
    """One token a row: (B, 3, H, D) -> (B, H, D). `arrived` is given for the GPU's kernel."""
    B, _, H, D = qkv.shape
    kv = cache[layer]
    if arrived is not None and bias is None:
        from nanogpt_inference.kernels.gpu.decode_attention import Step, attend

        return attend(qkv.view(B, -1), [kv], 0, Step(pos, arrived)).view(B, H, D)
    new = qkv.transpose(0, 1).unsqueeze(3)  # (3, B, H, 1, D)
    kv.scatter_(3, pos.view(B, 1, 1, 1).expand(2, B, H, 1, D), new[1:])
    S = kv.size(3)
    if bias is None:
        mask = torch.arange(S, device=pos.device) <= pos.view(B, 1, 1, 1)
    else:
        mask = bias[:, pos, None, :S].transpose(0, 1)  # (B, H or 1, 1, S)
    return F.scaled_dot_product_attention(new[0], kv[0], kv[1], mask).reshape(B, H, D).contiguous()


# torch.compile leaves an operator as it is. We do not declare that ours writes to the cache:
# nothing else reads that, and the compiler might copy it.
_opaque_attention = torch.library.custom_op("nanogpt::attend", _decode_attention, mutates_args=())
_opaque_attention.register_fake(lambda qkv, *_: qkv.new_empty(qkv[:, 0].shape))
