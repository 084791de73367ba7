"""Words, the first token, entropy and delimiters, against transformers."""

import random
import re

import pytest
import torch
from helpers import ALPHABET, GPT2, copy_gpt2_vocabulary, tiny_model

from nanogpt_inference import load
from nanogpt_inference.scoring.words import words_of

pytestmark = pytest.mark.filterwarnings("ignore:using engine")
TEXT = "  Naïve 你好🙂,\n\nsaid\u00a0the\u3000zookeeper<|endoftext|>s \n"


@pytest.fixture(scope="module")
def theirs():
    from transformers import GPT2Tokenizer

    return GPT2Tokenizer.from_pretrained(GPT2)


@torch.no_grad()
def table_of(reference, ids):
    return reference(torch.tensor([ids[:-1]])).logits[0].log_softmax(1)


def test_each_word_has_the_sum_over_the_tokens_that_transformers_places_in_it(
    gpt2, theirs, reference
):
    encoded = theirs(TEXT, return_offsets_mapping=True)
    ids = [50256, *encoded.input_ids]
    logprobs = table_of(reference, ids)[range(len(ids) - 1), ids[1:]].tolist()
    (score,) = gpt2.score(TEXT, words=True, bos=True)
    assert score.logprob == pytest.approx(sum(logprobs), abs=0.01) and score.prompt == TEXT
    assert [word["text"] for word in score.words] == TEXT.split()

    before = 0
    for word in score.words:
        assert TEXT[word["start"] : word["end"]] == word["text"]
        spans = zip(encoded.offset_mapping, logprobs, strict=True)
        own = [logprob for (_, end), logprob in spans if before < end <= word["end"]]
        assert word["logprob"] == pytest.approx(sum(own), abs=0.01)
        before = word["end"]


@pytest.mark.parametrize("text", ["Zookeepers sleep", "The sea", "\nThe sea", "🙂 sea"])
def test_without_bos_the_first_word_has_none(gpt2, text):
    for given in (text, gpt2.tokenizer.encode(text)):
        (score,) = gpt2.score(given, words=True)
        assert [word["logprob"] for word in score.words] == [None, score.logprobs[-1]]
        assert score.as_dict()["words"][0]["logprob"] is None


@pytest.mark.parametrize("seed", range(20))
def test_any_cut_of_any_bytes_loses_no_token_but_trailing_space(seed):
    pick = random.Random(seed)
    parts = [*map(str.encode, "a \né\u3000🙂"), b"\xf0\x9f", b"\xff"]
    data = b"".join(pick.choices(parts, k=30)) + b"z"
    cuts = [0, *sorted(pick.sample(range(1, len(data)), 15)), len(data)]
    lengths = [end - first for first, end in zip(cuts, cuts[1:], strict=False)]
    words = words_of(data, lengths, [2.0**i for i in range(16)])
    assert [word["text"] for word in words] == data.decode(errors="replace").split()
    tokens = [i for word in words for i in range(16) if int(word["logprob"]) >> i & 1]
    assert tokens == list(range(16))


def test_a_character_model_past_its_window(out_dir):
    text = "".join(random.Random(0).choices(ALPHABET + "     ", k=90))
    (score,) = load(out_dir).score("a", text, words=True)
    expected = [sum(score.logprobs[m.start() : m.end()]) for m in re.finditer(r"\s*\S+", text)]
    assert [word["logprob"] for word in score.words] == pytest.approx(expected)


@pytest.mark.parametrize("addition", ["add_bos_token", "add_prefix_space"])
def test_what_a_tokenizer_puts_first_is_no_word(tmp_path, addition):
    from transformers import GPT2Tokenizer

    copy_gpt2_vocabulary(tmp_path)
    GPT2Tokenizer.from_pretrained(tmp_path, **{addition: True}).save_pretrained(tmp_path / "own")
    gpt = load(tiny_model(vocab_size=50257, n_embd=8), tokenizer=tmp_path / "own")
    (score,) = gpt.score("The sea", words=True, bos=True)
    assert [tuple(word.values()) for word in score.words] == [
        ("The", 0, 3, score.logprobs[0]),
        ("sea", 4, 7, score.logprobs[1]),
    ]


def test_the_entropy_is_the_models(gpt2, reference):
    (score,) = gpt2.score("The capital of", " France is Paris", entropy=True)
    table = table_of(reference, gpt2.tokenizer.encode("The capital of France is Paris"))[2:]
    assert score.entropy == pytest.approx((-table.exp() * table).sum(1).tolist(), abs=1e-3)
    assert gpt2.score("The sea")[0].entropy is None


def test_settings_that_cannot_apply_are_refused(gpt2, out_dir):
    with pytest.raises(ValueError, match="no start token"):
        load(out_dir).score("ab", bos=True)
    with pytest.raises(ValueError, match="`words` must be True or False"):
        gpt2.score("ab", words="yes")
    with pytest.raises(ValueError, match="`bos` is only for"):
        gpt2.score("a", " b", bos=True)
    with pytest.raises(ValueError, match="no continuation for `delimiter`"):
        gpt2.score("a b", delimiter=" ")
