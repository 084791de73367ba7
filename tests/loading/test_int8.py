"""--dtype=int8. The reference is torch's float32 pass on the weights that the codes stand for."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from helpers import (
    CUDA,
    DEVICE,
    GREEDY,
    KERNELS,
    assert_refused,
    centred,
    graphs_of,
    needs_triton,
    owner,
    random_prompts,
    records,
    tiny_model,
    with_logits,
)

from nanogpt_inference import bench, load, sample
from nanogpt_inference.backends import gpu
from nanogpt_inference.backends.quantization import int8_twin
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.checks import Unavailable
from nanogpt_inference.loading import half
from nanogpt_inference.model import Sampling
from nanogpt_inference.scoring.scoring import Scoring

IDS = [3, 1, 4, 1, 5]


def in_int8(name, **config):
    """Its blocks' weights are such that int8 holds them, so every kernel has the same ones."""
    model = tiny_model(**config)
    for layer, rounded in zip(*map(half.matrices, (model, int8_twin(model))), strict=True):
        if layer is not model.lm_head:
            layer.weight.data = rounded.weight * rounded.scales[:, None]
    return owner(name, model.half() if name == "fused" else model, dtype="int8")


@torch.no_grad()
def plain_logits(gpt, ids):
    text = torch.tensor([ids], device=DEVICE)
    return copy.deepcopy(gpt.model).float()(text, text)[0][0]


