"""Token ids as people hold them: in tensors, and as transformers' tokenizers return them."""

import warnings

import pytest
import torch
from helpers import GPT2, random_prompts, tiny_model

from nanogpt_inference import load

pytestmark = pytest.mark.filterwarnings("ignore:using engine")
TEXTS = ["Hello", "The sea is calm", "One two"]
OPTIONS = {"max_new_tokens": 3, "seed": 0}


@pytest.fixture(scope="module")
def gpt():
    return load(tiny_model(vocab_size=50257, n_embd=16), tokenizer=GPT2, dtype="float32")


@pytest.fixture(scope="module", params=["left", "right"])
def theirs(request):
    from transformers import GPT2Tokenizer

    return GPT2Tokenizer.from_pretrained(
        GPT2, padding_side=request.param, pad_token="<|endoftext|>"
    )


def seen(results):
    return [(result.prompt, result.tokens, result.logprobs) for result in results]


@pytest.mark.parametrize("tensors", [None, "pt", "np"])
def test_the_mask_is_obeyed_wherever_texts_are_taken(gpt, theirs, tensors):
    def tokenised(texts):
        return theirs(texts, padding="max_length", max_length=6, return_tensors=tensors)

    endings = [" a", " b c", " d"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*padding")
        samples = gpt.generate(TEXTS, **OPTIONS)
        for prompts in (tokenised(TEXTS), dict(tokenised(TEXTS)), list(map(tokenised, TEXTS))):
            assert seen(gpt.generate(prompts, **OPTIONS)) == seen(samples)
        assert "".join(gpt.stream(tokenised(TEXTS[0]), **OPTIONS)) == samples[0].text
        assert seen(gpt.score(tokenised(TEXTS[1:]))) == seen(gpt.score(TEXTS[1:]))
        pairs = gpt.score(tokenised(TEXTS), tokenised(endings))
        assert seen(pairs) == seen(gpt.score(TEXTS, endings))
        choices = gpt.score(tokenised(TEXTS[0]), tokenised(endings))
        assert seen(choices) == seen(gpt.score(TEXTS[0], endings))


@pytest.mark.parametrize("texts", [TEXTS, ["One two", "One two three"]])
def test_padded_ids_without_their_mask_are_refused(gpt, theirs, texts):
    ids = theirs(texts, padding=True).input_ids
    for call in (gpt.generate, gpt.score):
        for given in (ids, torch.tensor(ids), {"input_ids": ids}):
            with pytest.raises(ValueError, match="prompt 0.*padded.*attention_mask"):
                call(given)
    meant = gpt.score({"input_ids": ids, "attention_mask": torch.ones(len(ids), len(ids[0]))})
    assert [score.tokens for score in meant] == [row[1:] for row in ids]


def test_ids_that_torch_has_padded_with_zeros_are_refused(gpt):
    ids = torch.nn.utils.rnn.pad_sequence([torch.arange(1, n) for n in (4, 7)], batch_first=True)
    with pytest.raises(ValueError, match="prompt 0 seems to be padded"):
        gpt.score(ids)
    assert len(gpt.score([[5, 0], [6, 7]])) == 2  # one ends in "!"


def test_windows_of_a_corpus_are_not_padded(gpt):
    windows = torch.arange(80).view(8, 10)
    windows[2, -1] = windows[5, 0] = 50256
    assert len(gpt.score(windows)) == 8


def test_a_collators_other_fields_are_obeyed_or_refused(gpt, theirs):
    batch = dict(theirs(TEXTS, padding=True, return_tensors="pt"))
    ids, mask = batch["input_ids"], batch["attention_mask"]
    labels, positions = ids.masked_fill(mask == 0, -100), mask.cumsum(1) - 1
    assert gpt.score(batch | {"labels": labels, "position_ids": positions}) == gpt.score(batch)
    for name, value in [
        ("token_type_ids", 0 * ids),
        ("position_ids", positions + 3),
        ("labels", labels.masked_fill(positions == 1, -100)),
    ]:
        with pytest.raises(ValueError, match=name):
            gpt.score(batch | {name: value})


def test_an_end_of_text_that_was_meant_gets_none(gpt):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*padding")
        gpt.generate([[50256, 1], [50256, 2]], **OPTIONS)
        gpt.generate([[50256], [1, 2, 50256], [1, 2]], **OPTIONS)


def test_an_empty_text_is_end_of_text(gpt, theirs):
    assert seen(gpt.generate(theirs(""), **OPTIONS)) == seen(gpt.generate("", **OPTIONS))


def test_a_mask_of_another_shape_is_refused(gpt):
    with pytest.raises(ValueError, match="attention_mask must have the shape"):
        gpt.generate({"input_ids": [[1, 2]], "attention_mask": [[1]]})


@pytest.mark.parametrize("nothing", [[], (), "", torch.tensor([], dtype=torch.long)], ids=repr)
def test_a_rollout_that_ended_at_once_has_an_empty_score(gpt, nothing):
    with pytest.warns(UserWarning, match="nothing to score"):
        (score,) = gpt.score([15496, 11], nothing, entropy=True, words=True, top_logprobs=1)
    assert score.tokens == score.logprobs == score.entropy == score.words == []
    assert score.top_logprobs == []
    assert score.logprob == 0


@pytest.mark.parametrize("prompt", [[1, 2], torch.tensor([1, 2]), torch.tensor([[1, 2]])], ids=str)
def test_one_prompt_with_a_tensor_of_choices(gpt, prompt):
    scores = gpt.score(prompt, torch.tensor([[3, 4], [5, 6], [7, 8]]))
    assert [(s.choice_index, s.tokens) for s in scores] == [(0, [3, 4]), (1, [5, 6]), (2, [7, 8])]


def test_many_prompts_that_are_each_the_beginning_of_the_next():
    gpt = load(tiny_model(block_size=12000, n_embd=8, n_layer=1, n_head=1), dtype="float32")
    if gpt.engine != "fused":
        pytest.skip("only fused shares prefixes")
    (ids,) = random_prompts([10810])
    prompts = [ids[:length] for length in range(10, len(ids), 9)]
    scores = gpt.score(prompts, [[1]] * 1200)
    assert scores[-1].logprob == pytest.approx(gpt.score(prompts[-1], [1])[0].logprob, abs=1e-3)
