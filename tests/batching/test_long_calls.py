"""`iterate`, and the progress bar."""

import io
import sys

import pytest
from helpers import random_prompts, tiny_model

from nanogpt_inference import load
from nanogpt_inference.terminal import progress

PROMPTS = random_prompts([3, 9, 1, 5, 7, 2])
OPTIONS = {"max_new_tokens": 40, "temperature": 9, "seed": 0, "stop_token_ids": [4, 9]}


@pytest.fixture
def gpt():
    return load(tiny_model(block_size=64), dtype="float32")


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_iterate_yields_what_generate_returns_whatever_runs_in_between(gpt, batch_size):
    expected = gpt.generate(PROMPTS, num_samples=2, **OPTIONS)
    assert len({len(sample.tokens) for sample in expected}) > 3
    samples = []
    for sample in gpt.iterate(PROMPTS, num_samples=2, batch_size=batch_size, **OPTIONS):
        samples.append(sample.as_dict())  # as it is now
        gpt.generate([5, 6], max_new_tokens=3)
        gpt.score([5, 6, 7])
    assert samples == [sample.as_dict() for sample in expected]


def test_a_caller_who_stops_is_spared_the_rest(gpt):
    seen = set()

    def note(input_ids, scores):
        seen.update(input_ids[:, 0].tolist())
        return scores

    prompts = [[token] for token in range(10, 50)]
    samples = gpt.iterate(prompts, batch_size=2, logits_processor=note, **OPTIONS)
    first = next(samples)
    assert 10 in seen and len(seen) < 20
    assert gpt.generate(prompts, **OPTIONS)[0].tokens == first.tokens


def test_iterate_refuses_at_once(gpt):
    with pytest.raises(ValueError, match="batch_size"):
        gpt.iterate(PROMPTS, batch_size=0)
    with pytest.raises(TypeError, match="top_q"):
        gpt.iterate(PROMPTS, top_q=1)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stderr", "delay", "keywords", "shown"),
    [
        (Terminal, 0, {}, True),
        (Terminal, 0, {"progress": False}, False),
        (Terminal, 1000, {}, False),
        (io.StringIO, 0, {}, False),
    ],
)
def test_only_a_long_call_on_a_terminal_shows_a_bar(
    gpt, monkeypatch, stderr, delay, keywords, shown
):
    calls = {
        "sample": lambda: gpt.generate(PROMPTS, **OPTIONS, **keywords),
        "score": lambda: gpt.score(PROMPTS, [[1]] * 6, **keywords),
    }
    expected = {unit: call() for unit, call in calls.items()}
    monkeypatch.setattr(progress, "DELAY", delay)
    for unit, call in calls.items():
        monkeypatch.setattr(sys, "stderr", stderr())
        assert call() == expected[unit]
        printed = sys.stderr.getvalue()
        assert ("0/6" in printed and f"{unit}/s" in printed) if shown else printed == ""
