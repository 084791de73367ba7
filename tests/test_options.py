"""Token ids, windows, choices, and what other samplers offer too."""

import json
import math

import numpy as np
import pytest
import torch
from helpers import (
    CACHED,
    DEVICE,
    ENGINES,
    FUSED,
    GPT2,
    owner,
    random_prompts,
    say,
    tiny_model,
)

from nanogpt_inference import load
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.model import Sampling
from nanogpt_inference.scoring.scoring import Scoring

pytestmark = pytest.mark.filterwarnings("ignore:using engine")


@torch.no_grad()
def next_logits(model, ids):
    return model(torch.tensor([ids], device=DEVICE))[0][0, -1]


def made_by(name, model, prompts, **request):
    request = {"sampling": Sampling(0), "stop_at_eot": False, "seed": 0} | request
    return list(Job(owner(name, model), prompts, Request(**request)))


# ---- Token ids ----


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_ids_do_what_their_text_does(out_dir, kind):
    gpt = load(out_dir, dtype="float32")
    options = {"max_new_tokens": 9, "temperature": 3, "seed": 0}
    (by_text,) = gpt.generate("ab", **options)
    (by_ids,) = gpt.generate(kind([2, 3]), **options)
    assert (by_ids.prompt, by_ids.prompt_ids, by_text.prompt_ids) == ("ab", [2, 3], None)
    assert by_ids.text == by_text.text == "".join(gpt.stream(kind([2, 3]), **options))
    assert [made.prompt for made in gpt.generate(kind([[2, 3], [4, 5]]), **options)] == ["ab", "cd"]
    (score,) = gpt.score(kind([2, 3]), kind([4, 5]))
    assert (score.continuation, score.logprobs) == ("cd", gpt.score("ab", "cd")[0].logprobs)


def test_ids_are_scored_as_they_are_and_not_as_their_text():
    gpt = load(GPT2)
    (score,) = gpt.score([464], [289, 11109])
    assert (score.prompt, score.continuation, score.tokens) == ("The", " hello", [289, 11109])
    assert gpt.score("The", " hello")[0].tokens == [23748]


@pytest.mark.parametrize(
    ("ids", "words"),
    [([1, 40], "id 40"), ([-1], "id -1"), ([1.5], "whole"), ([True], "whole"), ([2**40], "whole")],
)
def test_a_wrong_id_is_refused_by_name(out_dir, ids, words):
    gpt = load(out_dir, engine="kv_cache")
    with pytest.raises(ValueError, match=f"prompt 1 .*{words}"):
        gpt.generate([[1], ids])
    with pytest.raises(ValueError, match=f"continuation of prompt 0 .*{words}"):
        gpt.score("a", ids)


# ---- Windows ----


@pytest.mark.filterwarnings("ignore:.*only the end is used")
@pytest.mark.parametrize("name", ["baseline", *CACHED])
def test_generating_in_a_window(name):
    model = tiny_model()
    prompts = random_prompts([2, 7, 12])
    made = made_by(name, model, prompts, max_new_tokens=12, window=7)
    for ids, sample in zip(prompts, made, strict=True):
        for token in sample.tokens:
            assert token == next_logits(model, ids[-7:]).argmax()
            ids = [*ids, token]


@pytest.mark.parametrize(("window", "overlap"), [(8, 0), (8, 3), (8, 7), (1, 0), (24, None)])
def test_scoring_in_windows(window, overlap):
    model = tiny_model()
    step = window - (12 if overlap is None else overlap)
    (ids,) = random_prompts([1 + window + 3 * step])
    engine = owner(FUSED, model)
    (score,) = Scoring(engine, [ids], window=window, overlap=overlap)
    expected = []
    for t in range(1, len(ids)):
        first = step * max(0, math.ceil((t - window) / step))
        expected.append(next_logits(model, ids[first:t]).log_softmax(0)[ids[t]].item())
    assert score.logprobs == pytest.approx(expected, abs=1e-3)


def test_the_notice_about_a_long_prompt_names_the_window(out_dir):
    with pytest.warns(UserWarning, match="over 16 tokens.*`window`=15"):
        load(out_dir).generate("ab" * 9, max_new_tokens=1)


def test_a_text_to_score_may_be_longer_than_a_prompt(out_dir, monkeypatch):
    monkeypatch.setattr("nanogpt_inference.loading.texts.MAX_PROMPT_CHARACTERS", 100)
    gpt = load(out_dir)
    assert len(gpt.score("ab" * 100)[0].logprobs) == 199
    with pytest.raises(ValueError, match="over 100 characters"):
        gpt.generate("ab" * 100)


# ---- Choices ----


