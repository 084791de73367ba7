"""The scored tokens are the ones that were given, and a likely slip gets a notice."""

import random
import warnings
from array import array

import pytest
from helpers import GPT2, copy_gpt2_vocabulary, tiny_model

from nanogpt_inference import load
from nanogpt_inference.loading import tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:using engine")


def test_a_space_at_the_end_of_the_prompt_is_scored_as_given_with_one_notice():
    gpt = load(GPT2)
    prompt = "The Eiffel Tower is in the city of"
    with pytest.warns(UserWarning, match="prompt 0 and 1 more: .*ends in a space") as notices:
        slipped = gpt.score([prompt + " "] * 2, ["Paris", "London"])[0]
    assert len(notices) == 1
    assert sum(slipped.logprobs) == pytest.approx(-12.91, abs=0.03)
    assert sum(gpt.score(prompt, " Paris")[0].logprobs) == pytest.approx(-2.66, abs=0.03)


def test_a_character_model_has_no_such_slip(out_dir):
    gpt = load(out_dir)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "prompt 0")
        assert gpt.score("ab ", "c")[0].tokens == [4]


@pytest.mark.parametrize("addition", ["add_bos_token", "add_prefix_space"])
def test_a_tokenizer_adds_nothing_to_a_continuation(tmp_path, addition):
    from transformers import GPT2Tokenizer

    copy_gpt2_vocabulary(tmp_path)
    GPT2Tokenizer.from_pretrained(tmp_path, **{addition: True}).save_pretrained(tmp_path / "own")
    gpt = load(tiny_model(vocab_size=50257, n_embd=8), tokenizer=tmp_path / "own")
    assert gpt.tokenizer.decode(gpt.tokenizer.encode("ld")) != "ld"
    for ending in ("ld", " peace", "\nld", "é"):
        assert gpt.tokenizer.decode(gpt.score("Hello wor", ending)[0].tokens) == ending


def test_arrays_of_ids_are_decoded_as_lists_are():
    gpt2, pick = tokenizer.from_pretrained(GPT2), random.Random(0)
    ids = [*range(120, 260), 50256, 15496]  # many are parts of characters
    given = [array("i", pick.choices(ids, k=pick.choice([0, 1, 4, 20]))) for _ in range(60)]
    expected = [gpt2.decode(text) for text in given]
    assert list(map(gpt2.as_text, ["text", None, *given])) == ["text", None, *expected]
