"""A prompt that grows from call to call."""

import random

import pytest
from helpers import (
    CACHED,
    CUDA,
    KERNELS,
    owner,
    random_prompts,
    tiny_model,
)

from nanogpt_inference import load
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.model import Sampling

(STORY,) = random_prompts([20], vocab_size=64)


@pytest.fixture
def gpt():
    return load(tiny_model(block_size=64), dtype="float32")


@pytest.fixture
def prefilled(gpt, monkeypatch):
    """A function that takes a turn, and returns how many tokens were prefilled for it."""
    backend, counts = type(gpt.backend), []
    extend = backend.extend

    def counted(self, tokens, cache, wanted):
        counts.append(len(tokens.ids))
        return extend(self, tokens, cache, wanted)

    def turn(prompt):
        counts.clear()
        turn.made = gpt.generate(prompt, max_new_tokens=4, cache_prompt=True)[0].tokens
        return sum(counts)

    monkeypatch.setattr(backend, "extend", counted)
    return turn


@pytest.mark.parametrize("name", ["kv_cache", "cuda_graphs", *KERNELS])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:past", "ignore:prompt 0")
def test_random_dialogues_give_what_they_give_without_it(name, seed):
    slow = name == "fused" and not CUDA
    if slow and seed:
        pytest.skip("too slow in the interpreter")
    pick, model = random.Random(seed), tiny_model(block_size=90, n_layer=1 if slow else 2)
    cached, afresh = owner(name, model), owner(name, model)
    text = [1]
    for _ in range(3 if slow else 14):
        options = {
            "max_new_tokens": 2 if slow else pick.choice([0, 1, 5, 30]),
            "sampling": Sampling(0),
            "stop": pick.choice(["", "1 "]),
            "stop_token_ids": pick.sample(range(64), pick.choice([0, 1, 20])),
            "stride": pick.choice([1, 7]),
            "logprobs": True,
        }
        (made,) = Job(cached, [text], Request(cache_prompt=True, **options))
        (expected,) = Job(afresh, [text], Request(**options))
        assert made.tokens == expected.tokens
        assert made.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        text = text + made.tokens + pick.choices(range(64), k=pick.choice([0, 1, 6, 40]))
        if pick.random() < 0.3:  # an edit
            text = text[: pick.randint(1, min(80, len(text)))]


@pytest.mark.parametrize("name", CACHED[2:])
def test_steps_after_an_end_token_spoil_nothing(name):
    """With graphs, the host learns of the end only some steps later."""
    gpt = owner(name, tiny_model(block_size=64))

    def sample(prompt, **options):
        return next(iter(Job(gpt, [prompt], Request(1, 20, Sampling(0), **options))))

    expected = sample(STORY[:3] + [1], logprobs=True)
    end = next(token for token in sample(STORY[:3]).tokens[1:])
    sample(STORY[:3], cache_prompt=True, stop_token_ids=[end], stop_at_eot=False)
    made = sample(STORY[:3] + [1], cache_prompt=True, logprobs=True)
    assert made.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_only_new_tokens_run(prefilled):
    assert prefilled(STORY) == 19
    longer = STORY + prefilled.made + [1, 2, 3]
    assert prefilled(longer) == 3  # the sample's last token, and two of the three
    assert prefilled(longer) == 0
    assert prefilled([*STORY[:10], 64, 1, 2]) == 2


@pytest.mark.parametrize("use", ["update", "generate", "score", "edit the sample"])
def test_any_other_use_of_the_cache_starts_it_afresh(gpt, prefilled, use):
    prefilled(STORY)
    longer = STORY + prefilled.made + [1]
    {
        "update": lambda: gpt.update(tiny_model(seed=1, block_size=64)),
        "generate": lambda: gpt.generate([1, 2], max_new_tokens=2),
        "score": lambda: gpt.score([1, 2]),
        "edit the sample": prefilled.made.clear,
    }[use]()
    assert prefilled(longer) == (1 if use in ("score", "edit the sample") else 24)


def test_it_is_not_the_default_and_says_where_it_cannot_serve(gpt, prefilled):
    gpt.generate(STORY, max_new_tokens=4)
    assert prefilled(STORY) == 19
    with pytest.warns(UserWarning, match="`cache_prompt` does nothing"):
        gpt.generate(STORY, max_new_tokens=4, num_samples=2, cache_prompt=True)
    assert prefilled(STORY) == 19
