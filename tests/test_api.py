"""The front door."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from helpers import (
    CACHED,
    DEVICE,
    ROOT,
    SEPARATOR,
    collect,
    graphs_of,
    owner,
    random_prompts,
    tiny_model,
)

from nanogpt_inference import load, sample

pytestmark = pytest.mark.filterwarnings("ignore:using engine")


def test_generate_stream_and_the_command_agree(out_dir, cli):
    gpt, options = (
        load(out_dir / "ckpt.pt"),
        {"max_new_tokens": 30, "temperature": 3, "seed": 3, "stop": ["E", "=1"]},
    )
    (one,) = gpt.generate("ab", **options)
    assert gpt.generate(["你", "ab"], **options)[1].text == one.text != ""
    pieces = list(gpt.stream("ab", **options))
    assert "".join(pieces) == one.text and len(pieces) > 1
    flags = [
        "--max_new_tokens=30",
        "--temperature=3",
        "--seed=3",
        "--stop=E",
        "--stop==1",
        "--num_samples=1",
    ]
    assert (
        cli(sample, f"--out_dir={out_dir}", "--start=ab", *flags)[1] == "ab" + one.text + SEPARATOR
    )


def test_scores_agree_with_generated_logprobs(out_dir):
    gpt = load(out_dir, dtype=torch.float32)
    made, greedy = (
        gpt.generate("ab", max_new_tokens=9, temperature=t, logprobs=True, seed=0)[0]
        for t in (9, 0)
    )
    first, second = gpt.score(["ab", "ab"], continuations=[made.text, greedy.text])
    assert (first.tokens, first.greedy, second.greedy) == (made.tokens, False, True)
    assert first.logprobs == pytest.approx(made.logprobs, abs=1e-3)
    assert gpt.score("ab", made.text)[0].logprobs == pytest.approx(
        gpt.score("ab" + made.text)[0].logprobs[1:], abs=1e-3
    )


def test_it_keeps_its_cache_and_survives_an_abandoned_stream(out_dir):
    gpt = load(out_dir, dtype="float32")
    expected = gpt.generate("ab", seed=0, max_new_tokens=40, temperature=3)
    runner, graphs = gpt.runner, dict(graphs_of(gpt))
    stream = gpt.stream("ab", seed=0, max_new_tokens=40, temperature=3)
    first = next(stream)
    assert gpt.generate("ab", seed=0, max_new_tokens=40, temperature=3) == expected
    assert gpt.runner is runner and graphs_of(gpt) == graphs
    assert first + "".join(stream) == expected[0].text
    assert max(len(repr(x)) for x in (gpt, gpt.tokenizer, *expected, *gpt.score("ab" * 500))) < 200


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_samples", 2.0),
        ("max_new_tokens", "5"),
        ("max_new_tokens", True),
        ("temperature", "1"),
        ("top_k", 2.5),
        ("top_k", True),
        ("top_p", "0.9"),
        ("stop", 7),
        ("stop", ["a", None]),
        ("stop_at_eot", "no"),
        ("stride", 1.5),
        ("batch_size", 2.0),
        ("seed", 1.5),
        ("repetition_penalty", 0),
        ("logprobs", "yes"),
    ],
)
def test_a_wrong_type_is_refused_by_name(out_dir, name, value):
    with pytest.raises(ValueError, match=name):
        load(out_dir, engine="kv_cache").stream("ab", **{name: value})


def test_other_mistakes(out_dir):
    gpt = load(out_dir, engine="kv_cache")
    for call, words in [
        (lambda: gpt.generate(["a", 7]), "prompt 1 must be a string"),
        (lambda: gpt.generate(None), "list of one or more"),
        (lambda: gpt.stream(["a"]), "must be a string"),
        (lambda: gpt.stream("a", num_samples=2), "one sample"),
        (lambda: gpt.score(["a", "b"], "c"), "as many continuations"),
        (lambda: gpt.score("a", [{}]), "continuation of prompt 0"),
        (lambda: gpt.score("a", {"x": "c"}), "continuations must be a list"),
        (lambda: load(7), "name or a path"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.raises(TypeError, match="'max_tokens'.*max_new_tokens"):
        gpt.generate("a", max_tokens=5)


def test_greedy_text_leaves_torchs_generator_alone(out_dir):
    gpt, state = load(out_dir), torch.get_rng_state()
    gpt.generate("ab", temperature=0, max_new_tokens=3)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_in_a_thread_that_outlives_the_main_one_and_with_a_bare_stderr(out_dir):
    program = f"""
import sys, threading, types
from nanogpt_inference import load
from nanogpt_inference.kernels.cpu import calls
calls.LONG_CALL = 0  # as for a large model
gpt = load({str(out_dir)!r}, device={DEVICE!r})
def late():
    threading.main_thread().join()
    sys.stderr = types.SimpleNamespace(write=sys.stdout.write, flush=lambda: None)
    print(len(gpt.score(["ab" * 200] * 400)), len(gpt.generate("ab", max_new_tokens=2)))
threading.Thread(target=late).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "400 1\n", done.stderr


WILD = {"max_new_tokens": 30, "temperature": 3, "seed": 1, "repetition_penalty": 1.3}


def texts(gpt):
    return [sample.text for sample in gpt.generate(["ab", "c"], num_samples=2, **WILD)]


@pytest.mark.parametrize("name", ["auto", "kv_cache"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_torchs_default_dtype_changes_nothing(dtype, name, out_dir):
    gpt = load(out_dir, engine=name)
    expected = texts(gpt), gpt.score("abc")
    torch.set_default_dtype(dtype)
    try:
        for model in (gpt, load(out_dir, engine=name)):
            assert (texts(model), model.score("abc")) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_loading_the_same_weights_again_keeps_the_text(out_dir):
    saved = torch.load(out_dir / "ckpt.pt")
    saved["model"]["transformer.wte.weight"] += 1  # logits far from zero, for the penalty
    saved["model"]["transformer.ln_f.weight"][::2] *= 3
    torch.save(saved, out_dir / "ckpt.pt")
    gpt = load(out_dir)
    expected = texts(gpt)
    rounded = {name: weight.clone() for name, weight in gpt.model.state_dict().items()}
    for state in (saved["model"], rounded, saved["model"]):
        gpt.model.load_state_dict(state)
        assert texts(gpt) == expected


@pytest.mark.parametrize("name", ["baseline", *CACHED])
def test_an_owner_can_be_copied_and_its_cache_goes_with_it_at_once(name):
    original, prompts = owner(name, tiny_model()), random_prompts([3, 1, 5])
    assert collect(original, prompts, 4) == collect(copy.deepcopy(original), prompts, 4)
    cache = weakref.ref(original.runner.cache)
    gc.disable()
    try:
        del original
        assert cache() is None
    finally:
        gc.enable()
