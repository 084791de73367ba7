"""Seeded random models and logits through the C kernel, against torch.

As a script, it runs them all with the compiler that CC names: for sanitizers, and other CPUs.
"""

import copy
import functools
import random
import shutil
import tempfile
from ctypes import byref, c_int64, c_void_p
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from nanogpt_inference.backends.cpu import CpuBackend
from nanogpt_inference.backends.packed import packed
from nanogpt_inference.backends.pytorch import TorchBackend
from nanogpt_inference.backends.rows import Rows, values_of
from nanogpt_inference.kernels.cpu import build
from nanogpt_inference.kernels.cpu.calls import Linear
from nanogpt_inference.kernels.cpu.threads import call
from nanogpt_inference.loading import half
from nanogpt_inference.model import GPT, Engine, GPTConfig, Sampling

SEEDS = range(18)


@functools.cache
def matmul_alone():
    """A library that exports the kernel's matmul."""
    with tempfile.TemporaryDirectory() as folder:
        for file in [*build.FOLDER.glob("*.h"), Path(__file__).with_name("linear.c")]:
            shutil.copy(file, folder)
        with mock.patch.object(build, "FOLDER", Path(folder)):
            return build.library.__wrapped__()


def multiply(layer, x, spread=0):
    result = torch.empty(len(x), layer.outputs)
    operands = c_void_p(x.data_ptr()), c_int64(len(x)), c_void_p(result.data_ptr())
    call(matmul_alone().linear, byref(layer), *operands, c_int64(spread))
    return result


def exactly(twin):
    """A model whose own matrices are an int8 twin's codes times their scales, in float32."""
    model = copy.deepcopy(twin)
    for layer in half.matrices(model):
        weight = layer.weight * layer.scales[:, None] + getattr(layer, "centre", 0)
        layer.weight = torch.nn.Parameter(weight)
    return model


def prefill(backend, idx, pos, cache):
    """The logits after each row's tokens up to `pos`."""
    lengths = pos.numpy() + 1
    ids = np.concatenate([row[:n] for row, n in zip(idx.numpy(), lengths, strict=True)])
    tokens = packed(ids, np.arange(len(idx)), lengths, idx.device)
    return backend.extend(tokens, cache, wanted=(pos + 1).cumsum(0) - 1)


def decode(backend, tokens, pos, cache):
    rows = Rows(len(pos), 1, pos.device)
    rows.last[:, 0], rows.pos[:] = tokens, pos
    return backend.decode(rows, cache)


