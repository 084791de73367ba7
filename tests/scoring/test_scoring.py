"""Scores against transformers."""

import pytest
import torch
from helpers import (
    CACHED,
    CUDA,
    DEVICE,
    ENGINES,
    GPT2,
    NUMBERS,
    ROOT,
    decoder,
    plain_greedy,
    random_prompts,
    spelled,
    tiny_model,
)

from nanogpt_inference.benchmark.runners import as_transformers
from nanogpt_inference.loading import checkpoint
from nanogpt_inference.scoring import scorer
from nanogpt_inference.scoring.scoring import Scoring


@torch.no_grad()
def expected(theirs, ids, given):
    logprobs = theirs(torch.tensor([ids[:-1]])).logits[0, given - 1 :].log_softmax(1)
    return logprobs[range(len(ids) - given), ids[given:]].tolist()


@pytest.mark.parametrize("name", ENGINES)
def test_continuations_prompts_and_greedy(name, monkeypatch):
    monkeypatch.setattr(scorer, "SOFTMAX_ROWS", 4)
    model, theirs = tiny_model(), as_transformers(tiny_model(device="cpu"))
    prompts = random_prompts([3, 9, 1, 5, 2])
    best = plain_greedy(model, prompts[0], 4)
    continuations = [best, None, None, [*plain_greedy(model, prompts[3], 1), 0, 0], []]
    texts = [None if ids is None else NUMBERS.decode(ids) for ids in continuations]
    scores = list(Scoring(decoder(name, model), NUMBERS, spelled(prompts), texts))
    assert [score.tokens for score in scores] == [best, prompts[1][1:], [], continuations[3], []]
    assert [score.greedy for score in scores] == [True, False, True, False, True]
    for i, given in ((0, 3), (1, 1), (3, 5)):
        ids = prompts[i] + (continuations[i] or [])
        assert scores[i].logprobs == pytest.approx(expected(theirs, ids, given), abs=1e-3)


@pytest.mark.parametrize("name", ["kv_cache", CACHED[-1]])
@pytest.mark.parametrize("given", [1, 30])
def test_a_long_text_is_scored_whole_in_overlapping_windows(name, given):
    (ids,), theirs = (
        random_prompts([9000 if given == 1 else 47]),
        as_transformers(tiny_model(device="cpu", block_size=8)),
    )
    texts = spelled([ids[:given], ids[given:]])
    (score,) = Scoring(decoder(name, tiny_model(block_size=8)), NUMBERS, texts[:1], texts[1:])
    assert score.tokens == ids[given:] and len(score.logprobs) == len(ids) - given
    for at in [*range(given, 47), len(ids) - 1]:
        contexts = [
            expected(theirs, ids[max(0, at - n) : at + 1], min(n, at))[0] for n in range(5, 9)
        ]
        assert min(abs(score.logprobs[at - given] - logprob) for logprob in contexts) < 1e-3


@pytest.mark.parametrize("name", ["kv_cache", CACHED[-1]])
def test_real_gpt2(name, reference):
    model, tokenizer = checkpoint.load(GPT2, device=DEVICE, dtype="float32")
    texts = [
        "The capital of France is Paris",
        (ROOT / "LICENSE").read_text()[: 2000 if CUDA else 200],
    ]
    for text, score in zip(texts, Scoring(decoder(name, model), tokenizer, texts), strict=True):
        assert score.logprobs == pytest.approx(
            expected(reference, tokenizer.encode(text), 1), abs=1e-3
        )


@pytest.mark.parametrize("name", ENGINES[1:2] + ENGINES[4:])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_names_its_text_and_spares_those_before(name):
    model, texts = tiny_model(dtype=torch.float16), spelled(random_prompts([3, 4, 8, 3]))
    clean, written = list(Scoring(decoder(name, model), NUMBERS, texts)), []
    model.transformer.wpe.weight.data[5] = torch.inf
    with pytest.raises(FloatingPointError, match="prompt 2"):
        written.extend(Scoring(decoder(name, model), NUMBERS, texts))
    assert [s.logprobs for s in written] == [pytest.approx(s.logprobs, abs=0.02) for s in clean[:2]]
