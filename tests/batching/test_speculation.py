"""With any draft, a sample is the one that the model makes alone."""

import copy
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    CUDA,
    DEVICE,
    FUSED,
    GPT2,
    assert_refused,
    needs_triton,
    owner,
    random_prompts,
    records,
    tiny_model,
)

from nanogpt_inference import load, sample
from nanogpt_inference.backends.rows import CHUNK
from nanogpt_inference.batching import speculation
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.runner import ModelRunner
from nanogpt_inference.model import Sampling

SIZES = {"block_size": 64}


def draft_for(model, kind, **sizes):
    module = tiny_model(seed=7, **SIZES | sizes) if kind == "random" else copy.deepcopy(model)
    if kind == "bad":
        for p in module.parameters():
            p.data += 0.1 * torch.randn_like(p)
    draft = load(module, device=DEVICE, dtype="int8")
    if kind == "broken":
        draft.model.transformer.wpe.weight.data[5:] = torch.inf
    return draft


def with_draft(model, draft, name=FUSED):
    gpt = owner(name, model)
    gpt.draft = draft
    return gpt


def assert_same(made, expected):
    for a, b in zip(made, expected, strict=True):
        rounded = {"logprobs": None, "top_logprobs": None, "stop_logprob": None}
        assert replace(a, **rounded) == replace(b, **rounded)
        for name in rounded:
            x, y = (torch.tensor(getattr(one, name) or 0.0) for one in (a, b))
            torch.testing.assert_close(x, y, atol=1e-3, rtol=0)


def random_request(pick):
    return Request(
        num_samples=pick.choice([1, 2]),
        max_new_tokens=pick.choice([0, 1, 2, 7, 40, 80]),
        sampling=Sampling(pick.choice([0, 0.7, 2]), pick.choice([None, 5]), pick.choice([1, 0.8])),
        stop=pick.choice(["", "1 2"]),
        stop_at_eot=pick.random() < 0.5,
        stop_token_ids=pick.sample(range(64), pick.choice([0, 2])),
        include_stop=pick.random() < 0.5,
        repetition_penalty=pick.choice([1, 1.5]),
        logit_bias=pick.choice([None, {3: 2.0, 5: -torch.inf}]),
        top_logprobs=pick.choice([0, 2]),
        logprobs=pick.random() < 0.5,
        window=pick.choice([None, 30]),
        stride=pick.choice([1, 9]),
        seed=pick.randrange(100),
        batch_size=1,
    )


@pytest.mark.parametrize("kind", ["good", "bad", "random"])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore")
def test_any_draft_gives_the_same_samples(kind, seed, monkeypatch):
    pick, model = random.Random(seed), tiny_model(**SIZES)
    if seed % 2:  # never give up
        monkeypatch.setattr(speculation, "GUESSES", {0.5: 4, 0: 2})
    draft = draft_for(model, kind, block_size=pick.choice([20, 100]), n_layer=1)
    gpt, alone = with_draft(model, draft), owner(FUSED, model)
    checked = 0
    for _ in range(3 if CUDA else 8):
        request = random_request(pick)
        prompts = random_prompts(pick.choices([1, 2, 9, 29, 70], k=3), 64, seed)
        own = {1: replace(random_request(pick), logit_bias=None)}
        job = Job(gpt, prompts, request, own)
        assert_same(job, Job(alone, prompts, request, own))
        checked += job.draft.checked
    assert checked > 0