@torch.no_grad()
def check_a_model(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    heads = pick.randint(1, 4)
    config = GPTConfig(
        block_size=pick.choice([3, 20, 150]),
        vocab_size=pick.choice([1, 7, 66, 301]),
        n_layer=pick.randint(1, 3),
        n_head=heads,
        n_embd=heads * pick.choice([2, 5, 16, 24, 70]),
        bias=pick.random() < 0.5,
        gelu=pick.choice(["exact", "tanh"]),
        eps=pick.choice([1e-5, 0.1]),
        n_inner=pick.choice([None, 1, 37]),
    )
    model = GPT(config).eval()
    for name, p in model.named_parameters():
        p.normal_(
            "ln_" in name and "weight" in name, 2 * p.size(-1) ** -0.5 if p.dim() == 2 else 0.2
        )
    if seed % 3 == 1:
        half.use_half_weights(model)
    backend = CpuBackend(model, int8=seed % 3 == 2)
    if backend.twin:
        model = exactly(backend.twin)

    B, T = pick.choice([1, 2, 5, 8, 19]), config.block_size
    idx = torch.randint(config.vocab_size, (B, T))
    expected = model(idx, idx)[0]
    rows, pos = torch.arange(B), torch.randint(T - 2, (B,))
    cache = backend.cache_spec.zeros(B, T, idx.device).fill_(torch.nan)

    def assert_right(logits):
        atol = 2e-2 if seed % 3 else 2e-4  # narrow weights may multiply inputs rounded to 16 bits
        torch.testing.assert_close(logits, expected[rows, pos], atol=atol, rtol=1e-4)

    assert_right(prefill(backend, idx, pos, None))
    assert_right(prefill(backend, idx, pos, cache))
    for _ in range(2):
        pos += 1
        assert_right(decode(backend, idx[rows, pos], pos, cache))


def check_a_float_matmul(seed):
    """Whole panels and the tokens left over, with sizes that fill no vector and no tile."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    n = pick.choice([11, 48, 49, 107])
    K = [1, 15, 64, 256, 257, 1003][seed % 6]
    N = pick.choice([1, 8, 37, 150])
    weights = torch.randn(N, K).to(pick.choice([torch.float16, torch.float32]))
    bias = torch.randn(N)
    layer = Linear(weights.data_ptr(), None, None, bias.data_ptr(), N, K, weights.element_size())

    x = torch.randn(n, K)
    x[5, -1] = torch.nan  # which must reach no other token
    result = multiply(layer, x, spread=100 * (weights.dtype == torch.float32))  # which stays exact
    expected = x.double() @ weights.double().T + bias
    torch.testing.assert_close(result.double(), expected, atol=1e-4, rtol=0, equal_nan=True)


@torch.no_grad()
def check_an_int8_matmul(seed):
    """Each input may move by half a step, and no sum may overflow."""
    torch.manual_seed(seed)
    K = [1, 15, 17, 33, 64, 9001][seed % 6]
    codes = torch.randint(-127, 128, (37, K), dtype=torch.int8)
    codes[0], codes[1] = 127, -127
    scales = torch.rand(37)
    layer = Linear(codes.data_ptr(), scales.data_ptr(), None, None, 37, K, 1)

    x = torch.randn(50, K) * 10 ** torch.randint(-6, 6, (50, 1)).float()
    x[0], x[1] = 0, 3  # with codes of 127, equal inputs give the largest sum
    x[2, -1] *= 1000
    x[-1, 0], x[-2, -1] = torch.nan, -torch.inf
    result = multiply(layer, x)
    assert not result[-2:].isfinite().any()

    x, matrix = x[:-2].double(), codes * scales[:, None].double()
    step = torch.maximum(x.abs().amax(1) / 32767, x.abs().sum(1) * 127 / 2e9)
    limit = 0.52 * step[:, None] * matrix.abs().sum(1)
    assert ((result[:-2] - x @ matrix.T).abs() <= limit).all()


def check_a_rounded_matmul(seed):
    """Each number may move by half a step of its block, and no token may touch another."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    n = pick.choice([160, 163, 530])
    K = [1, 15, 64, 256, 257, 1003][seed % 6]
    N = pick.choice([2, 48, 37, 150])
    weights = (40 * torch.randn(N, K)).clamp(-127, 127).to(pick.choice([torch.float16, torch.int8]))
    weights[0], weights[1] = 127, 0
    scales, bias = torch.ones(N), torch.randn(N) / 1000
    if weights.dtype == torch.int8:
        scales.uniform_(0.5, 1)
    tensors = weights.data_ptr(), scales.data_ptr(), None, bias.data_ptr()
    layer = Linear(*tensors, N, K, weights.element_size())

    x = torch.randn(n, K) * 10 ** torch.randint(-3, 6, (n, 1)).float()
    x[0], x[1] = 0, 3  # with equal weights, equal inputs give the largest sum
    x[2, -1] *= 300
    x[3, 0], weights[2:, 0] = 1e5 * x[3].abs().max(), 0  # an outlier that most outputs ignore
    x[-1, 0], x[-2, -1] = torch.nan, -torch.inf
    result = multiply(layer, x, spread=1000)
    assert not result[-2:].isfinite().any()

    x, matrix = x[:-2].double(), weights * scales[:, None].double()
    half_steps = [m.norm(dim=1, keepdim=True) / 32767 / 2 for m in (x, matrix)]  # at most
    limit = half_steps[0] * matrix.abs().sum(1) + x.abs().sum(1, keepdim=True) * half_steps[1].T
    error = (result[:-2] - x @ matrix.T - bias).abs()
    assert (error <= 1.1 * limit + 1e-9).all()
    if weights.dtype == torch.float16:
        assert (error[3, 2:] <= 1e-5 * (x[3].abs() @ matrix[2:].abs().T) + 1e-9).all()


def check_the_sampler(seed):
    """It must give torch's very token."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    B, V = 40, pick.choice([1, 5, 255, 257, 3000])
    logits = 3 * torch.randn(B, V)
    if seed % 2:
        logits = logits.round()  # for ties
    logits[:, V // 2 + 1 : V - V // 4] = -torch.inf
    logits[0, -1], logits[1, 0], logits[2] = torch.nan, torch.inf, -torch.inf
    in_torch = TorchBackend(GPT(GPTConfig(1, V, 1, 1, 1)), Engine())
    for _ in range(6):
        top_k, top_p = pick.choice([None, 1, 3, 200]), pick.choice([None, 0, 0.53, 0.9])
        sampling = Sampling(pick.choice([0, 0.3, 1, 4]), top_k, top_p)
        results = []
        for sample in (in_torch.sample, CpuBackend.sampler):
            torch.manual_seed(seed)
            rows = Rows(B, 2, logits.device)
            rows.key.random_(2**62)
            rows.left.copy_(torch.arange(B) % 2 + 1)
            rows.temperature[:], rows.top_k[:], rows.top_p[:] = values_of(sampling)
            rows.samplings = (sampling,)
            sample(logits, rows)
            results.append([rows.made, rows.ints, rows.tokens])
        torch.testing.assert_close(*results)


if __name__ == "__main__":
    for seed in SEEDS:
        check_a_model(seed)
        check_a_float_matmul(seed)
        check_an_int8_matmul(seed)
        check_a_rounded_matmul(seed)
        check_the_sampler(seed)
    print("finished")
