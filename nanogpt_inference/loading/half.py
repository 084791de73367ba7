"""A model's weights on a CPU, where a step is limited by reading them."""

import os
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogpt_inference.model import GPT, device_of, dtype_of
from nanogpt_inference.old_names import moved_out_of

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


@torch.inference_mode(False)
def use_half_weights(model: GPT, store: bool = True) -> None:
    """Round a CPU model's matrices to float16. One that float16 cannot hold stays as it is.

    Only the fused engine reads float16 quickly. For another, `store` is False: the matrices get
    the same values, so that a seed gives the same text, and stay in float32 tensors.
    """
    if device_of(model).type != "cpu" or dtype_of(model) != torch.float32:
        return
    use_onednn(model)
    for layer in matrices(model):
        weight = layer.weight
        if weight.dtype == torch.float32 and fits_float16(weight.data):
            if store:
                weight.data = weight.data.half()
            else:
                for rows in weight.data.split(256):  # in pieces that stay in the CPU's cache
                    rows.copy_(rows.half())


def fits_float16(matrix: Tensor) -> bool:
    low, high = matrix.aminmax()
    size = max(-low.item(), high.item())
    return 1e-3 < size < torch.finfo(torch.float16).max  # below that, its values are too coarse


@cache
def use_one_thread_after_a_fork() -> None:
    """A forked process has none of OpenMP's threads, and would wait for them for ever.

    torch's own DataLoader does the same in its workers.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def matrices(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def remarks(model: GPT) -> list[str]:
    """For a command's last line: how a CPU model's matrices are stored."""
    if device_of(model).type != "cpu" or dtype_of(model) != torch.float32:
        return []
    if model.int8:
        return ["int8 weights"]
    layers = matrices(model)
    half = sum(layer.weight.dtype == torch.float16 for layer in layers)
    if half == 0:
        return ["float32 weights"]
    share = "" if half == len(layers) else f" in {half} of {len(layers)} matrices"
    return [f"float16 weights{share}"]


__getattr__ = partial(moved_out_of, "cpu")
