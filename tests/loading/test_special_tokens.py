"""Start, end and added tokens are the model's, wherever its tokenizer comes from."""

import pytest
import tokenizers
import torch
from helpers import GPT2, copy_gpt2_vocabulary
from test_hugging_face import save_model
from transformers import GPT2Tokenizer, PreTrainedTokenizerFast

from nanogpt_inference import load
from nanogpt_inference.loading import tokenizer_search

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer files")


@pytest.fixture(autouse=True)
def gpt2_without_the_hub(monkeypatch):
    real = tokenizer_search.tokenizers.from_pretrained
    monkeypatch.setattr(
        tokenizer_search.tokenizers,
        "from_pretrained",
        lambda name, *settings: real(GPT2 if name == "gpt2" else name, *settings),
    )


def with_added_tokens(folder, **tokens):
    copy_gpt2_vocabulary(folder)
    tokenizer = GPT2Tokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens(tokens)
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("source", ["folder", "named", "module", "module, named"])
def test_it_stops_at_the_models_own_end_token(tmp_path, source):
    ids = torch.tensor([[15496, 11]])
    greedy = {"max_new_tokens": 9, "do_sample": False}
    end = save_model(tmp_path, vocab_size=50257).generate(ids, **greedy)[0, 5].item()
    model = save_model(tmp_path, vocab_size=50257, eos_token_id=end)
    options = {"tokenizer": GPT2} if "named" in source else {}
    gpt = load(model if "module" in source else tmp_path, dtype="float32", **options)
    (made,) = gpt.generate("Hello,", max_new_tokens=9, temperature=0, include_stop=True)
    assert (made.tokens, made.stop) == (model.generate(ids, **greedy)[0, 2:].tolist(), end)


@pytest.mark.parametrize("in_the_config", [50257, 50256, None])
@torch.no_grad()
def test_a_start_token_that_is_not_the_end_token(tmp_path, in_the_config):
    model = save_model(tmp_path, vocab_size=50258, bos_token_id=in_the_config, eos_token_id=50256)
    with_added_tokens(tmp_path, bos_token="<|start|>")
    gpt = load(tmp_path, dtype="float32")
    expected = model(torch.tensor([[50257]])).logits[0, 0].log_softmax(0)
    for (score,) in (gpt.score("Hello", bos=True), gpt.score("", "Hello")):
        assert score.logprob == pytest.approx(expected[15496].item(), abs=1e-3)
    assert gpt.generate("", max_new_tokens=1, temperature=0)[0].tokens == [expected.argmax()]


@pytest.mark.parametrize("has_its_own", [True, False])
def test_gpt2s_id_in_a_config_does_not_make_a_word_special(tmp_path, has_its_own):
    save_model(tmp_path, vocab_size=50300, bos_token_id=50256, eos_token_id=50256)
    own = tokenizers.Tokenizer(tokenizers.models.BPE({f"w{i}": i for i in range(50299)}, []))
    own.decoder = tokenizers.decoders.ByteLevel()
    special = {"bos_token": "<s>"} if has_its_own else {}
    PreTrainedTokenizerFast(tokenizer_object=own, **special).save_pretrained(tmp_path)
    gpt = load(tmp_path)
    assert 50256 not in gpt.tokenizer.ends
    if has_its_own:
        assert gpt.score([7], bos=True)[0].logprobs == gpt.score([50299, 7])[0].logprobs
    else:
        with pytest.raises(ValueError, match="no start token"):
            gpt.score([7], bos=True)


def test_a_lone_tokenizer_json_that_is_not_byte_level_is_refused(tmp_path):
    save_model(tmp_path)
    own = tokenizers.SentencePieceBPETokenizer()
    own.train_from_iterator(["안녕하세요 여러분 반갑습니다"] * 9, show_progress=False)
    own.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(ValueError, match="byte-level tokenizer.*Metaspace"):
        load(tmp_path)


@pytest.mark.parametrize("vocab_size", [99, 50257])
def test_a_vocab_txt_is_refused_with_the_true_cause(tmp_path, vocab_size):
    save_model(tmp_path, vocab_size=vocab_size)
    (tmp_path / "vocab.txt").write_text("[UNK]\n你\n好\n")
    for options in ({}, {"tokenizer": tmp_path}):
        with pytest.raises(ValueError, match="byte-level tokenizer, which .*vocab.txt is not"):
            load(tmp_path, **options)


def test_added_tokens_need_their_tokenizer(tmp_path):
    model = save_model(tmp_path, vocab_size=50259)
    with pytest.raises(ValueError, match="50,259 tokens are not GPT-2's.*`tokenizer`"):
        load(tmp_path)
    with pytest.raises(ValueError, match="`tokenizer`"):
        load(model).generate("Hello")
    save_model(tmp_path, vocab_size=50304, eos_token_id=50258)
    with pytest.raises(ValueError, match="`tokenizer`"):
        load(tmp_path)
    save_model(tmp_path, vocab_size=50304)
    assert load(tmp_path).tokenizer.encode("Hello") == [15496]


@pytest.mark.parametrize("larger", ["target", "draft"])
def test_a_draft_that_differs_by_an_added_token(tmp_path, larger):
    for name in ("target", "draft"):
        save_model(tmp_path / name, vocab_size=50257 + (name == larger), n_positions=40)
        with_added_tokens(tmp_path / name, **{"pad_token": "[PAD]"} if name == larger else {})
    options = {"max_new_tokens": 20, "seed": 0, "repetition_penalty": 1.2}
    prompt = "Hello[PAD] there"
    alone = load(tmp_path / "target", dtype="float32").generate(prompt, **options)
    gpt = load(tmp_path / "target", dtype="float32", draft=tmp_path / "draft")
    assert gpt.generate(prompt, **options) == alone and gpt.draft.runner
