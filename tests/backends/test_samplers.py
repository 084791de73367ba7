"""Every sampler against exact probabilities. The graph engines' samplers run inside a graph."""

import math
from collections import Counter

import pytest
import torch
from helpers import (
    CUDA,
    DEVICE,
    ENGINES,
    LESSON,
    assert_fits,
    collect,
    exact,
    lesson_engine,
    owner,
    tiny_model,
)

from nanogpt_inference.loading.tokenizer import ids_only
from nanogpt_inference.model import Decoder, Sampling

pytestmark = [
    pytest.mark.parametrize("name", [*ENGINES[1:], *(f"model.py {name}" for name in LESSON[1:])]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def draws(name, logits, sampling, rows, n, seed=0):
    """Run a real loop, model.py's or the scheduler, with a model whose logits are always these."""
    model = tiny_model(block_size=128, vocab_size=len(logits), n_layer=1, n_embd=8)
    fixed = logits.to(DEVICE).repeat(rows, 1)
    torch.manual_seed(seed)
    if name.startswith("model.py"):
        decoder = Decoder(model, lesson_engine(name.split()[1], model), rows, n + 1)
        model.prefill = model.decode = lambda idx, pos, cache: fixed
        idx = torch.zeros(rows, 1, dtype=torch.long, device=DEVICE)
        return torch.cat(list(decoder.loop(idx, n, sampling)), dim=1).tolist()
    gpt = owner(name, model, ids_only(len(logits)))
    gpt.backend.decode = lambda rows, cache: fixed[: len(rows.pos)]
    return collect(gpt, [[0]] * rows, n, sampling)


def size(name):
    return (8, 25) if name == "fused" and not CUDA else (500, 40) if CUDA else (100, 30)


@pytest.mark.parametrize(
    ("sampling", "dtype"),
    [
        (Sampling(1), torch.float32),
        (Sampling(0.7, 20), torch.float16),
        (Sampling(1.3, None, 0.8), torch.float16),
        (Sampling(1.5, 200, 0.9), torch.float32),
        (Sampling(3, 280, 0.5), torch.float16),
        (Sampling(1, 200, 0.9), torch.bfloat16 if CUDA else torch.float16),
        (Sampling(1, 9999), torch.float32),
    ],
    ids=str,
)
def test_goodness_of_fit(name, sampling, dtype):
    few = (3 * torch.randn(2000, generator=torch.Generator().manual_seed(1))).to(dtype)
    # Over 256 groups, so the fused sampler's list can overflow a tile.
    vocab = 50304 if CUDA else 5003
    ids = torch.randperm(vocab, generator=torch.Generator().manual_seed(2))[:2000]
    logits, p = (
        torch.full((vocab,), -math.inf, dtype=dtype),
        torch.zeros(vocab, dtype=torch.float64),
    )
    logits[ids], p[ids] = few, exact(few, sampling)
    assert_fits(draws(name, logits, sampling, *size(name)), p)


@pytest.mark.parametrize(
    ("probabilities", "sampling", "kept"),
    [
        ([0.5, 0.3, 0.15, 0.05], Sampling(1, None, 0.9), {0, 1, 2}),
        ([0.4, 0.3, 0.2, 0.1], Sampling(1, 2, 0.5), {0}),
        ([0.4, 0.3, 0.2, 0.1], Sampling(1, 0), {0, 1, 2, 3}),
        ([0.4, 0.3, 0.2, 0.1], Sampling(1, 99), {0, 1, 2, 3}),
        ([0.1, 0.4, 0.25, 0.25], Sampling(1, 2), {1, 2, 3}),
        ([0.1, 0.4, 0.25, 0.25], Sampling(1, None, 0.5), {1, 2, 3}),
        ([0.1, 0.4, 0.3, 0.2], Sampling(1, None, 1e-60), {1}),
        ([0.1, 0.4, 0.3, 0.2], Sampling(1, None, 0), {1}),
        ([0.1, 0.4, 0.3, 0.2], Sampling(1e-4), {1}),
        ([0.1, 0.4, 0.1, 0.4], Sampling(0), {1}),
    ],
)
def test_which_tokens_are_kept(name, probabilities, sampling, kept):
    assert set(sum(draws(name, torch.tensor(probabilities).log(), sampling, 4, 12), [])) == kept


def test_top_k_keeps_exactly_k(name):
    logits = torch.randperm(5003, generator=torch.Generator().manual_seed(0)) / 1e5
    seen = Counter(sum(draws(name, logits, Sampling(1, 7), 4, 20), []))
    assert set(seen) == set(logits.topk(7).indices.tolist())


def test_draws_vary_by_step_row_and_seed_and_repeat(name):
    n = 10 if name == "fused" and not CUDA else 100
    first, again, other = (
        draws(name, torch.ones(5003).half(), Sampling(1, 200, 0.9), 2, n, s) for s in (1, 1, 2)
    )
    assert first == again != other
    assert len(set(first[0] + first[1])) > 1.8 * n


@pytest.mark.parametrize("bad", [[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3])
@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(1, 2, 0.9)])
def test_broken_logits_are_an_error(name, bad, sampling):
    with pytest.raises(FloatingPointError, match="the logits"):
        draws(name, torch.tensor(bad), sampling, 2, 3)
