"""Texts that are given as token ids, and the limits on a text."""

import numpy as np
import pytest
import torch

from nanogpt_inference import load

pytestmark = pytest.mark.filterwarnings("ignore:using engine")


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


def test_ids_are_scored_as_they_are_and_not_as_their_text(gpt2):
    (score,) = gpt2.score([464], [289, 11109])
    assert (score.prompt, score.continuation, score.tokens) == ("The", " hello", [289, 11109])
    assert gpt2.score("The", " hello")[0].tokens == [23748]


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


def test_a_text_to_score_may_be_longer_than_a_prompt(out_dir, monkeypatch):
    monkeypatch.setattr("nanogpt_inference.loading.texts.MAX_PROMPT_CHARACTERS", 100)
    gpt = load(out_dir)
    assert len(gpt.score("ab" * 100)[0].logprobs) == 199
    with pytest.raises(ValueError, match="over 100 characters"):
        gpt.generate("ab" * 100)
