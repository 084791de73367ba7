"""Compile, with no GPU, the kernels that GPT-2's width would launch on sm_NN. Prints their names."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from model import GPT, Batch, GPTConfig, Sampling
from nanogpt_inference.kernels import forward as fused
from nanogpt_inference.kernels import sampler as fused_sampler

architecture = int(sys.argv[1])
gpu = {
    80: fused.Hardware(108, 163 * 1024, False),
    89: fused.Hardware(128, 99 * 1024, False),
    90: fused.Hardware(132, 227 * 1024, True),
}[architecture]


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(kernel, grid):
    def build(*args, **options):
        built = kernel.run(*args, grid=grid, warmup=True, **options)
        assert built.metadata.shared <= gpu.shared_bytes, built.name
        assert ("griddepcontrol" in built.asm["ptx"]) == gpu.pdl, built.name
        print(built.name)

    return build


triton.runtime.driver.set_active(Driver())
triton.JITFunction.__getitem__ = compile_instead_of_launching
fused.hardware = lambda device: gpu
fused._cublas = lambda x, w, *_: x.new_empty(len(x), len(w))
for rows, dtype, gelu in [(1, torch.half, "tanh"), (10, torch.bfloat16, "exact"), (256, torch.half, "tanh")]:
    model = GPT(GPTConfig(vocab_size=4096, n_layer=1, gelu=gelu, n_tokens=4090)).to(dtype)
    batch = Batch(rows, 8, torch.device("cpu"))
    logits = fused.decode(model, batch.last, batch.pos, [torch.empty(2, rows, 12, 8, 64, dtype=dtype)])
    fused_sampler.sample(logits, Sampling(float(rows > 1), 200, 0.9), batch)
