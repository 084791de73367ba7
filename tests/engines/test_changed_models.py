"""With engine="auto", a call computes what the model's own code computes at that time.

The reference is the changed model's `forward`, on the whole text.
"""

import copy
import types
import warnings
from dataclasses import replace

import pytest
import torch
from helpers import (
    CUDA,
    DEVICE,
    GREEDY,
    needs_gpu,
    own_logprobs,
    owner,
    random_prompts,
    tiny_model,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune

from nanogpt_inference import load
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.engines import choice
from nanogpt_inference.loading import half
from nanogpt_inference.model import GPT, MLP, Engine, Sampling

pytestmark = pytest.mark.filterwarnings("ignore:using engine")
IDS = [5, 8, 11, 1, 30, 2, 2]
TOLERANCE = 0.05 if CUDA else 1e-3
VECTOR = torch.linspace(-3, 3, 64, device=DEVICE)


def steer(module, inputs, output):
    return output + VECTOR.to(output)


class LoRA(nn.Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias = base.weight, base.bias
        self.down = nn.Parameter(torch.randn(2, base.in_features).to(base.bias) / 8)
        self.up = nn.Parameter(torch.randn(base.out_features, 2).to(base.bias))

    def forward(self, x):
        return super().forward(x) + x @ self.down.T @ self.up.T


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Colder(GPT):
    def head(self, x):
        return 2 * super().head(x)


def relu_mlp(self, x):
    return self.c_proj(self.c_fc(x).relu())


def hook_on(name):
    return lambda model, _: model.transformer.get_submodule(name).register_forward_hook(steer)


def first(model):
    return model.transformer.h[0]


def transposed_in_memory(model, _):
    weight = first(model).attn.c_proj.weight
    weight.data = weight.data.T


def narrower_mlp(model, _):
    like = first(model).ln_1.weight
    first(model).mlp.c_fc = nn.Linear(64, 16).to(like)
    first(model).mlp.c_proj = nn.Linear(16, 64).to(like)


def patched(holder, name, value):
    return lambda model, monkeypatch: monkeypatch.setattr(holder, name, value)


def global_hook(model, monkeypatch):
    hooks = {0: lambda module, x, y: steer(module, x, y) if module is first(model) else None}
    monkeypatch.setattr(nn.modules.module, "_global_forward_hooks", hooks)


CHANGES = {  # each with the words that its notice must have
    **{
        f"{name} has a hook": hook_on(name)
        for name in ("h.0", "h.1.attn", "wte", "wpe", "drop", "ln_f", "h.0.mlp.dropout")
    },
    "resid_dropout has a hook": hook_on("h.0.attn.resid_dropout"),
    "lm_head has a hook": lambda m, _: m.lm_head.register_forward_hook(lambda _, x, y: y * 2),
    "mlp has a hook": lambda m, _: first(m).mlp.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "every module": global_hook,
    "c_attn is a LoRA": lambda m, _: setattr(first(m).attn, "c_attn", LoRA(first(m).attn.c_attn)),
    "c_attn is a Parametrized": lambda m, _: parametrize.register_parametrization(
        first(m).attn.c_attn, "weight", Twice()
    ),
    "lm_head is a Parametrized": lambda m, _: parametrize.register_parametrization(
        m.lm_head, "weight", Twice()
    ),
    "c_fc.weight is missing": lambda m, _: prune.l1_unstructured(first(m).mlp.c_fc, "weight", 0.7),
    "has 1 blocks": lambda m, _: m.transformer.h.pop(-1),
    "has 3 blocks": lambda m, _: m.transformer.h.append(first(m)),
    "not contiguous": transposed_in_memory,
    "has the shape": narrower_mlp,
    "ln_2 is a Identity": lambda m, _: setattr(first(m), "ln_2", nn.Identity()),
    "mlp is a Identity": lambda m, _: setattr(first(m), "mlp", nn.Identity()),
    "mlp is a Sequential": lambda m, _: setattr(
        first(m), "mlp", nn.Sequential(first(m).mlp, nn.Tanh())
    ),
    "model has a hook": lambda m, _: m.register_forward_hook(lambda _, x, y: (y[0].tanh(), y[1])),
    "ln_1.eps is 1": lambda m, _: setattr(first(m).ln_1, "eps", 1),
    "bias is missing": lambda m, _: setattr(first(m).mlp.c_proj, "bias", None),
    "attn.config differs": lambda m, _: setattr(
        first(m).attn, "config", replace(m.config, gelu="tanh")
    ),
    "model is a Colder": lambda m, _: setattr(m, "__class__", Colder),
    "mlp.forward was replaced": lambda m, _: setattr(
        first(m).mlp, "forward", types.MethodType(relu_mlp, first(m).mlp)
    ),
    "MLP.forward is not GPT-2's": patched(MLP, "forward", relu_mlp),
    "gelu was replaced": patched(F, "gelu", lambda x, approximate: x.relu()),
}


def assert_runs_its_own_code(gpt, **options):
    prompts = [IDS, IDS[:2]]
    options |= {"num_samples": 2, "max_new_tokens": 6, "logprobs": True, "seed": 0}
    for made in gpt.generate(prompts, temperature=2, **options):
        expected = own_logprobs(gpt.model, prompts[made.prompt_index] + made.tokens)[-6:]
        assert made.logprobs == pytest.approx(expected, abs=TOLERANCE, rel=TOLERANCE / 10)
    expected = own_logprobs(gpt.model, IDS)
    assert gpt.score(IDS)[0].logprobs == pytest.approx(expected, abs=TOLERANCE, rel=TOLERANCE / 10)


@pytest.mark.parametrize("words", CHANGES)
def test_a_changed_model_runs_its_own_code_with_one_notice(words, monkeypatch):
    gpt = load(tiny_model())
    assert_runs_its_own_code(gpt, repetition_penalty=1.1)
    assert gpt.engine == "fused"
    CHANGES[words](gpt.model, monkeypatch)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        assert_runs_its_own_code(gpt)
        assert_runs_its_own_code(gpt, repetition_penalty=1.1)
    (notice,) = [str(notice.message) for notice in notices]
    assert notice.startswith("using engine kv_cache") and words in notice
    assert gpt.engine == "kv_cache" and not gpt.backend.engine.graphs
    assert CUDA or torch.float16 not in {p.dtype for p in gpt.model.parameters()}


def test_a_harmless_change_does_not_hide_a_later_one(monkeypatch):
    gpt = load(tiny_model())
    gpt.model.unused = Twice()
    first(gpt.model).mlp.config = replace(gpt.model.config)
    for holder, name, value in [
        (first(gpt.model).mlp.config, "gelu", "tanh"),
        (MLP, "forward", relu_mlp),
    ]:
        assert_runs_its_own_code(gpt)
        assert gpt.engine == "fused"
        with monkeypatch.context() as patch:
            patch.setattr(holder, name, value)
            assert_runs_its_own_code(gpt)
            assert gpt.engine == "kv_cache"


@pytest.mark.parametrize("change", ["h.0 has a hook", "c_attn is a LoRA", "has 1 blocks"])
@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"engine": "fused"}, "`engine` to auto"), ({"dtype": "int8"}, "leave `dtype` out")],
)
def test_fused_by_name_and_int8_refuse_it(change, options, remedy, out_dir):
    gpt = load(tiny_model(vocab_size=40), tokenizer=out_dir, **options)
    gpt.generate("ab", max_new_tokens=2)
    CHANGES[change](gpt.model, None)
    for call in (gpt.generate, gpt.stream, gpt.score):
        with pytest.raises(ValueError, match=f"{change}.*{remedy}"):
            call("ab")


