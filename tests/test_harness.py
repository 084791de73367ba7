"""The adapter for lm-evaluation-harness, against the harness's own `HFLM`."""

import pytest
import torch
from helpers import DEVICE, copy_gpt2_vocabulary

pytest.importorskip("lm_eval")

from fork_helpers import fork, stepwise
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from nanogpt_inference.harness import Adapter

LONG = "It was the best of times, it was the worst of times. " * 5
PAIRS = [
    ("A dog has four", " legs"),
    ("The sky is ", "blue"),
    ("Hel", "lo there"),
    ("", "A whole sentence."),
    ("<|endoftext|><|endoftext|><|endoftext|>", " a"),
    (LONG, " The end"),
]


def requests(arguments):
    return [Instance("loglikelihood", {}, some, 0) for some in arguments]


@pytest.fixture(scope="module", params=["GPT-2's", "a start token", "one that is always added"])
def both(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    copy_gpt2_vocabulary(folder)
    tokenizer = GPT2Tokenizer.from_pretrained(folder)
    if request.param != "GPT-2's":
        tokenizer.add_special_tokens({"bos_token": "<|start|>"})
        tokenizer.add_bos_token = request.param != "a start token"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.4}
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=tokenizer.bos_token_id, **sizes)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return Adapter.create_from_arg_string(
        f"pretrained={folder},dtype=float32", {"batch_size": 1}
    ), HFLM(str(folder), device="cpu", dtype="float32")


def test_loglikelihood(both):
    ours, theirs = (model.loglikelihood(requests(PAIRS)) for model in both)
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


def test_a_continuation_with_no_token_of_its_own_is_refused(both):
    with pytest.raises(ValueError, match="no token of its own"):
        both[0].loglikelihood(requests([("th", "e")]))


def test_rolling_loglikelihood(both):
    texts = [("Short.",), (LONG,)]
    ours, theirs = (model.loglikelihood_rolling(requests(texts)) for model in both)
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_generate_until(both):
    settings = [{"until": stop, "max_gen_toks": 8} for stop in (["\n"], ["e", "t"], "a")]
    asked = [(context, some) for some in settings for context in ("Hello", LONG)]
    ours, theirs = (model.generate_until(requests(asked)) for model in both)
    assert ours == theirs and len(set(ours)) > 2


@pytest.mark.filterwarnings("ignore:using engine")
def test_it_serves_a_fork(out_dir):
    model = fork("rotary").to(DEVICE)
    adapter = Adapter(model, tokenizer=out_dir, dtype="float32")
    ((value, _),) = adapter.loglikelihood(requests([("ab", "cd")]))
    assert value == pytest.approx(sum(stepwise(model, [2, 3], [4, 5])), abs=1e-3)
    (text,) = adapter.generate_until(requests([("ab", {"until": [], "max_gen_toks": 5})]))
    assert text == adapter.gpt.generate("ab", max_new_tokens=5, temperature=0)[0].text
