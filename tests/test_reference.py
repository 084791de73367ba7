"""The real GPT-2, step by step, against transformers in float32."""

import pytest
import torch
from helpers import (
    CUDA,
    DEVICE,
    FUSED,
    GPT2,
    ROOT,
    collect,
    needs_gpu,
    owner,
    with_logits,
)

from nanogpt_inference import load
from nanogpt_inference.loading import checkpoint, tokenizer
from nanogpt_inference.model import Sampling

# Prose and code that never change, so that errors can be compared from one release to the next.
FILES = ["LICENSE", "tests/released/218890a/program.py"]
TEXT = "".join((ROOT / name).read_text() for name in FILES)


@torch.no_grad()
def log_probabilities(reference, name, dtype, lengths, n):
    """Ours and the reference's, (steps, V), along the sampled text of the first four rows."""
    gpt = load(GPT2, dtype=dtype, device=DEVICE, engine=name.removesuffix("_cpu"))
    text = gpt.tokenizer.encode(TEXT)
    prompts = [text[3 * i : 3 * i + length] for i, length in enumerate(lengths)]
    torch.manual_seed(0)
    made, logits = with_logits(gpt, prompts, n, Sampling(1, 200), min(4, len(prompts)))
    theirs = [
        reference(torch.tensor([prompt + new[:-1]]), logits_to_keep=n).logits[0]
        for prompt, new in zip(prompts[:4], made, strict=False)
    ]
    ours = logits.flatten(0, 1)
    return ours.log_softmax(1), torch.cat(theirs).to(DEVICE).log_softmax(1)


def mean_kl(ours, theirs):
    divergence = (theirs.exp() * (theirs - ours)).sum(1).mean().item()
    print(f"mean KL {divergence:.1e}")  # which pytest shows with -rP
    return divergence


@pytest.mark.parametrize(
    "name", ["baseline", "kv_cache", FUSED] + ["sampling", "cuda_graphs"] * CUDA
)
@pytest.mark.parametrize("lengths", [[7], [2, 9, 30]], ids=["one", "mixed"])
def test_float32_log_probabilities(reference, name, lengths):
    ours, theirs = log_probabilities(reference, name, "float32", lengths, 100 if CUDA else 12)
    print(f"largest error {(ours - theirs).abs().max():.1e}")
    assert (ours - theirs).abs().max() < 1e-3


@pytest.mark.slow
def test_float32_to_the_last_position(reference):
    ours, theirs = log_probabilities(reference, "kv_cache", "float32", [1021], 4)
    assert (ours - theirs).abs().max() < 1e-3


@needs_gpu
@pytest.mark.parametrize(
    ("name", "dtype", "limit"),
    [
        ("fused", "float16", 3e-5),
        ("fused", "bfloat16", 2.4e-2),
        ("cuda_graphs", "float16", 1e-3),
        ("cuda_graphs", "bfloat16", 2.4e-2),
    ],
)
@pytest.mark.parametrize(
    "lengths",  # 825 + 200 tokens reach position 1,023; the batch sizes reach every kernel
    [[9], [825], [825, 2, 130, 9, 500], [825, 2] + [40] * 98, [300, 2] + [40] * 298],
    ids=lambda lengths: f"{len(lengths)}x{lengths[0]}",
)
def test_half_precision_divergence(reference, name, dtype, limit, lengths):
    ours, theirs = log_probabilities(reference, name, dtype, lengths, 200)
    assert mean_kl(ours, theirs) <= limit


@pytest.mark.skipif(CUDA, reason="a GPU also computes in float16")
def test_a_cpus_float16_weights(reference):
    ours, theirs = log_probabilities(reference, FUSED, "auto", [130, 9], 40)
    assert 1e-8 < mean_kl(ours, theirs) <= 3e-5


@pytest.mark.parametrize(
    "lengths",
    [[9], [825], [825, 2, 130, 9, 500], [825, 2] + [40] * 28, [825, 2] + [40] * 298]
    if CUDA
    else [[9, 130]],
    ids=lambda lengths: f"{len(lengths)}x{lengths[0]}",
)
def test_int8_divergence(reference, lengths):
    ours, theirs = log_probabilities(reference, FUSED, "int8", lengths, 200 if CUDA else 40)
    # float16 gives less than the lower bound, and a text known by heart about 1e-4.
    assert 2e-5 < mean_kl(ours, theirs) <= 3e-3


@needs_gpu
@pytest.mark.parametrize(
    ("name", "lengths", "runs"),
    [
        ("fused", [900], 100),
        ("fused", [700, 3], 100),
        ("fused", [300, 2, 40, 9, 9], 100),
        ("fused", [20] * 100, 100),
        ("fused", [20] * 300, 100),
        ("cuda_graphs", [20] * 32, 10),
        ("cuda_graphs", [20] * 100, 10),
    ],
    ids=lambda value: len(value) if isinstance(value, list) else None,
)
def test_the_same_seed_gives_the_same_tokens(name, lengths, runs):
    gpt = owner(name, *checkpoint.load(GPT2)[:2])
    prompts, results = [list(range(100, 100 + n)) for n in lengths], set()
    for _ in range(runs):
        torch.manual_seed(1)
        results.add(str(collect(gpt, prompts, 40, Sampling(1, 200, 0.9))))
    assert len(results) == 1


def test_tokenizer_matches_transformers():
    from transformers import AutoTokenizer

    ours, theirs = tokenizer.from_pretrained(GPT2), AutoTokenizer.from_pretrained(GPT2)
    text = "It's  2 o'clock, I'LL  go\t🙂你好\r\n\n <|endoftext|> naïve #1   " + TEXT
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == text
    assert (ours.eot, len(ours.pieces)) == (50256, 50257)