def test_a_hook_runs_at_every_step_keeps_the_seeded_text_and_can_be_removed():
    gpt = load(tiny_model(), dtype="float32")
    own = {0: Request(2, 9, GREEDY), 1: Request(2, 9, Sampling(3, 30, 0.7))}

    def texts():
        torch.manual_seed(0)
        request = Request(2, 30, Sampling(2), seed=1, repetition_penalty=1.3)
        job = Job(gpt, [IDS, IDS[:3], [4]], request, own)
        return [sample.tokens for sample in job], gpt.engine

    *plain, engine = texts()
    shapes = []
    hook = first(gpt.model).register_forward_hook(lambda _, x, y: shapes.append(tuple(y.shape)))
    assert (engine, texts()) == ("fused", (*plain, "kv_cache"))
    shapes.clear()
    gpt.generate(IDS, max_new_tokens=12)
    assert shapes == [(1, 7, 64)] + [(1, 1, 64)] * 11
    hook.remove()
    assert texts() == (*plain, "fused")


def test_a_job_follows_a_hook_that_comes_and_goes_while_it_runs(monkeypatch):
    monkeypatch.setattr("nanogpt_inference.backends.gpu.LEAST_SAVING", 0, raising=False)
    gpt = load(tiny_model(block_size=64), dtype="float32")
    (start,) = random_prompts([40])
    prompts = [[*start, i] for i in range(12)]
    options = {"max_new_tokens": 4, "temperature": 0, "batch_size": 2, "logprobs": True}
    for made in gpt.iterate(prompts, **options):
        assert made.prompt_index or gpt.runner.capacity.prefixes
        if made.prompt_index in (0, 5, 11):  # the others may have begun before the last change
            expected = own_logprobs(gpt.model, prompts[made.prompt_index] + made.tokens)[-4:]
            assert made.logprobs == pytest.approx(expected, abs=1e-3)
            assert gpt.engine == ("kv_cache" if made.prompt_index == 5 else "fused")
        if made.prompt_index == 0:
            hook = first(gpt.model).register_forward_hook(steer)
        if made.prompt_index == 5:
            hook.remove()


