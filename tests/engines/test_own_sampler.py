"""An engine with a user's sampler."""

from dataclasses import replace

import pytest
import torch
from helpers import (
    GREEDY,
    LESSON,
    collect,
    lesson_engine,
    owner,
    plain_greedy,
    random_prompts,
    spelled,
    tiny_model,
)

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.model import Engine, Sampling, sample_by_sorting

pytestmark = pytest.mark.filterwarnings("ignore:using engine")


def run(gpt, request, own=None):
    job = Job(gpt, spelled(random_prompts([3, 1, 5])), request, own)
    return [sample.tokens for sample in job]


def test_a_sampler_that_wraps_ours_repeats_by_the_seed():
    model, request = tiny_model(), Request(2, 9, Sampling(2, 20, 0.9), seed=1)
    wrapped = Engine(cache=True, sampler=lambda *arguments: sample_by_sorting(*arguments))
    assert run(owner(wrapped, model), request) == run(owner("kv_cache", model), request)


def own_sampler_on(name, model, sampler):
    return owner(replace(lesson_engine(name, model), sampler=sampler), model)


@pytest.mark.parametrize("name", LESSON)
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_sampler_may_return_its_tokens(name, shape):
    model = tiny_model()
    gpt = own_sampler_on(name, model, lambda logits, *_: logits.argmax(1).view(shape))
    expected = [plain_greedy(model, prompt, 6) for prompt in random_prompts([3, 1, 5])]
    request = Request(1, 6, stop_at_eot=False)
    assert run(gpt, request) == expected
    assert run(gpt, request, {1: replace(request, sampling=Sampling(3, 4))}) == expected
    assert collect(gpt, random_prompts([3, 1, 5]), 6, Sampling()) == expected


def test_a_sampler_that_returns_something_else_is_refused():
    gpt = own_sampler_on("kv_cache", tiny_model(), lambda logits, *_: logits)
    with pytest.raises(ValueError, match="must return a tensor of 3 token ids"):
        run(gpt, Request(1, 6))


@pytest.mark.parametrize("name", LESSON)
def test_a_sampler_sees_the_same_logits_whether_or_not_the_prompts_settings_differ(name):
    seen = set()

    def favour_7(logits, sampling, batch):
        seen.add(sampling)
        bias = 1000.0 * (torch.arange(logits.size(1), device=logits.device) == 7)
        return sample_by_sorting(logits + bias * (batch.pos % 2)[:, None], sampling, batch)

    gpt = own_sampler_on(name, tiny_model(), favour_7)
    requests = [
        Request(2, 6, s, seed=1) for s in (GREEDY, Sampling(0.8, 2), Sampling(2, None, 0.3))
    ]
    together = run(gpt, requests[0], dict(enumerate(requests)))
    assert seen == {request.sampling for request in requests}
    for i, request in enumerate(requests):
        assert together[2 * i : 2 * i + 2] == run(gpt, request)[2 * i : 2 * i + 2]
    assert all(tokens[1::2] == [7] * 3 for tokens in together)
