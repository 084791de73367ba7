"""The lessons' functions, against transformers. test_docs.py runs them as scripts, on gpt2."""

import importlib
import os
import random
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from helpers import DEVICE, ROOT, random_prompts, tiny_model

from nanogpt_inference.benchmark.runners import as_transformers

LESSONS = ROOT / "docs/lessons"


@pytest.fixture
def lesson(monkeypatch):
    monkeypatch.syspath_prepend(LESSONS)
    return importlib.import_module


@pytest.fixture
def model():
    return tiny_model(device="cpu", block_size=64)


def greedy(reference, prompt, n):
    text = list(prompt)
    for _ in range(n):
        text.append(int(reference(torch.tensor([text])).logits[0, -1].argmax()))
    return text[len(prompt) :]


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("n_embd", [32, 48])
@torch.no_grad()
def test_the_fused_kernel(lesson, n_embd):
    model = tiny_model(n_embd=n_embd, gelu="tanh")
    theirs = as_transformers(model).transformer.h[1]
    x = torch.randn(1, n_embd, generator=torch.Generator().manual_seed(0)).to(DEVICE) + 1
    expected = theirs.mlp.act(theirs.mlp.c_fc(theirs.ln_2(x)))
    found = lesson("fusion").fused(x, model.transformer.h[1])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


COMPILE = """
import torch
torch.cuda.is_available = lambda: True
import fusion, triton
from triton.backends.compiler import GPUTarget
kernel = fusion.norm_matmul_gelu
sizes = {"C": 768, "PADDED_C": 1024, "OUTPUTS": fusion.OUTPUTS}
types = {name: "constexpr" if name in sizes else "*fp32" for name in kernel.arg_names}
triton.compile(triton.compiler.ASTSource(kernel, types, sizes), target=GPUTarget("cuda", 90, 32))
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_the_fused_kernel_compiles_for_a_gpu():
    env = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", COMPILE], cwd=LESSONS, env=env, check=True)


@pytest.mark.parametrize("seed", range(3))
def test_continuous_batching_gives_each_text_what_it_gets_alone(lesson, model, seed):
    batching = lesson("continuous_batching")
    rng = random.Random(seed)
    prompts = random_prompts([rng.randint(1, 20) for _ in range(8)], seed=seed)
    limits = [rng.randint(2, 12) for _ in prompts]
    reference = as_transformers(model)
    expected = [greedy(reference, *request) for request in zip(prompts, limits, strict=True)]
    passes = []
    for continuous in (False, True):
        sequences = [batching.Sequence("x", *r) for r in zip(prompts, limits, strict=True)]
        passes.append(len(batching.serve(model, sequences, continuous)[0]))
        assert [s.tokens for s in sequences] == expected
    assert passes[1] < passes[0]


@pytest.mark.parametrize("shared", [0, 1, 20])
def test_a_shared_prefix_runs_once(lesson, model, shared):
    prefix = random_prompts([20])[0][:shared]
    prompts = [prefix + own for own in ([1, 2, 3, 4], [5], [6, 2])]
    reference = as_transformers(model)
    expected = torch.cat([reference(torch.tensor([prompt])).logits[:, -1] for prompt in prompts])
    logits, ran = lesson("prefix_caching").with_shared_prefix(model, prompts)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert ran == shared + 7


@torch.no_grad()
def test_quantization_is_the_model_with_rounded_weights(lesson, model):
    quantization = lesson("quantization")
    rounded = quantization.quantized(model)
    assert 0.25 < quantization.bytes_read(rounded) / quantization.bytes_read(model) < 0.3
    reference = as_transformers(model)
    for name, layer in rounded.named_modules():
        if isinstance(layer, quantization.Int8Linear):
            weight = layer.weight * layer.scale[:, None]
            error = (weight - model.get_submodule(name).weight).abs()
            assert (error <= 0.501 * layer.scale[:, None]).all() and error.max() > 0
            theirs = weight if name == "lm_head" else weight.T
            reference.get_submodule(name).weight = torch.nn.Parameter(theirs)
    idx = torch.tensor(random_prompts([30]))
    torch.testing.assert_close(rounded(idx, idx)[0], reference(idx).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrong", [0, 0.3, 1])
def test_no_guess_changes_the_text(lesson, model, monkeypatch, wrong):
    speculation = lesson("speculative_decoding")
    (prompt,) = random_prompts([6])
    expected = greedy(as_transformers(model), prompt, 41)
    rng = random.Random(0)

    def guess(text):
        right = expected[len(text) - len(prompt) :][:4]
        return [(token + (rng.random() < wrong)) % 65 for token in right]

    monkeypatch.setattr(speculation, "guess", guess)
    passes = speculation.speculate(model, prompt, 41)
    assert sum(passes, []) == expected
    assert len(passes) in {0: [9], 0.3: range(10, 41), 1: [41]}[wrong]