def test_a_stream_follows_a_hook_that_comes_midway(out_dir):
    gpt = load(tiny_model(vocab_size=40, block_size=100), tokenizer=out_dir, dtype="float32")
    calls = []
    pieces = gpt.stream("ab", max_new_tokens=90, temperature=0)
    next(pieces)
    first(gpt.model).register_forward_hook(lambda *_: calls.append(1))
    assert list(pieces) and len(calls) > 50


@pytest.mark.parametrize("wish", ["auto", Engine(cache=True, graphs=True)])
def test_graphs_freeze_no_hook(wish, monkeypatch):
    """With "auto", as on a GPU that is too old for the fused engine."""
    old_gpu = choice.Choice("kv_cache+graphs", Engine(cache=True, graphs=True))
    monkeypatch.setattr(choice, "_fastest", lambda *_: old_gpu)
    gpt, calls = owner(wish, tiny_model()), []
    gpt.generate(IDS, max_new_tokens=5)
    assert gpt.backend.graphs.captured
    first(gpt.model).register_forward_hook(lambda *_: calls.append(1))
    gpt.generate(IDS, max_new_tokens=5, stop_at_eot=False)
    assert len(calls) == 5


class PositionsFromLength(nn.Module):
    """Right for a whole text, and wrong for one token with a cache."""

    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        return self.mlp(x) + torch.arange(x.size(1), device=x.device)[:, None].sin().to(
            x
        ) * VECTOR.to(x)


class TakesNoCache(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return self.block(x)


@pytest.mark.parametrize("kind", [PositionsFromLength, TakesNoCache])
def test_a_layer_that_the_cache_gets_wrong_is_traced(kind):
    def changed(**options):
        gpt = load(tiny_model(), **options)
        if kind is TakesNoCache:
            gpt.model.transformer.h[0] = kind(first(gpt.model))
        else:
            first(gpt.model).mlp = kind(first(gpt.model).mlp)
        return gpt

    gpt = changed()
    with pytest.warns(
        UserWarning, match="traced: .* (its logits differ|it fails) with the KV cache"
    ):
        assert_runs_its_own_code(gpt)
    with pytest.raises(ValueError, match="engine kv_cache would be wrong"):
        changed(engine="kv_cache").generate(IDS)


def test_a_model_in_float64_runs_its_own_code():
    gpt = load(tiny_model())
    gpt.model.double()
    with pytest.warns(UserWarning, match="using engine kv_cache.*: fused .* float"):
        assert_runs_its_own_code(gpt)


def test_dropout_follows_the_modules_mode():
    gpt = load(tiny_model())
    gpt.model.train()
    assert_runs_its_own_code(gpt)
    assert gpt.engine == "fused"
    first(gpt.model).mlp.dropout.p = 0.5
    with pytest.warns(UserWarning, match="dropout is in training mode"):
        gpt.score(IDS)
    options = {"num_samples": 8, "max_new_tokens": 9, "temperature": 0, "logprobs": True}
    assert len({made.logprobs[-1] for made in gpt.generate([1], stop_at_eot=False, **options)}) == 8
    gpt.model.eval()
    assert_runs_its_own_code(gpt)


@needs_gpu
def test_a_model_that_moves_to_another_device_still_runs():
    for source, target in (("cpu", "cuda"), ("cuda", "cpu")):
        gpt = load(tiny_model(device=source), device=source, dtype="float32")
        expected = gpt.generate(IDS, max_new_tokens=5, temperature=0)
        gpt.model.to(target)
        assert gpt.generate(IDS, max_new_tokens=5, temperature=0) == expected


@pytest.mark.parametrize("how", ["plain", "lora", "compiled"])
def test_the_model_trains_on_a_cpu(how):
    gpt = load(tiny_model(device="cpu"), device="cpu")
    before = sum(gpt.score(IDS)[0].logprobs)
    assert half.remarks(gpt.model, "auto") == ["float16 weights"]
    if how == "lora":
        CHANGES["c_attn is a LoRA"](gpt.model, None)
    model = torch.compile(gpt.model, backend="aot_eager") if how == "compiled" else gpt.model
    optimizer = torch.optim.AdamW(gpt.model.parameters(), 3e-3)
    idx = torch.tensor([IDS])
    losses = []
    for _ in range(4):
        loss = model(idx[:, :-1], idx[:, 1:])[1]
        losses.append(loss.item())
        assert -sum(gpt.score(IDS)[0].logprobs) / 6 == pytest.approx(losses[-1], abs=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        gpt.update(gpt.model)
    assert losses[-1] < min(losses[0], -before / 6)
    assert gpt.engine == ("kv_cache" if how == "lora" else "fused")
    assert half.remarks(gpt.model, "auto") == ["float32 weights"]


def test_a_copy_that_has_stepped_aside_comes_back_too():
    gpt = load(tiny_model())
    first(gpt.model).register_forward_hook(steer)
    gpt.score(IDS)
    other = copy.deepcopy(gpt)
    first(other.model)._forward_hooks.clear()
    assert_runs_its_own_code(other)
    assert (gpt.engine, other.engine) == ("kv_cache", "fused")
