"""Scores against transformers."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    CUDA,
    ENGINES,
    FUSED,
    GPT2,
    NUMBERS,
    ROOT,
    owner,
    plain_greedy,
    random_prompts,
    spelled,
    tiny_model,
)

from nanogpt_inference.backends import policy
from nanogpt_inference.benchmark.runners import as_transformers
from nanogpt_inference.loading import tokenizer
from nanogpt_inference.scoring import requests
from nanogpt_inference.scoring.scores import ScoreMaker
from nanogpt_inference.scoring.scoring import PASSES_AHEAD, Scoring


@torch.no_grad()
def expected(theirs, ids, given):
    logprobs = theirs(torch.tensor([ids[:-1]])).logits[0, given - 1 :].log_softmax(1)
    return logprobs[range(len(ids) - given), ids[given:]].tolist()


@pytest.mark.parametrize("name", ENGINES)
def test_continuations_prompts_and_greedy(name):
    model, theirs = tiny_model(), as_transformers(tiny_model(device="cpu"))
    prompts = random_prompts([3, 9, 1, 5, 2])
    best = plain_greedy(model, prompts[0], 4)
    continuations = [best, None, None, [*plain_greedy(model, prompts[3], 1), 0, 0], []]
    texts = [None if ids is None else NUMBERS.decode(ids) for ids in continuations]
    scores = list(Scoring(owner(name, model), spelled(prompts), texts))
    assert [score.tokens for score in scores] == [best, prompts[1][1:], [], continuations[3], []]
    assert [score.greedy for score in scores] == [True, False, True, False, True]
    for i, given in ((0, 3), (1, 1), (3, 5)):
        ids = prompts[i] + (continuations[i] or [])
        assert scores[i].logprobs == pytest.approx(expected(theirs, ids, given), abs=1e-3)


@pytest.mark.parametrize("name", ["kv_cache", FUSED])
@pytest.mark.parametrize("given", [1, 30])
def test_a_long_text_is_scored_whole_in_overlapping_windows(name, given):
    (ids,), theirs = (
        random_prompts([9000 if given == 1 else 47]),
        as_transformers(tiny_model(device="cpu", block_size=8)),
    )
    texts = spelled([ids[:given], ids[given:]])
    (score,) = Scoring(owner(name, tiny_model(block_size=8)), texts[:1], texts[1:])
    assert score.tokens == ids[given:] and len(score.logprobs) == len(ids) - given
    for at in [*range(given, 47), len(ids) - 1]:
        contexts = [
            expected(theirs, ids[max(0, at - n) : at + 1], min(n, at))[0] for n in range(5, 9)
        ]
        assert min(abs(score.logprobs[at - given] - logprob) for logprob in contexts) < 1e-3


@pytest.mark.parametrize("name", ["kv_cache", FUSED])
def test_real_gpt2(name, gpt2, reference):
    gpt = owner(name, gpt2.model, gpt2.tokenizer)
    texts = [
        "The capital of France is Paris",
        (ROOT / "LICENSE").read_text()[: 2000 if CUDA else 200],
    ]
    for text, score in zip(texts, Scoring(gpt, texts), strict=True):
        ids = gpt.tokenizer.encode(text)
        assert score.logprobs == pytest.approx(expected(reference, ids, 1), abs=1e-3)


@pytest.mark.parametrize("name", ENGINES[1:2] + ENGINES[4:])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_names_its_text_and_spares_those_before(name):
    dtype = torch.float32 if name == "fused_cpu" else torch.float16
    model, texts = tiny_model(dtype=dtype), spelled(random_prompts([3, 4, 8, 3]))
    clean, written = list(Scoring(owner(name, model), texts)), []
    model.transformer.wpe.weight.data[5] = torch.inf
    with pytest.raises(FloatingPointError, match="prompt 2"):
        written.extend(Scoring(owner(name, model), texts))
    assert [s.logprobs for s in written] == [pytest.approx(s.logprobs, abs=0.02) for s in clean[:2]]


@pytest.mark.parametrize("seed", range(6))
def test_groups_passes_and_late_reads_change_no_score(seed, monkeypatch):
    pick = random.Random(seed)
    heads = random_prompts([12, 15], seed=seed)
    prompts, endings = [], []
    for _ in range(40):
        head = pick.choice([[], *heads])
        prompts.append(head + pick.choices(range(64), k=pick.choice([1, 1, 3, 70])))
        endings.append(pick.choice([None, None, [], [3], [[4, 5], [], [6] * 40]]))
    model = tiny_model()

    def scores(**changes):
        gpt = owner(FUSED, model)
        gpt.backend.policy = gpt.backend.policy._replace(**changes)
        with pytest.warns(UserWarning, match="nothing to score") as notices:
            found = list(Scoring(gpt, prompts, endings, top_logprobs=2))
        assert sum("nothing" in str(notice.message) for notice in notices) == 1
        return found

    plain = scores(least_saving=math.inf, reads_late=False)
    monkeypatch.setattr(policy, "SCORING_TOKENS", pick.choice([1, 30, 200]))
    size = pick.choice([1, 100, 1000])
    cut = scores(first_group=size, least_saving=0, prefix_flops=0, reads_late=True)
    for a, b in zip(plain, cut, strict=True):
        assert b.logprobs == pytest.approx(a.logprobs, abs=1e-4)
        np.testing.assert_allclose(b.top_logprobs, a.top_logprobs, atol=1e-4)
        assert replace(b, logprobs=a.logprobs, top_logprobs=a.top_logprobs) == a


def test_the_host_tokenises_and_makes_scores_while_passes_are_queued(monkeypatch):
    gpt = owner(FUSED, tiny_model(vocab_size=50257, n_embd=16), tokenizer.from_pretrained(GPT2))
    backend = gpt.backend
    backend.policy = backend.policy._replace(first_group=30, reads_late=True)
    monkeypatch.setattr(policy, "SCORING_TOKENS", 20)
    events = []

    def note(holder, name):
        original = getattr(holder, name)
        monkeypatch.setattr(holder, name, lambda *a: events.append(name) or original(*a))

    note(backend, "score")
    note(requests, "encode_prompts")
    note(ScoreMaker, "add")
    texts = [f"{i} is a number, and so is {i + 1}" for i in range(60)]
    list(Scoring(gpt, texts))
    assert "encode_prompts" in events[events.index("score") :]
    assert events[: events.index("add")].count("score") == PASSES_AHEAD + 1


@pytest.mark.parametrize(("cost", "tokens"), [(0, 19 + 2 * 2), (20, 2 * 21)])
def test_a_prefix_is_shared_only_if_it_saves_more_than_the_hosts_time(cost, tokens, monkeypatch):
    gpt = owner(FUSED, tiny_model())
    backend, run = gpt.backend, []
    flops = cost * 2 * sum(p.numel() for p in gpt.model.parameters())
    backend.policy = backend.policy._replace(least_saving=0, prefix_flops=flops)
    extend = backend.extend
    monkeypatch.setattr(backend, "extend", lambda t, *a, **k: run.append(t) or extend(t, *a, **k))
    list(Scoring(gpt, [[*range(20), 30, 31], [*range(20), 40, 41]]))
    assert sum(len(packed.ids) for packed in run) == tokens
