"""The linear layer of a model on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDE = 512  # on a narrower matrix, oneDNN gains nothing


class Linear(nn.Linear):
    """nn.Linear for torch's own pass on a CPU. Its weight may be float16 where `x` is float32."""

    onednn = (
        torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
    )

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype == torch.float16 and x.dtype == torch.float32:
            weight = weight.float()
        inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
        suits = x.is_cpu and x.dtype == weight.dtype == torch.float32 and min(weight.shape) >= WIDE
        if self.onednn and inference and suits:
            return _onednn_matmul(x, weight, self.bias)
        return F.linear(x, weight, self.bias)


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


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = Linear
