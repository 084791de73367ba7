"""The layers of a model on a CPU, whose matrices may be float16 where its activations are float32.

An optimizer would turn such a matrix into NaN. So a pass that records gradients widens them all.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogpt_inference.common import dtype_of

WIDE = 512  # on a narrower matrix, oneDNN gains nothing
ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
    suits = x.is_cpu and x.dtype == weight.dtype == torch.float32 and min(weight.shape) >= WIDE
    if ONEDNN and inference and suits:
        return _onednn_matmul(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype == torch.float16 and x.dtype == torch.float32:
            weight = weight.float()
        return linear(x, weight, self.bias)


class Embedding(nn.Embedding):
    """wte, whose matrix is also the head's."""

    like: Tensor  # a buffer, which has the dtype of the activations even after `model.to`
    matrices: Sequence[Tensor] = ()  # of the whole model: those that were stored in float16

    def forward(self, idx: Tensor) -> Tensor:
        if self.matrices and torch.is_grad_enabled():  # every pass begins here
            for matrix in self.matrices:
                matrix.data = matrix.data.to(self.like.dtype)
            self.matrices = ()
        return super().forward(idx).to(self.like.dtype)


def _onednn_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On x86 it is up to twice as fast as torch's default.

    oneDNN compiles and keeps code for every shape, so the rows are rounded up to one of few sizes.
    """
    rows = x.reshape(-1, x.size(-1))
    n = len(rows)
    multiple = 2 ** max(0, n.bit_length() - 3)  # four sizes between two powers of two
    if n % multiple:
        rows = F.pad(rows, (0, 0, 0, -n % multiple))
    y = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return y[:n].view(*x.shape[:-1], len(weight))


def use_cpu_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


def use_cpu_layers(model: Any) -> None:
    use_cpu_linears(model)
    if type(wte := model.transformer.wte) is nn.Embedding:
        wte.__class__ = Embedding
        wte.register_buffer("like", torch.zeros((), dtype=dtype_of(model)), persistent=False)
    wte.matrices = [p for p in model.parameters() if p.dtype != dtype_of(model)]