def test_each_choice_is_a_score(out_dir):
    gpt = load(out_dir, dtype="float32")
    scores = gpt.score("abc", ["d", "ef", [2, 3]])
    assert [(score.prompt_index, score.choice_index) for score in scores] == [
        (0, 0),
        (0, 1),
        (0, 2),
    ]
    for score, text in zip(scores, ["d", "ef", "ab"], strict=True):
        assert score.logprobs == pytest.approx(gpt.score("abc", text)[0].logprobs, abs=1e-4)
    mixed = gpt.score(["ab", "cd", "ef"], ["a", ["b", "c"], None])
    assert [score.choice_index for score in mixed] == [None, 0, 1, None]


# ---- The likeliest tokens, biases and stops ----


def assert_top(pairs, logits):
    top = logits.log_softmax(0).topk(len(pairs))
    assert [token for token, _ in pairs] == top.indices.tolist()
    assert [logprob for _, logprob in pairs] == pytest.approx(top.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", ENGINES)
def test_top_logprobs_are_the_models_own(name):
    model = tiny_model()
    prompts = random_prompts([2, 5, 3])
    request = {"max_new_tokens": 3, "top_logprobs": 3, "logit_bias": {1: 9}, "batch_size": 2}
    made = made_by(name, model, prompts, **request)
    endings = [sample.tokens for sample in made]
    scores = Scoring(owner(name, model), prompts, endings, top_logprobs=3)
    for ids, sample, score in zip(prompts, made, scores, strict=True):
        for result in (sample, score):
            assert [len(pairs) for pairs in result.top_logprobs] == [3, 3, 3]
            for t, pairs in enumerate(result.top_logprobs):
                assert_top(pairs, next_logits(model, ids + sample.tokens[:t]))


@pytest.mark.parametrize("name", ["baseline", *CACHED])
def test_the_bias_comes_before_the_penalty(name):
    model = tiny_model()
    (ids,) = random_prompts([4])
    banned = next_logits(model, ids).argmax().item()
    bias = {token: 2.0 * (token % 5 - 2) for token in range(65)} | {banned: -math.inf}
    request = {"max_new_tokens": 18, "logit_bias": bias, "repetition_penalty": 1.6}
    for token in made_by(name, model, [ids], **request)[0].tokens:
        x = next_logits(model, ids).cpu() + torch.tensor(list(bias.values()))
        x[ids] = torch.where(x[ids] < 0, x[ids] * 1.6, x[ids] / 1.6)
        assert token == x.argmax() != banned
        ids = [*ids, token]


@pytest.mark.parametrize("name", CACHED)
def test_a_banned_token_is_never_drawn_and_a_later_job_has_no_bias(name):
    engine = owner(name, tiny_model())

    def drawn(bias):
        request = Request(8, 20, Sampling(9, None, 0.99), stop_at_eot=False, logit_bias=bias)
        return {token for made in Job(engine, [[1]], request) for token in made.tokens}

    assert drawn(dict.fromkeys(range(3, 65), -math.inf)) == {0, 1, 2}
    assert drawn(dict.fromkeys(range(62), -math.inf)) == {62, 63, 64}
    assert len(drawn(None)) > 30


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {40: 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: math.nan}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": [1]},
        {"logit_bias": dict.fromkeys(range(40), -math.inf)},
        {"top_logprobs": 41},
        {"window": 17},
        {"window": 0},
    ],
    ids=lambda options: str(options)[:30],
)
def test_a_wrong_option_is_refused_by_name(out_dir, options):
    with pytest.raises(ValueError, match=min(options)):
        load(out_dir, engine="kv_cache").generate("a", **options)


def test_a_sample_says_what_ended_it():
    model = say(tiny_model(), [7, 8, 64, 9])
    options = {"max_new_tokens": 4, "stop_at_eot": True, "logprobs": True}
    (by_token,) = made_by("kv_cache", model, [[1]], **options)
    expected = next_logits(model, [1, 7, 8]).log_softmax(0)[64].item()
    assert (by_token.stop, by_token.stop_logprob) == (64, pytest.approx(expected, abs=1e-5))
    assert by_token.as_dict() == json.loads(json.dumps(by_token.as_dict()))
    assert {"stop": 64, "text": "7 8 "}.items() <= by_token.as_dict().items()

    (by_string,) = made_by("kv_cache", model, [[1]], **options, stop=["9", "8"])
    assert (by_string.stop, by_string.stop_logprob, by_string.text) == ("8", None, "7 ")
    (by_length,) = made_by("kv_cache", model, [[1]], max_new_tokens=2)
    assert by_length.stop is None and "stop" not in by_length.as_dict()
