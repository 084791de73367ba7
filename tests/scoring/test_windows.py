"""Scoring in windows, and of several continuations."""

import math

import pytest
import torch
from helpers import DEVICE, FUSED, owner, random_prompts, tiny_model

from nanogpt_inference import load
from nanogpt_inference.scoring.scoring import Scoring

pytestmark = pytest.mark.filterwarnings("ignore:using engine")


@torch.no_grad()
def next_logits(model, ids):
    return model(torch.tensor([ids], device=DEVICE))[0][0, -1]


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
