"""What a request asks for beside its sampling: a window, biases, and more about each token."""

import json
import math

import pytest
import torch
from helpers import CACHED, DEVICE, ENGINES, owner, random_prompts, say, tiny_model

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


def test_the_notice_about_a_long_prompt_names_the_window(out_dir):
    with pytest.warns(UserWarning, match="over 16 tokens.*`window`=15"):
        load(out_dir).generate("ab" * 9, max_new_tokens=1)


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
