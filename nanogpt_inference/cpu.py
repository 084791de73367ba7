"""Faster products for inference on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Linear(nn.Linear):
    """On x86 CPUs, inference takes oneDNN's product: with few rows it beats torch's default."""

    onednn = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()

    def forward(self, x: Tensor) -> Tensor:
        inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if self.onednn and inference and x.is_cpu and x.dtype == self.weight.dtype == torch.float32:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return F.linear(x, self.weight, self.bias)


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = Linear