@pytest.mark.slow
@needs_triton
@pytest.mark.skipif(CUDA, reason="the other tests run these kernels")
def test_so_do_the_triton_kernels():
    model = tiny_model(n_layer=1, n_embd=16)
    request = Request(1, 7, Sampling(1, 9), seed=0, stop_at_eot=False, logprobs=True)
    job = Job(with_draft(model, owner("fused", model), "fused"), [[1]], request)
    assert_same(job, Job(owner("fused", model), [[1]], request))
    assert job.draft.kept == job.draft.checked == 5


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each pass in which a target checks guesses."""
    counts, extend = [], ModelRunner.extend

    def counted(runner, tokens, n):
        counts.extend([tokens] * (tokens == n))
        extend(runner, tokens, n)

    monkeypatch.setattr(ModelRunner, "extend", counted)
    return counts


def test_a_good_draft_gives_several_tokens_a_pass(passes):
    model = tiny_model(**SIZES)
    request = Request(1, 60, Sampling(1), stop_at_eot=False, seed=0, repetition_penalty=2)
    job = Job(with_draft(model, draft_for(model, "good")), [[1]], request)
    list(job)
    assert len(passes) < 20 and job.draft.kept > 0.85 * job.draft.checked


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("good", {"num_samples": 2}, "one row"),
        ("good", {"logits_processor": lambda ids, scores: scores}, "logits_processor"),
        ("good", {"window": 9, "num_samples": 2, "batch_size": 1}, "past a window of 9"),
        ("random", {"num_samples": 3, "batch_size": 1}, "guesses were right"),
        ("broken", {"num_samples": 3, "batch_size": 1}, "guesses were right"),
        ("hook", {}, "the fused engine"),
    ],
)
def test_where_it_cannot_pay_it_goes_on_without_and_says_so_once(kind, options, words):
    model = tiny_model(**SIZES)
    draft = draft_for(model, kind)
    gpt, alone = with_draft(model, draft, "auto"), owner("auto", model)
    if kind == "hook":
        model.lm_head.register_forward_hook(lambda *_: None)
    request = Request(max_new_tokens=50, sampling=Sampling(0), stop_at_eot=False, **options)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        assert_same(Job(gpt, [[1]], request), Job(alone, [[1]], request))
    (notice,) = [str(n.message) for n in notices if "`draft`" in str(n.message)]
    assert words in notice


def test_an_overflow_names_its_prompt():
    model = tiny_model(**SIZES)
    draft = draft_for(model, "good")
    model.transformer.wpe.weight.data[6] = torch.inf
    request = Request(1, 9, Sampling(0), stop_at_eot=False)
    with pytest.raises(FloatingPointError, match="prompt 0"):
        list(Job(with_draft(model, draft), [[1]], request))


def test_streams_that_take_turns_with_other_calls_and_a_prompt_that_grows(out_dir):
    model = tiny_model(vocab_size=40, **SIZES)
    gpt, alone = (load(model, tokenizer=out_dir, dtype="float32", draft=d) for d in (model, None))
    options = {"max_new_tokens": 14, "temperature": 2, "seed": 0}
    text = "ab"
    for turn in range(4):
        pieces = []
        for piece in gpt.stream(text, cache_prompt=True, **options):
            pieces.append(piece)
            if turn == 1:
                gpt.generate("cd", **options)
        assert len(pieces) > 1
        assert "".join(pieces) == alone.generate(text, **options)[0].text
        text += "".join(pieces)[: 9 + turn] + "a"


def test_the_first_tokens_come_after_one_round_and_the_rest_in_chunks():
    model = tiny_model(block_size=128)
    request = Request(1, 120, Sampling(1), stop_at_eot=False, seed=0)
    job = Job(with_draft(model, draft_for(model, "good")), [[1]], request)
    lengths = [len((ended or job.running)[0].tokens) for ended in job.batches(range(1))]
    assert lengths[0] <= 4 and max(np.diff(lengths)) <= CHUNK + 5


@pytest.mark.filterwarnings("ignore:going on without")
def test_calls_with_one_row_and_with_several_keep_one_cache():
    model = tiny_model(**SIZES)
    gpt = with_draft(model, draft_for(model, "good"))
    runners = set()
    for rows in (3, 1, 3, 1):
        list(Job(gpt, [[1]], Request(rows, 9)))
        runners.add(gpt.runner)
    assert len(runners) == 1


def test_a_draft_with_other_ids_or_no_fused_engine_is_refused(out_dir):
    with pytest.raises(ValueError, match="`draft` has other token ids"):
        load(out_dir, draft=tiny_model())
    with pytest.raises(ValueError, match="`draft` needs the fused engine"):
        load(out_dir, engine="kv_cache", draft=out_dir)


def test_the_command_and_a_file_that_was_begun_without_it(run, out_dir, tmp_path):
    lines, file = [{"prompt": "ab"}, {"prompt": "c"}], tmp_path / "rows.jsonl"
    run(lines, f"--output={file}")
    whole = file.read_text()
    file.write_text(whole[: len(whole) // 3])
    status, _, err = run(lines, f"--output={file}", f"--draft={out_dir}", "--batch_size=1")
    assert (status, file.read_text()) == (0, whole) and "% of guesses kept" in err[-1]
    assert_refused(run(lines, f"--draft={out_dir}", "--score"), "--draft")


def test_one_sample_is_the_default(cli, out_dir):
    flags = [f"--out_dir={out_dir}", f"--draft={out_dir}", "--format=jsonl", "--max_new_tokens=4"]
    assert len(records(cli(sample, *flags)[1])) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["auto", "int8"])
@torch.no_grad()
def test_real_gpt2_has_transformers_logprobs(dtype, reference):
    gpt = load(GPT2, dtype=dtype, draft=GPT2)
    (made,) = gpt.generate("The sea", max_new_tokens=20, logprobs=True, seed=0, stop_at_eot=False)
    ids = gpt.tokenizer.encode("The sea") + made.tokens
    table = reference(torch.tensor([ids[:-1]])).logits[0, 1:].log_softmax(1)
    expected = table[range(20), made.tokens].tolist()
    assert made.logprobs == pytest.approx(expected, abs=0.3 if dtype == "int8" else 0.05)
