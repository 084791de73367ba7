"""The package inside other people's programs: their settings, threads, weights and functions."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from helpers import (
    CACHED,
    CUDA,
    GREEDY,
    LESSON,
    collect,
    lesson_engine,
    needs_gpu,
    owner,
    plain_greedy,
    random_prompts,
    spelled,
    tiny_model,
)

from nanogpt_inference import common, load, sample
from nanogpt_inference.backends.linear import ONEDNN, Linear
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.model import Engine, Sampling, sample_by_sorting

pytestmark = pytest.mark.filterwarnings("ignore:using engine")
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


def run(gpt, request, own=None):
    job = Job(gpt, spelled(random_prompts([3, 1, 5])), request, own)
    return [sample.tokens for sample in job]


def test_a_sampler_that_wraps_ours_repeats_by_the_seed():
    model, request = tiny_model(), Request(2, 9, Sampling(2, 20, 0.9), seed=1)
    wrapped = Engine(cache=True, sampler=lambda *arguments: sample_by_sorting(*arguments))
    assert run(owner(wrapped, model), request) == run(owner("kv_cache", model), request)


def own_sampler_on(name, model, sampler):
    return owner(replace(lesson_engine(name, model), sampler=sampler), model)


@pytest.mark.parametrize("name", LESSON)
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_sampler_may_return_its_tokens(name, shape):
    model = tiny_model()
    gpt = own_sampler_on(name, model, lambda logits, *_: logits.argmax(1).view(shape))
    expected = [plain_greedy(model, prompt, 6) for prompt in random_prompts([3, 1, 5])]
    request = Request(1, 6, stop_at_eot=False)
    assert run(gpt, request) == expected
    assert run(gpt, request, {1: replace(request, sampling=Sampling(3, 4))}) == expected
    assert collect(gpt, random_prompts([3, 1, 5]), 6, Sampling()) == expected


def test_a_sampler_that_returns_something_else_is_refused():
    gpt = own_sampler_on("kv_cache", tiny_model(), lambda logits, *_: logits)
    with pytest.raises(ValueError, match="must return a tensor of 3 token ids"):
        run(gpt, Request(1, 6))


@pytest.mark.parametrize("name", LESSON)
def test_a_sampler_sees_the_same_logits_whether_or_not_the_prompts_settings_differ(name):
    seen = set()

    def favour_7(logits, sampling, batch):
        seen.add(sampling)
        bias = 1000.0 * (torch.arange(logits.size(1), device=logits.device) == 7)
        return sample_by_sorting(logits + bias * (batch.pos % 2)[:, None], sampling, batch)

    gpt = own_sampler_on(name, tiny_model(), favour_7)
    requests = [
        Request(2, 6, s, seed=1) for s in (GREEDY, Sampling(0.8, 2), Sampling(2, None, 0.3))
    ]
    together = run(gpt, requests[0], dict(enumerate(requests)))
    assert seen == {request.sampling for request in requests}
    for i, request in enumerate(requests):
        assert together[2 * i : 2 * i + 2] == run(gpt, request)[2 * i : 2 * i + 2]
    assert all(tokens[1::2] == [7] * 3 for tokens in together)


@pytest.mark.parametrize("name", ["kv_cache"] + ["cuda_graphs", "fused"] * CUDA)
@pytest.mark.parametrize("models", [1, 2])
def test_threads_score_and_generate_while_others_capture(name, models):
    gpts = [owner(name, tiny_model(seed, block_size=200)) for seed in range(models)]
    prompts = spelled(random_prompts([9, 30, 2]))
    scores = gpts[-1].score(prompts)
    greedy = plain_greedy(gpts[0].model, [1, 2], 5)
    settings = torch.backends.cuda.cudnn_sdp_enabled()

    def generate():
        options = {"max_new_tokens": 5, "temperature": 0, "stop_at_eot": False}
        for rows in range(1, 12):  # each batch size makes a new runner, and captures again
            assert gpts[0].generate("1 2", num_samples=rows, **options)[0].tokens == greedy

    def score():
        for _ in range(30):
            assert gpts[-1].score(prompts) == scores

    def generate_with_the_last():
        for rows in range(1, 12):
            list(gpts[-1].iterate(prompts, num_samples=rows, max_new_tokens=5, top_k=9))

    with ThreadPoolExecutor(4) as pool:
        for done in [pool.submit(f) for f in (generate, score, score, generate_with_the_last)]:
            done.result()
    assert torch.backends.cuda.cudnn_sdp_enabled() == settings


def test_two_threads_leave_torchs_attention_setting_as_it_was(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    second_is_in, first_is_out = threading.Event(), threading.Event()

    def second():
        with common.generating(torch.device("cuda")):
            second_is_in.set()
            first_is_out.wait()

    thread = threading.Thread(target=second)
    with common.generating(torch.device("cuda")):
        thread.start()
        assert not second_is_in.wait(0.1) and not torch.backends.cuda.cudnn_sdp_enabled()
    first_is_out.set()
    thread.join()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("name", ["baseline", *CACHED])
def test_an_owner_can_be_copied_and_its_cache_goes_with_it_at_once(name):
    original, request = owner(name, tiny_model()), Request(1, 4, GREEDY)
    assert run(original, request) == run(copy.deepcopy(original), request)
    cache = weakref.ref(original.runner.cache)
    gc.disable()
    try:
        del original
        assert cache() is None
    finally:
        gc.enable()


@pytest.mark.skipif(not ONEDNN, reason="needs oneDNN")
@pytest.mark.parametrize(("width", "most"), [(128, 0), (512, 32)])
@torch.no_grad()
def test_onednn_sees_no_small_model_and_few_shapes(width, most, monkeypatch):
    product, shapes = torch.ops.mkldnn._linear_pointwise, set()

    def spy(x, *rest):
        shapes.add(x.shape)
        return product(x, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", spy)
    layer = Linear(width, width)
    for rows in range(1, 200):
        x = torch.randn(1, rows, width)
        torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
    assert most / 2 <= len(shapes) <= most


def test_the_last_line_gives_the_time_to_get_ready_apart(cli, out_dir, monkeypatch):
    from nanogpt_inference.batching import runner
    from nanogpt_inference.terminal import output

    clock = [0.0]
    original = runner.ModelRunner.__init__

    def slowly(*arguments):
        clock[0] += 100
        original(*arguments)

    def now():
        clock[0] += 1e-4
        return clock[0]

    monkeypatch.setattr(runner.ModelRunner, "__init__", slowly)
    monkeypatch.setattr(output.time, "perf_counter", now)
    last = cli(sample, f"--out_dir={out_dir}", "--max_new_tokens=5")[2][-1]
    assert "50 tokens in 0.00 s" in last and "100.00 s more to get ready" in last


@needs_gpu
def test_a_gpus_models_share_one_lock():
    assert owner("fused", tiny_model()).lock is owner("kv_cache", tiny_model()).lock
