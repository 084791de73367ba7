"""Where a prompt meets its continuation, against transformers on the text that was meant."""

import pytest
import torch

from nanogpt_inference import load


@pytest.mark.parametrize(
    ("prompt", "choices"),
    [
        ("A dog has four", ["legs", "wings", "eyes"]),
        ("Answer:", ["yes", "no", "?"]),
        ("It costs", ["$5", "-5", '"five"']),
        ("2 + 2 =", ["4", "(B)"]),
        ("Он сказал (тихо)", ["да"]),
        ([32, 3290, 468, 1440], ["legs"]),
    ],
    ids=str,
)
def test_words_that_would_be_glued_are_refused_until_a_delimiter_is_given(gpt2, prompt, choices):
    with pytest.raises(ValueError, match='`delimiter`=" ".*`delimiter`=""'):
        gpt2.score(prompt, choices)
    for delimiter in ("", " "):
        scores = gpt2.score(prompt, choices, delimiter=delimiter)
        assert [score.continuation for score in scores] == [delimiter + c for c in choices]


@pytest.mark.parametrize(
    ("prompt", "choices"),
    [
        ("The cat", ["s", " sat", "."]),
        ("Answer:\n", ["yes", "no"]),
        ('He said "', ["Hello"]),
        ("It", ["'s", "-self"]),
        ("12+3=", ["15"]),
        ("", ["One sentence.", "Another."]),
        ("今天天气", ["很好"]),
        ("これは", ["ペンです"]),
        ("สวัสดี", ["ครับ"]),
    ],
    ids=str,
)
def test_an_ordinary_join_is_never_refused(gpt2, prompt, choices):
    assert [score.continuation for score in gpt2.score(prompt, choices)] == choices


def test_a_character_model_is_scored_as_given(out_dir):
    scores = load(out_dir).score(["ab", "ab "], ["cd", "cd"])
    assert [(s.prompt, s.continuation) for s in scores] == [("ab", "cd"), ("ab ", "cd")]


@pytest.mark.parametrize(
    ("prompt", "choices", "delimiter"),
    [
        ("The sky is ", ["blue", "iced"], None),
        ("The sky is ", ["blue", "iced"], " "),
        ("The sky is ", [" blue", "iced"], " "),
        ("The sky is", [" blue", "iced"], " "),
    ],
)
def test_one_space_stands_before_the_continuation(gpt2, reference, prompt, choices, delimiter):
    scores = gpt2.score(prompt, choices, delimiter=delimiter)
    for word, score in zip(["blue", "iced"], scores, strict=True):
        ids = torch.tensor([gpt2.tokenizer.encode(f"The sky is {word}")])
        labels = ids.index_fill(1, torch.arange(3), -100)
        expected = -reference(ids, labels=labels).loss.item() * (ids.size(1) - 3)
        assert score.logprob == pytest.approx(expected, abs=2e-3)
    assert scores[0].logprob > scores[1].logprob


def test_a_delimiter_before_token_ids(gpt2):
    assert gpt2.score("Say", [15496], delimiter="\n")[0].tokens == [198, 15496]
    with pytest.raises(ValueError, match="before token ids"):
        gpt2.score("Say", [15496], delimiter=" ")
