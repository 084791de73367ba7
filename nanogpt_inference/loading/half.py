"""A model's weights on a CPU, where a step is limited by reading them."""

import os
from functools import cache, partial

import torch
from torch import Tensor, nn

from nanogpt_inference.backends.linear import use_cpu_layers
from nanogpt_inference.common import device_of, dtype_of
from nanogpt_inference.fork import Fork
from nanogpt_inference.model import GPT


def _computes_in_float32_on_a_cpu(model: GPT) -> bool:
    return device_of(model).type == "cpu" and dtype_of(model) == torch.float32


@torch.inference_mode(False)
def use_half_weights(model: GPT, store: bool = True) -> None:
    """Round a CPU model's matrices to float16. One that float16 cannot hold stays as it is.

    Without `store`, a matrix that is float32 gets the same values, and stays where it is.
    """
    if isinstance(model, Fork) or not _computes_in_float32_on_a_cpu(model):
        return
    for layer in matrices(model):
        weight = layer.weight
        if weight.dtype == torch.float32 and fits_float16(weight.data):
            if store:
                weight.data = weight.data.half()
            else:
                for rows in weight.data.split(256):  # in pieces that stay in the CPU's cache
                    rows.copy_(rows.half())
    use_cpu_layers(model)


@torch.inference_mode(False)
def widen(model: GPT) -> None:
    """Store a float32 model's float16 matrices in float32. Only fused reads float16 quickly."""
    if dtype_of(model) == torch.float32:
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.dtype == torch.float16:
                tensor.data = tensor.data.float()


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


def remarks(model: GPT, dtype: str) -> list[str]:
    """For a command's last line: how a CPU model's matrices are stored."""
    if not _computes_in_float32_on_a_cpu(model):
        return []
    if dtype == "int8":
        return ["int8 weights"]
    layers = matrices(model)
    half = sum(layer.weight.dtype == torch.float16 for layer in layers)
    if half == 0:
        return ["float32 weights"]
    share = "" if half == len(layers) else f" in {half} of {len(layers)} matrices"
    return [f"float16 weights{share}"]
