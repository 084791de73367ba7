"""The package inside other people's programs: their settings, threads, weights and functions."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import (
    CACHED,
    CUDA,
    ENGINES,
    GREEDY,
    NUMBERS,
    collect,
    decoder,
    engine,
    needs_gpu,
    plain_greedy,
    random_prompts,
    spelled,
    tiny_model,
)

import model as model_py
import sample
from model import Decoder, Engine, Sampling, sample_by_sorting
from nanogpt_inference import load
from nanogpt_inference.backends.choice import backend_of
from nanogpt_inference.backends.linear import Linear
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.scoring.scoring import Scoring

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
    saved["model"]["transformer.wte.weight"] += 1  # so that centring matters
    saved["model"]["transformer.ln_f.weight"][::2] *= 3
    torch.save(saved, out_dir / "ckpt.pt")
    gpt = load(out_dir)
    expected = texts(gpt)
    centred = {name: weight.clone() for name, weight in gpt.model.state_dict().items()}
    for state in (saved["model"], centred, saved["model"]):
        gpt.model.load_state_dict(state)
        assert texts(gpt) == expected


def run(decoder, request, own=None):
    job = Job(decoder, NUMBERS, spelled(random_prompts([3, 1, 5])), request, own)
    return [sample.tokens for sample in job]


def test_a_sampler_that_wraps_ours_repeats_by_the_seed():
    model, request = tiny_model(), Request(2, 9, Sampling(2, 20, 0.9), seed=1)
    wrapped = Engine(cache=True, sampler=lambda *arguments: sample_by_sorting(*arguments))
    assert run(Decoder(model, wrapped), request) == run(decoder("kv_cache", model), request)


@pytest.mark.parametrize("name", ENGINES[4:])
@pytest.mark.parametrize("part", ["prefill", "decode", "sampler"])
def test_a_replaced_part_of_fused_runs_and_gives_the_same_text(name, part, recwarn):
    model = tiny_model(n_layer=1, n_embd=8, n_head=1)
    fused, calls = engine(name, model), []

    def spy(function, *arguments):
        calls.append(part)
        return function(*arguments)

    changed = Decoder(model, replace(fused, **{part: partial(spy, getattr(fused, part))}))
    request = Request(1, 3, Sampling(2, 20, 0.9), seed=1)
    assert run(changed, request) == run(Decoder(model, fused), request) and calls
    is_fused = isinstance(backend_of(changed), fused.backend)
    is_warned = any("padded" in str(w.message) for w in recwarn)
    assert (is_fused, is_warned) == (part == "sampler", part != "sampler")


def own_sampler_on(name, model, sampler):
    return Decoder(model, replace(engine(name, model), sampler=sampler))


@pytest.mark.parametrize("name", ["baseline", *CACHED])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_sampler_may_return_its_tokens(name, shape):
    model = tiny_model()
    d = own_sampler_on(name, model, lambda logits, *_: logits.argmax(1).view(shape))
    expected = [plain_greedy(model, prompt, 6) for prompt in random_prompts([3, 1, 5])]
    request = Request(1, 6, stop_at_eot=False)
    assert run(d, request) == expected
    assert run(d, request, {1: replace(request, sampling=Sampling(3, 4))}) == expected
    assert collect(d, random_prompts([3, 1, 5]), 6, Sampling()) == expected


@pytest.mark.parametrize("name", CACHED)
def test_a_sampler_that_appends_and_returns_its_tokens_adds_them_once(name):
    model = tiny_model()
    ours = engine(name, model).sampler

    def both(logits, sampling, batch):
        ours(logits, sampling, batch)
        return batch.last

    expected = run(decoder(name, model), Request(1, 6, GREEDY))
    assert run(own_sampler_on(name, model, both), Request(1, 6, GREEDY)) == expected


def test_a_sampler_that_returns_something_else_is_refused():
    d = own_sampler_on("kv_cache", tiny_model(), lambda logits, *_: logits)
    with pytest.raises(ValueError, match="must return 3 token ids"):
        run(d, Request(1, 6))


@pytest.mark.parametrize("name", ["baseline", *CACHED])
def test_a_sampler_sees_the_same_logits_whether_or_not_the_prompts_settings_differ(name):
    seen = set()

    def favour_7(logits, sampling, batch):
        seen.add(sampling)
        bias = 1000.0 * (torch.arange(logits.size(1), device=logits.device) == 7)
        sample_by_sorting(logits + bias * (batch.pos % 2)[:, None], sampling, batch)

    d = own_sampler_on(name, tiny_model(), favour_7)
    requests = [
        Request(2, 6, s, seed=1) for s in (GREEDY, Sampling(0.8, 2), Sampling(2, None, 0.3))
    ]
    together = run(d, requests[0], dict(enumerate(requests)))
    assert seen == {request.sampling for request in requests}
    for i, request in enumerate(requests):
        assert together[2 * i : 2 * i + 2] == run(d, request)[2 * i : 2 * i + 2]
    assert all(tokens[1::2] == [7] * 3 for tokens in together)


def test_torchs_seed_between_two_batches_repeats_the_second():
    request = Request(4, 9, Sampling(3), batch_size=2)
    job, runs = Job(decoder("kv_cache", tiny_model()), NUMBERS, ["1"], request), []
    for before in (1, 2, 7):
        torch.manual_seed(before)
        torch.rand(3)
        job.run(0)
        torch.manual_seed(7)
        runs.append(job.run(2))
    assert runs[0] == runs[1] == runs[2]
    torch.manual_seed(1)
    in_two_batches = job.run(0) + job.run(2)
    torch.manual_seed(1)
    assert in_two_batches == list(job)


@pytest.mark.parametrize("name", ["kv_cache"] + ["cuda_graphs", "fused"] * CUDA)
@pytest.mark.parametrize("models", [1, 2])
def test_threads_score_and_generate_while_others_capture(name, models):
    decoders = [decoder(name, tiny_model(seed, block_size=200)) for seed in range(models)]
    prompts = spelled(random_prompts([9, 30, 2]))
    scores = [list(Scoring(d, NUMBERS, prompts)) for d in decoders]
    greedy = plain_greedy(decoders[0].model, [1, 2], 5)
    settings = torch.backends.cuda.cudnn_sdp_enabled()

    def generate():
        for rows in range(1, 12):  # each batch size makes a new table, and captures again
            request = Request(rows, 5, GREEDY, stop_at_eot=False)
            assert next(iter(Job(decoders[0], NUMBERS, ["1 2"], request))).tokens == greedy

    def score():
        for _ in range(30):
            assert list(Scoring(decoders[-1], NUMBERS, prompts)) == scores[-1]

    def generate_with_the_last():
        for rows in range(1, 12):
            list(Job(decoders[-1], NUMBERS, prompts, Request(rows, 5, Sampling(1, 9))))

    with ThreadPoolExecutor(4) as pool:
        for done in [pool.submit(f) for f in (generate, score, score, generate_with_the_last)]:
            done.result()
    assert torch.backends.cuda.cudnn_sdp_enabled() == settings


def test_two_threads_leave_torchs_attention_setting_as_it_was():
    second_is_in, first_is_out = threading.Event(), threading.Event()

    def second():
        with model_py._attention_without_cudnn():
            second_is_in.set()
            first_is_out.wait()

    thread = threading.Thread(target=second)
    with model_py._attention_without_cudnn():
        thread.start()
        assert not second_is_in.wait(0.1) and not torch.backends.cuda.cudnn_sdp_enabled()
    first_is_out.set()
    thread.join()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("name", ["baseline", *CACHED])
def test_a_decoder_can_be_copied_and_its_cache_goes_with_it_at_once(name):
    original, request = decoder(name, tiny_model()), Request(1, 4, GREEDY)
    assert run(original, request) == run(copy.deepcopy(original), request)
    cache = weakref.ref(original.attached["runner"].cache)
    gc.disable()
    try:
        del original
        assert cache() is None
    finally:
        gc.enable()


@pytest.mark.skipif(not Linear.onednn, reason="needs oneDNN")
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
def test_a_gpus_decoders_share_one_lock():
    assert decoder("fused", tiny_model()).lock is decoder("kv_cache", tiny_model()).lock
