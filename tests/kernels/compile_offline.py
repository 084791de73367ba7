"""Compile, with no GPU, the kernels that gpt2 would launch on sm_NN. Prints their names."""

import gc
import sys

import torch
import triton
from cards import CARDS
from triton.backends.compiler import GPUTarget

from nanogpt_inference.backends.kv_cache import cache_spec
from nanogpt_inference.backends.packed import Prefixes
from nanogpt_inference.backends.quantization import int8_twin
from nanogpt_inference.backends.rows import Rows
from nanogpt_inference.kernels.gpu import decode_attention as attention
from nanogpt_inference.kernels.gpu import forward, head, logprobs, sampler, tiles
from nanogpt_inference.kernels.gpu import matmul as products
from nanogpt_inference.kernels.gpu.packed_attention import attend_packed
from nanogpt_inference.model import GPT, GPTConfig

gc.disable()  # a short process that makes many objects
architecture = int(sys.argv[1])
gpu = tiles.Hardware(*CARDS[f"sm{architecture}"])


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
tiles.hardware = lambda device: gpu
products._cublas = lambda x, w, *_: x.new_empty(len(x), len(w))
cases = [(1, torch.half, "tanh"), (8, torch.bfloat16, "exact"), (256, torch.half, "tanh")]
if architecture != 89:  # which differs from 80 only in its shared memory, and int8 needs less
    cases += [(1, torch.int8, "tanh"), (8, torch.int8, "tanh")]
for rows, dtype, gelu in cases:
    model = GPT(GPTConfig(vocab_size=4096, n_layer=1, gelu=gelu, n_tokens=4090))
    model.to(torch.half if dtype == torch.int8 else dtype)
    twin = int8_twin(model) if dtype == torch.int8 else None
    batch = Rows(rows, 8, torch.device("cpu"))
    cache = list(cache_spec(model, dtype == torch.int8).zeros(rows, 8, torch.device("cpu")))
    shift = torch.zeros(768) if rows != 8 else None
    logits = forward.decode(model, twin, batch.last, batch.pos, cache, shift=shift)
    if rows == 8:
        logprobs.logprobs(logits, batch.pos, 3)
        weight = model.lm_head.weight
        head.head_logprobs(weight[:rows], weight, batch.pos, 4090)
        sampler.sample(logits.clone(), batch)  # without the head's maxima
        qkv, pos = weight.new_empty(rows, 3 * 768), batch.pos
        prefixes = Prefixes(torch.stack(cache), pos, pos)
        attend_packed(qkv, 12, pos, pos, cache[0])
        attend_packed(qkv, 12, pos, pos, cache[0], [prefixes], pos)
        attention.attend(qkv, cache, 0, attention.Step(pos, pos.int(), pos, prefixes))
