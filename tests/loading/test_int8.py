"""--dtype=int8. The reference is torch's float32 pass on the model's rounded weights."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from helpers import (
    CUDA,
    DEVICE,
    GREEDY,
    NUMBERS,
    assert_refused,
    engine,
    needs_triton,
    random_prompts,
    records,
    tiny_model,
    with_logits,
)

import bench
import sample
from model import GPT, Decoder, Sampling
from nanogpt_inference import engines, load
from nanogpt_inference.backends import gpu
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.loading import half
from nanogpt_inference.loading.int8 import use_int8
from nanogpt_inference.scoring.scoring import Scoring

KERNELS = [pytest.param("fused", marks=needs_triton)] + ["fused_cpu"] * (not CUDA)
IDS = [3, 1, 4, 1, 5]


def rounded(name, **config):
    model = tiny_model(dtype=torch.float16 if name == "fused" else torch.float32, **config)
    use_int8(model)
    return model


@torch.no_grad()
def plain_logits(model, ids):
    text = torch.tensor([ids], device=DEVICE)
    return copy.deepcopy(model).float()(text, text)[0][0]


def test_each_weight_moves_by_at_most_half_a_step_and_both_forms_have_that_value():
    original, model = tiny_model(), tiny_model()
    use_int8(model)
    forms = [half.matrices(m.transformer) for m in (original, model, model.int8)]
    for before, after, codes in zip(*forms, strict=True):
        step = before.weight.abs().amax(1, keepdim=True) / 127
        assert ((after.weight - before.weight).abs() <= 0.65 * step).all()
        assert codes.weight.dtype == torch.int8 and (codes.weight.abs().amax(1) == 127).all()
        values = codes.weight * codes.scales[:, None]
        torch.testing.assert_close(after.weight.float(), values, rtol=5e-4, atol=0)


def test_a_huge_channel_with_tiny_weights_keeps_its_precision_in_the_head():
    model = tiny_model()
    model.lm_head.weight.data[:, 0] /= 300
    model.transformer.ln_f.weight.data[0] = 300
    x = torch.randn(50, 64, device=DEVICE)
    expected = model.head(x)
    use_int8(model)
    assert (model.head(x) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("heads", "width", "rows"),
    [(1, 64, 1), (3, 18, 3), (1, 128, 17)]
    + [(12, 768, rows) for rows in (1, 8, 16, 32, 64, 200)] * CUDA
    + [(25, 1600, rows) for rows in (1, 8, 16, 32, 64)] * CUDA
    + [(16, 1024, 2), (20, 1280, 1), (8, 2048, 8), (18, 2304, 2), (125, 250, 10)] * CUDA,
)
def test_every_batch_size_computes_with_the_rounded_weights(name, heads, width, rows):
    model = rounded(name, n_head=heads, n_embd=width, bias=rows != 3)
    prompts = random_prompts([3, 1, 5] * rows)[:rows]
    tokens, logits = with_logits(model, engine(name, model), prompts, 4, GREEDY, rows)
    for row in {0, rows // 2, rows - 1}:
        expected = plain_logits(model, prompts[row] + tokens[row][:-1])[-4:]
        limit = 0.05 if name == "fused" else 0.005  # the GPU's kernels round the cache too
        assert (logits[row] - expected).norm() < limit * expected.norm()


@pytest.mark.parametrize("name", KERNELS)
def test_a_job_with_shared_starts_a_penalty_and_a_slide(name, monkeypatch):
    monkeypatch.setattr(gpu, "LEAST_SAVING", 0)
    model = rounded(name, block_size=48, n_layer=1)
    start = random_prompts([44])[0]
    prompts = [[*start, 1], [*start, 2, 3], [7, 8]]
    request = Request(2, 5, Sampling(1, 20), stride=4, batch_size=4, seed=0, logprobs=True)
    request = replace(request, repetition_penalty=1.2, stop_at_eot=False)
    decoder = Decoder(model, engine(name, model))
    job = Job(decoder, NUMBERS, prompts, request)
    assert job._prefixes[0] is job._prefixes[1] is not None
    for made in job:
        window = list(prompts[made.prompt_index])
        for token, logprob in zip(made.tokens, made.logprobs, strict=True):
            window = window[4:] if len(window) > 48 else window
            expected = plain_logits(model, window)[-1].log_softmax(0)[token].item()
            assert logprob == pytest.approx(expected, abs=0.15)
            window.append(token)
    caches = decoder.cache
    assert {cache.dtype for cache in caches} == {torch.int8 if name == "fused" else torch.float32}

    for score, ids in zip(Scoring(decoder, NUMBERS, prompts), prompts, strict=True):
        expected = plain_logits(model, ids[:-1]).log_softmax(1)[range(len(ids) - 1), ids[1:]]
        assert score.logprobs == pytest.approx(expected.tolist(), abs=0.15)


@needs_triton
def test_a_job_whose_attention_takes_the_longest_row_first(monkeypatch):
    monkeypatch.setattr(gpu.tiles, "decode_attention", lambda *_: (4, 1, 1))
    monkeypatch.setattr(gpu.tiles, "SHORT", 8)
    model = rounded("fused", n_layer=1)
    prompts = random_prompts([2, 15, 7, 1, 11])
    request = Request(1, 4, GREEDY, batch_size=3, logprobs=True, stop_at_eot=False)
    decoder = Decoder(model, engine("fused", model))
    for made, prompt in zip(Job(decoder, NUMBERS, prompts, request), prompts, strict=True):
        logits = plain_logits(model, prompt + made.tokens[:-1])[-4:]
        expected = logits.log_softmax(1)[range(4), made.tokens]
        assert made.logprobs == pytest.approx(expected.tolist(), abs=0.15)
    assert decoder.attached["runner"].rows.order[:2].tolist() == [1, 0]


@needs_triton
def test_a_pass_of_ones_own_gets_the_plain_cache():
    model = rounded("fused")
    own = replace(engine("fused", model), decode=GPT.decode)
    tokens, logits = with_logits(model, own, [IDS], 3, GREEDY, 1)
    expected = plain_logits(model, IDS + tokens[0][:-1])[-3:]
    assert (logits[0] - expected).norm() < 0.02 * expected.norm()
    (made,) = Job(Decoder(model, own), NUMBERS, [IDS], Request(1, 3, GREEDY, stop_at_eot=False))
    assert made.tokens == tokens[0]


@pytest.mark.parametrize("penalty", [1, 1.5])
def test_an_update_gives_what_a_new_load_gives(penalty):
    options = {"max_new_tokens": 12, "temperature": 0, "repetition_penalty": penalty}
    gpt = load(tiny_model(0), dtype=torch.int8)
    before = gpt.generate(IDS, **options)
    graphs = dict(gpt.decoder.graphs)
    other = tiny_model(1)
    gpt.update(other)
    assert (
        before != gpt.generate(IDS, **options) == load(other, dtype="int8").generate(IDS, **options)
    )
    assert gpt.decoder.graphs == graphs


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
    owner, _, kind = name.rpartition(".")
    layer = gpt.model.transformer.get_submodule(owner)
    new = getattr(layer, kind).flip(0)
    getattr(layer, kind).copy_(new) if in_place else setattr(layer, kind, torch.nn.Parameter(new))
    if update:
        gpt.update(gpt.model)
    expected = logprobs(load(gpt.model, dtype="float32"))
    assert logprobs(gpt) == pytest.approx(expected, abs=0.1 if CUDA else 0.01)
    assert before != pytest.approx(expected, abs=0.1)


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
    model = rounded("fused_cpu")
    codes = model.int8.lm_head.weight.clone()
    other = copy.deepcopy(model)
    other.load_state_dict(tiny_model(1).state_dict())
    assert torch.equal(model.int8.lm_head.weight, codes)
    assert not torch.equal(other.int8.lm_head.weight, codes)


@pytest.mark.parametrize("name", ["baseline", "kv_cache", "sampling", "cuda_graphs"])
def test_another_engine_refuses_it(name, cli, out_dir):
    result = cli(sample, f"--out_dir={out_dir}", "--dtype=int8", f"--engine={name}")
    assert_refused(result, f"engine {name}", "int8", "fused")


def test_auto_does_not_step_down_from_fused():
    with pytest.raises(engines.Unavailable, match="engine fused .* another `dtype`"):
        engines.choose("auto", rounded("fused_cpu"), compile=True)


def test_the_command_and_its_output_file(run, tmp_path):
    output = f"--output={tmp_path / 'rows.jsonl'}"
    status, _, err = run([{"prompt": "ab"}], "--dtype=int8", output)
    assert status == 0 and (CUDA or "int8 weights" in err[-1])
    assert len(records((tmp_path / "rows.jsonl").read_text())) == 2
    assert_refused(run([{"prompt": "ab"}], "--dtype=auto", output), "--dtype, int8")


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


def test_an_update_leaves_the_padding_of_the_vocabulary_at_zero():
    """Or else it would coarsen the head's scales. Only a GPU's model is padded when it loads."""
    gpt = load(tiny_model(vocab_size=128, n_tokens=65), dtype="float32")
    weights = tiny_model(seed=1).state_dict()
    weights["transformer.wte.weight"] += 1
    gpt.update(weights)
    assert gpt.model.lm_head.weight[65:].abs().max() < 1e-6