def test_each_weight_moves_by_at_most_half_a_step_and_the_model_stays():
    model = tiny_model()
    twin = int8_twin(model)
    torch.testing.assert_close(model.state_dict(), tiny_model().state_dict(), atol=0, rtol=0)
    for layer, codes in zip(*[half.matrices(m.transformer) for m in (model, twin)], strict=True):
        step = layer.weight.abs().amax(1, keepdim=True) / 127
        assert codes.weight.dtype == torch.int8 and (codes.weight.abs().amax(1) == 127).all()
        assert ((codes.weight * codes.scales[:, None] - layer.weight).abs() <= 0.501 * step).all()


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("trouble", ["a huge channel with tiny weights", "logits near -100"])
def test_the_head_keeps_its_precision(name, trouble):
    model = tiny_model(n_layer=1)
    wte, ln_f = model.lm_head.weight.data, model.transformer.ln_f
    if trouble == "logits near -100":
        ln_f.bias.data += 1
        wte -= 1.5
    else:
        wte[:, 0] /= 300
        ln_f.weight.data[0] = 300
    gpt = owner(name, model.half() if name == "fused" else model, dtype="int8")
    for options in ({}, {"logit_bias": {0: 0}}):
        tokens, logits = with_logits(gpt, [IDS], 4, GREEDY, 1, **options)
        expected = plain_logits(gpt, IDS + tokens[0][:-1])[-4:]
        assert centred(logits[0] - expected).std() < 0.04 * expected.std(1).mean()
    assert (logits[0] - expected).mean().abs() < 0.5  # a processor gets the centre added back


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("heads", "width", "rows"),
    [(1, 64, 1), (3, 18, 3), (1, 128, 17)]
    + [(12, 768, rows) for rows in (1, 8, 16, 32, 64, 200)] * CUDA
    + [(25, 1600, rows) for rows in (1, 8, 16, 32, 64)] * CUDA
    + [(16, 1024, 2), (20, 1280, 1), (8, 2048, 8), (18, 2304, 2), (125, 250, 10)] * CUDA,
)
def test_every_batch_size_computes_with_the_rounded_weights(name, heads, width, rows):
    gpt = in_int8(name, n_head=heads, n_embd=width, bias=rows != 3)
    prompts = random_prompts([3, 1, 5] * rows)[:rows]
    tokens, logits = with_logits(gpt, prompts, 4, GREEDY, rows)
    for row in {0, rows // 2, rows - 1}:
        expected = plain_logits(gpt, prompts[row] + tokens[row][:-1])[-4:]
        limit = 0.05 if name == "fused" else 0.01  # the GPU's kernels round the cache too
        assert centred(logits[row] - expected).norm() < limit * expected.norm()


@pytest.mark.parametrize("name", KERNELS)
def test_a_job_with_shared_starts_a_penalty_and_a_slide(name, monkeypatch):
    monkeypatch.setattr(gpu, "LEAST_SAVING", 0)
    gpt = in_int8(name, block_size=48, n_layer=1)
    start = random_prompts([44])[0]
    prompts = [[*start, 1], [*start, 2, 3], [7, 8]]
    request = Request(2, 5, Sampling(1, 20), stride=4, batch_size=4, seed=0, logprobs=True)
    request = replace(request, repetition_penalty=1.2, stop_at_eot=False)
    job = Job(gpt, prompts, request)
    job.plan()
    assert job._prefixes[0] is job._prefixes[1] is not None
    for made in job:
        window = list(prompts[made.prompt_index])
        for token, logprob in zip(made.tokens, made.logprobs, strict=True):
            window = window[4:] if len(window) > 48 else window
            expected = plain_logits(gpt, window)[-1].log_softmax(0)[token].item()
            assert logprob == pytest.approx(expected, abs=0.15)
            window.append(token)
    caches = gpt.runner.caches
    assert {cache.dtype for cache in caches} == {torch.int8 if name == "fused" else torch.float32}

    for score, ids in zip(Scoring(gpt, prompts), prompts, strict=True):
        expected = plain_logits(gpt, ids[:-1]).log_softmax(1)[range(len(ids) - 1), ids[1:]]
        assert score.logprobs == pytest.approx(expected.tolist(), abs=0.15)


@pytest.mark.slow
@needs_triton
def test_a_job_whose_attention_takes_the_longest_row_first(monkeypatch):
    monkeypatch.setattr(gpu.tiles, "decode_attention", lambda *_: (4, 1, 1))
    monkeypatch.setattr(gpu.tiles, "SHORT", 8)
    gpt = in_int8("fused", n_layer=1)
    prompts = random_prompts([2, 15, 7, 1, 11])
    request = Request(1, 4, GREEDY, batch_size=3, logprobs=True, stop_at_eot=False)
    for made, prompt in zip(Job(gpt, prompts, request), prompts, strict=True):
        logits = plain_logits(gpt, prompt + made.tokens[:-1])[-4:]
        expected = logits.log_softmax(1)[range(4), made.tokens]
        assert made.logprobs == pytest.approx(expected.tolist(), abs=0.15)
    assert gpt.runner.rows.order[:2].tolist() == [1, 0]


@pytest.mark.parametrize("penalty", [1, 1.5])
def test_an_update_gives_what_a_new_load_gives(penalty):
    options = {"max_new_tokens": 12, "temperature": 0, "repetition_penalty": penalty}
    gpt = load(tiny_model(0), dtype=torch.int8)
    before = gpt.generate(IDS, **options)
    graphs = dict(graphs_of(gpt))
    other = tiny_model(1)
    gpt.update(other)
    assert (
        before != gpt.generate(IDS, **options) == load(other, dtype="int8").generate(IDS, **options)
    )
    assert graphs_of(gpt) == graphs


def logprobs(gpt):
    made = gpt.generate(IDS, max_new_tokens=3, temperature=0, logprobs=True)[0]
    return made.logprobs + gpt.score(IDS)[0].logprobs


@pytest.mark.parametrize("update", [True, False])
@pytest.mark.parametrize(
    "name", ["h.0.mlp.c_fc.weight", "h.1.attn.c_proj.bias", "ln_f.weight", "wpe.weight"]
)
@pytest.mark.parametrize("in_place", [True, False])
@torch.no_grad()
def test_a_parameter_that_was_changed_counts(in_place, name, update):
    gpt = load(tiny_model(), dtype="int8")
    before = logprobs(gpt)
    place, _, kind = name.rpartition(".")
    layer = gpt.model.transformer.get_submodule(place)
    new = getattr(layer, kind).flip(0)
    getattr(layer, kind).copy_(new) if in_place else setattr(layer, kind, torch.nn.Parameter(new))
    if update:
        gpt.update(gpt.model)
    expected = logprobs(load(gpt.model, dtype="float32"))
    assert logprobs(gpt) == pytest.approx(expected, abs=0.15)
    assert before != pytest.approx(expected, abs=0.15)


def test_rounding_again_and_again_does_not_drift():
    gpt = load(tiny_model(), dtype="int8")
    before = logprobs(gpt)
    weights = copy.deepcopy(gpt.model.state_dict())
    for _ in range(100):
        gpt.update(gpt.model)
        gpt.update(gpt.model.state_dict())
    torch.testing.assert_close(gpt.model.state_dict(), weights, atol=0, rtol=0)
    assert logprobs(gpt) == before


def test_a_deep_copy_has_codes_of_its_own():
    gpt = load(tiny_model(), dtype="int8")
    before, other = logprobs(gpt), copy.deepcopy(gpt)
    other.update(tiny_model(1))
    assert logprobs(other) != logprobs(gpt) == before


@pytest.mark.parametrize("name", ["baseline", "kv_cache", "sampling", "cuda_graphs"])
def test_another_engine_refuses_it(name, cli, out_dir):
    result = cli(sample, f"--out_dir={out_dir}", "--dtype=int8", f"--engine={name}")
    assert_refused(result, f"engine {name}", "int8", "fused")


@pytest.mark.slow
def test_auto_does_not_step_down_from_fused():
    with pytest.raises(Unavailable, match="engine fused .* another `dtype`"):
        load(tiny_model(), dtype="int8", compile=True)


def test_the_command_and_its_output_file(run, tmp_path):
    output = f"--output={tmp_path / 'rows.jsonl'}"
    status, _, err = run([{"prompt": "ab"}], "--dtype=int8", output)
    assert status == 0 and (CUDA or "int8 weights" in err[-1])
    assert len(records((tmp_path / "rows.jsonl").read_text())) == 2
    assert_refused(run([{"prompt": "ab"}], "--dtype=auto", output), "--dtype, int8")


@pytest.mark.slow
def test_the_benchmark_counts_its_bytes_and_skips_the_others(cli, out_dir, tmp_path):
    def rows(dtype):
        arguments = ["--engines=kv_cache,transformers,fused", "--batch_sizes=1", "--repeats=1"]
        arguments += [f"--out_dir={out_dir}", f"--results_dir={tmp_path}", "--ragged=0"]
        assert cli(bench, *arguments, f"--dtype={dtype}")[0] == 0
        results = json.loads((tmp_path / "results.json").read_text())
        return results["setup"]["dtype"], results["rows"]

    dtype, (kv_cache, peer, fused) = rows("int8")
    assert (dtype, fused["status"]) == ("int8", "ok")
    assert "cannot run int8" in kv_cache["status"] and "cannot run int8" in peer["status"]
    half = rows("auto")[1][-1]
    share = fused["gb_per_s"] * fused["step_us"] / (half["gb_per_s"] * half["step_us"])
    assert 0.5 < share < 0.7
