"""The scored tokens are the ones that were given, and a likely slip gets a notice."""

import tracemalloc
import warnings

import pytest
from helpers import GPT2, copy_gpt2_vocabulary, tiny_model

from nanogpt_inference import load

pytestmark = pytest.mark.filterwarnings("ignore:using engine")


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_long_prompt_with_many_choices_costs_what_its_window_does(as_ids):
    gpt = load(tiny_model(vocab_size=50257, n_embd=8, n_layer=1), tokenizer=GPT2)
    ids = list(range(1000, 31000))
    prompt = ids if as_ids else gpt.tokenizer.decode(ids)
    choices = [f" {i}" for i in range(300)]
    tracemalloc.start()
    scores = gpt.score(prompt, choices)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    cropped = gpt.score((ids if as_ids else gpt.tokenizer.encode(prompt))[-24:], choices)
    assert [s.logprobs for s in scores] == [s.logprobs for s in cropped] and peak < 2e7


def test_what_is_too_large_is_refused_with_its_limit(monkeypatch):
    gpt = load(tiny_model(vocab_size=50257, n_embd=8), tokenizer=GPT2)
    for call in (gpt.score, gpt.generate):
        with pytest.raises(ValueError, match="prompt 1 has over 500,000 spaces in a row"):
            call(["a", " \n" * 500_000])
    monkeypatch.setattr("nanogpt_inference.backends.memory.free_memory", lambda device: 1e9)
    with pytest.raises(ValueError, match="prompt 1: the results need .* 1.0 are free"):
        gpt.score(["a b", "word " * 10_000], top_logprobs=1000)
    with pytest.raises(ValueError, match="the texts: the results need"):
        gpt.score(["word " * 1000] * 10, top_logprobs=1000)
    with pytest.raises(ValueError, match="the results need .*`top_logprobs`"):
        gpt.generate("a", num_samples=99, batch_size=2, top_logprobs=1000)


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
        assert (
            gpt.tokenizer.decode(gpt.score("Hello wor", ending, delimiter="")[0].tokens) == ending
        )
