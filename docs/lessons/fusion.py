"""Kernel fusion: do the work of several kernels in one.

A kernel costs a GPU some microseconds to start and finish, however little it does. It also writes
its result to memory, for the next one to read back. In a decode step the kernels are small, so
those costs are most of the time.

The MLP begins with three kernels: a layer norm, a matmul with its bias, and GELU. We make them one.
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the clone

from nanogpt_inference import load
from nanogpt_inference.model import Block

GPU = torch.cuda.is_available()
TRITON = find_spec("triton") is not None
OUTPUTS = 8  # that each program of the kernel computes


def unfused(x: Tensor, block: Block) -> Tensor:
    """As model.py does it, for one token: (1, C) -> (1, 4C)."""
    x = block.ln_2(x)
    x = block.mlp.c_fc(x)
    return F.gelu(x, approximate="tanh")


if TRITON:
    if not GPU:
        os.environ["TRITON_INTERPRET"] = "1"  # run kernels in numpy, one program after another
        np.seterr(over="ignore")  # as a GPU does: sigmoid makes 0 of an exp that is infinite
    import triton
    import triton.language as tl

    # A GPU runs many copies of this function at once, and each copy is a program. A tensor arrives
    # as its address. Whatever is not stored stays in registers, and never reaches memory.
    @triton.jit
    def norm_matmul_gelu(
        x_ptr: tl.tensor,  # (1, C)
        norm_weight_ptr: tl.tensor,  # (C,)
        norm_bias_ptr: tl.tensor,  # (C,)
        weight_ptr: tl.tensor,  # (4C, C)
        bias_ptr: tl.tensor,  # (4C,)
        y_ptr: tl.tensor,  # (1, 4C)
        C: tl.constexpr,
        PADDED_C: tl.constexpr,
        OUTPUTS: tl.constexpr,
    ) -> None:
        outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)  # this program's share
        channels = tl.arange(0, PADDED_C)  # Triton's lengths are powers of two
        real = channels < C

        # The layer norm. Every program repeats it, which costs less than one more kernel.
        x = tl.load(x_ptr + channels, mask=real, other=0.0)
        x = tl.where(real, x - tl.sum(x) / C, 0.0)
        x = x / tl.sqrt(tl.sum(x * x) / C + 1e-5)
        x = x * tl.load(norm_weight_ptr + channels, mask=real, other=0.0)
        x = x + tl.load(norm_bias_ptr + channels, mask=real, other=0.0)

        # The matmul: a dot product with one row of the matrix for each output.
        addresses = weight_ptr + outputs[:, None] * C + channels[None, :]  # (OUTPUTS, PADDED_C)
        weight = tl.load(addresses, mask=real[None, :], other=0.0)
        y = tl.sum(weight * x[None, :], axis=1) + tl.load(bias_ptr + outputs)

        # GELU in its tanh form, since (1 + tanh(z)) / 2 is sigmoid(2z).
        y = y * tl.sigmoid(2 * 0.7978845608 * (y + 0.044715 * y * y * y))
        tl.store(y_ptr + outputs, y)


def fused(x: Tensor, block: Block) -> Tensor:
    norm, linear = block.ln_2, block.mlp.c_fc
    C = x.size(1)
    y = x.new_empty(1, 4 * C)
    programs = 4 * C // OUTPUTS
    tensors = (x, norm.weight, norm.bias, linear.weight.contiguous(), linear.bias, y)
    norm_matmul_gelu[(programs,)](*tensors, C, triton.next_power_of_2(C), OUTPUTS)
    return y


class Kernels(TorchDispatchMode):
    """Counts torch's operations, other than views. On a GPU, each is about one kernel."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view
        return op(*args, **(kwargs or {}))


@torch.no_grad()
def main() -> None:
    device = "cuda" if GPU else "cpu"
    gpt = load("gpt2", device=device, dtype="float32", engine="kv_cache")
    model, tokenizer = gpt.model, gpt.tokenizer
    idx = torch.tensor([tokenizer.encode("Hello")], device=device)  # (1, 1)
    pos = idx.new_zeros(1)
    cache = model.new_cache(1, 8)
    with Kernels() as kernels:
        model.decode(idx, pos, cache)
    print(f"a whole decode step: {kernels.count} kernels")

    block = model.transformer.h[0]
    x = model.transformer.wte(idx)[0]  # (1, C)
    with Kernels() as kernels:
        expected = unfused(x, block)
    print(f"norm, matmul and GELU: {kernels.count} kernels")
    if not TRITON:
        print("the fused kernel needs Triton, which is not installed")
        return

    y = fused(x, block)
    saved = (kernels.count - 1) * model.config.n_layer
    print(f"as one Triton kernel, they would save a step {saved} kernels")
    if GPU:
        torch.cuda.synchronize()
        before = triton.testing.do_bench_cudagraph(lambda: unfused(x, block))
        after = triton.testing.do_bench_cudagraph(lambda: fused(x, block))
        print(f"in a CUDA graph: {before * 1e3:.1f} us unfused, and {after * 1e3:.1f} us fused")
    else:
        print("without a GPU the kernel is interpreted, so there is no time to compare")
    agree = torch.isclose(y, expected, atol=1e-4)
    print(f"{agree.sum()} of {agree.numel()} outputs agree")
    assert agree.all(), "the results differ"


if __name__ == "__main__":
    main()
