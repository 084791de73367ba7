"""The scheduler's draws: exact for each row, independent, and with transformers' penalty."""

from dataclasses import replace

import pytest
import torch
from helpers import (
    CACHED,
    CUDA,
    DEVICE,
    ENGINES,
    GREEDY,
    NUMBERS,
    assert_fits,
    exact,
    owner,
    spelled,
    tiny_model,
)

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.benchmark.runners import as_transformers
from nanogpt_inference.model import Sampling

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def drawn(name, logits, prompts, request, own=None):
    """(samples, tokens) from the real scheduler, with a model whose logits are always these."""
    model = tiny_model(block_size=128, vocab_size=len(logits), n_layer=1, n_embd=8)
    gpt = owner(name, model, replace(NUMBERS, pieces=[b"x"] * len(logits), eot=None))
    logits = logits.to(DEVICE)
    gpt.backend.decode = lambda rows, cache: logits.repeat(len(rows.pos), 1)
    return torch.tensor([sample.tokens for sample in Job(gpt, prompts, request, own)])


def size(name):
    return (4, 15) if name == "fused" and not CUDA else (300, 60) if CUDA else (60, 40)


@pytest.mark.parametrize("name", ENGINES[1:])
def test_each_row_follows_its_own_distribution(name):
    logits, (rows, n) = 2 * torch.randn(700, generator=torch.Generator().manual_seed(0)), size(name)
    samplings = [
        Sampling(1),
        Sampling(0.7, 20),
        Sampling(1.3, None, 0.8),
        Sampling(2, 50, 0.5),
        GREEDY,
    ]
    own = {i: Request(rows, n, sampling) for i, sampling in enumerate(samplings)}
    made = drawn(name, logits, ["1"] * 5, Request(rows, n, seed=0), own).view(5, -1)
    for tokens, sampling in zip(made[:4], samplings, strict=False):
        assert_fits(tokens.tolist(), exact(logits, sampling))
    assert set(made[4].tolist()) == {logits.argmax().item()}


@pytest.mark.parametrize("name", ENGINES[1:])
def test_draws_are_independent_across_rows_steps_seeds_and_halves_of_a_file(name):
    logits, (rows, n) = torch.full((600,), -torch.inf), size(name)
    logits[[3, 4, 300, 599]] = 0
    request = Request(rows, n - n % 2, seed=7, batch_size=rows // 2)
    first, next_seed, other_half = (
        torch.bucketize(
            drawn(name, logits, [prompt], replace(request, seed=seed)), torch.tensor([3, 4, 300])
        )
        for prompt, seed in (("1", 7), ("1", 8), ("2", 7))
    )
    pairs = [
        (first[::2], first[1::2]),
        (first[: rows // 2], first[rows // 2 :]),  # a slot's first owner and its second
        (first[:, ::2], first[:, 1::2]),
        (first, next_seed),
        (first[:, 1:], next_seed[:, :-1]),
        (first[1:], next_seed[:-1]),
        (first, other_half),
    ]
    for a, b in pairs:
        assert_fits((4 * a + b).tolist(), torch.full((16,), 1 / 16, dtype=torch.float64))


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("penalty", [1.3, 0.8])
def test_the_repetition_penalty_and_logprobs_match_transformers(name, penalty):
    small = name == "fused" and not CUDA
    model = tiny_model(device="cpu", **({"n_layer": 1, "n_embd": 8} if small else {}))
    # Logits far from zero, since the penalty depends on their sign.
    model.transformer.wte.weight.data -= 0.1 * model.transformer.ln_f.bias.sign()
    theirs, prompts, n = as_transformers(model), [[5, 9, 5], [1]], 4 if small else 18
    gpt = owner(name, model.to(DEVICE))
    request = Request(1, n, GREEDY, stop_at_eot=False, repetition_penalty=penalty, logprobs=True)
    for prompt, sample in zip(prompts, Job(gpt, spelled(prompts), request), strict=True):
        text = theirs.generate(torch.tensor([prompt]), max_new_tokens=n, repetition_penalty=penalty)
        assert sample.tokens == text[0, len(prompt) :].tolist()
        expected = (
            theirs(text).logits[0, len(prompt) - 1 : -1].log_softmax(1)[range(n), sample.tokens]
        )
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", CACHED)
def test_logprobs_come_before_temperature_and_filters_and_change_no_token(name):
    model = tiny_model()
    gpt, request = (
        owner(name, model),
        Request(5, 20, Sampling(3, 10, 0.9), stop="1 ", seed=0, batch_size=3),
    )
    plain, scored = (list(Job(gpt, ["4 2"], replace(request, logprobs=on))) for on in (False, True))
    assert [s.tokens for s in plain] == [s.tokens for s in scored] and plain[0].logprobs is None
    for sample in scored:
        text = torch.tensor([[4, 2, *sample.tokens]], device=DEVICE)
        expected = model(text, text)[0][0, 1:-1].log_softmax(1)[
            range(len(sample.tokens)), sample.tokens
        ]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
