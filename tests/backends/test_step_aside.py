"""With engine="auto", a call computes what the model's own code computes at that time.

The reference is the changed model's `forward`, on the whole text.
"""

import copy
import gc
import shutil
import subprocess
import sys
import types
import warnings
from dataclasses import replace

import pytest
import torch
from helpers import CUDA, DEVICE, GREEDY, ROOT, needs_gpu, random_prompts, records, tiny_model
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune

import model as model_py
import sample
from model import GPT, MLP, Decoder, Sampling
from nanogpt_inference import engines, load
from nanogpt_inference.backends import plain_code
from nanogpt_inference.backends.step_aside import CheckedEngine
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.loading import half
from nanogpt_inference.scoring.scoring import Scoring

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


def relu_mlp(self, x, dropout=True):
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


def patched(owner, name, value):
    return lambda model, monkeypatch: monkeypatch.setattr(owner, name, value)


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
    "c_fc has a hook": lambda m, _: prune.l1_unstructured(first(m).mlp.c_fc, "weight", 0.7),
    "has 1 blocks": lambda m, _: m.transformer.h.pop(-1),
    "has 3 blocks": lambda m, _: m.transformer.h.append(first(m)),
    "not contiguous": transposed_in_memory,
    "has the shape": narrower_mlp,
    "ln_2 is a Identity": lambda m, _: setattr(first(m), "ln_2", nn.Identity()),
    "ln_1.eps is 1": lambda m, _: setattr(first(m).ln_1, "eps", 1),
    "bias is missing": lambda m, _: setattr(first(m).mlp.c_proj, "bias", None),
    "attn.config differs": lambda m, _: setattr(
        first(m).attn, "config", replace(m.config, gelu="tanh")
    ),
    "float64": lambda m, _: m.double(),
    "model is a Colder": lambda m, _: setattr(m, "__class__", Colder),
    "mlp.forward was replaced": lambda m, _: setattr(
        first(m).mlp, "forward", types.MethodType(relu_mlp, first(m).mlp)
    ),
    "MLP.forward was replaced": patched(MLP, "forward", relu_mlp),
    "gelu was replaced": patched(F, "gelu", lambda x, approximate: x.relu()),
}


@torch.no_grad()
def own_logprobs(model, ids):
    idx = torch.tensor([ids], device=DEVICE)
    logits = model(idx, idx)[0][0, :-1].float()
    return logits.log_softmax(1).gather(1, idx[0, 1:, None])[:, 0].tolist()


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
    assert gpt.engine == "kv_cache" and not gpt.decoder.graphs
    assert CUDA or torch.float16 not in {p.dtype for p in gpt.model.parameters()}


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
    with pytest.raises(ValueError, match=remedy):
        engines.choose(options.get("engine", "auto"), gpt.model)


def test_a_hook_runs_at_every_step_keeps_the_seeded_text_and_can_be_removed():
    gpt = load(tiny_model(), dtype="float32")
    own = {0: Request(2, 9, GREEDY), 1: Request(2, 9, Sampling(3, 30, 0.7))}

    def texts():
        torch.manual_seed(0)
        streamed = torch.cat(list(gpt.decoder.stream([IDS], 9, Sampling(2))), dim=1).tolist()
        request = Request(2, 30, Sampling(2), seed=1, repetition_penalty=1.3)
        job = Job(gpt.decoder, gpt.tokenizer, [IDS, IDS[:3], [4]], request, own)
        return streamed, [sample.tokens for sample in job], gpt.engine

    *plain, engine = texts()
    shapes = []
    hook = first(gpt.model).register_forward_hook(lambda _, x, y: shapes.append(tuple(y.shape)))
    assert (engine, texts()) == ("fused", (*plain, "kv_cache"))
    shapes.clear()
    gpt.generate(IDS, max_new_tokens=12)
    assert shapes == [(1, 6, 64)] + [(1, 64)] * 12
    hook.remove()
    assert texts() == (*plain, "fused")


def test_a_job_follows_a_hook_that_comes_and_goes_while_it_runs(monkeypatch):
    monkeypatch.setattr("nanogpt_inference.backends.gpu.LEAST_SAVING", 0, raising=False)
    gpt = load(tiny_model(block_size=64), dtype="float32")
    (start,) = random_prompts([40])
    prompts = [[*start, i] for i in range(12)]
    request = Request(1, 4, GREEDY, batch_size=2, logprobs=True)
    job = Job(gpt.decoder, gpt.tokenizer, prompts, request)
    assert all(job._prefixes)
    for made in job:
        if made.prompt_index in (0, 5, 11):  # the others may have begun before the last change
            expected = own_logprobs(gpt.model, prompts[made.prompt_index] + made.tokens)[-4:]
            assert made.logprobs == pytest.approx(expected, abs=1e-3)
            assert gpt.engine == ("kv_cache" if made.prompt_index == 5 else "fused")
        if made.prompt_index == 0:
            hook = first(gpt.model).register_forward_hook(steer)
        if made.prompt_index == 5:
            hook.remove()


def test_a_stream_and_a_long_scoring_follow_a_hook_that_comes_midway(out_dir):
    gpt = load(tiny_model(vocab_size=40, block_size=100), tokenizer=out_dir, dtype="float32")
    calls = []
    pieces = gpt.stream("ab", max_new_tokens=90, temperature=0)
    next(pieces)
    hook = first(gpt.model).register_forward_hook(lambda *_: calls.append(1))
    assert list(pieces) and len(calls) > 50
    hook.remove()

    texts = random_prompts([100] * (8000 if CUDA else 800), vocab_size=40)
    scores = iter(Scoring(gpt.decoder, gpt.tokenizer, texts))
    next(scores)
    first(gpt.model).register_forward_hook(steer)
    rest = list(scores)
    assert [score.prompt_index for score in rest] == list(range(1, len(texts)))
    assert rest[-1].logprobs == pytest.approx(own_logprobs(gpt.model, texts[-1]), abs=1e-3)


def test_graphs_that_auto_chose_freeze_no_hook():
    """As on a GPU that is too old for the fused engine."""
    model, calls = tiny_model(), []
    decoder = Decoder(model, CheckedEngine(cache=True, graphs=True, name="kv_cache+graphs"))
    list(decoder.stream([IDS], 5, GREEDY))
    assert decoder.graphs
    first(model).register_forward_hook(lambda *_: calls.append(1))
    list(decoder.stream([IDS], 5, GREEDY))
    assert len(calls) == 5


def test_dropout_in_training_mode_and_a_hook_on_forward_get_a_notice():
    gpt = load(tiny_model())
    gpt.model.train()
    assert_runs_its_own_code(gpt)
    assert gpt.engine == "fused"
    first(gpt.model).mlp.dropout.p = 0.5
    with pytest.warns(UserWarning, match="dropout is in training mode"):
        gpt.score(IDS)
    gpt.model.eval()
    gpt.score(IDS)
    gpt.model.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="no engine calls the model's forward"):
        gpt.score(IDS)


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
    assert half.remarks(gpt.model) == ["float16 weights"]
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
    assert half.remarks(gpt.model) == ["float32 weights"]


@pytest.mark.parametrize("name", ["transformer.h.0.attn.c_attn", "lm_head"])
@torch.no_grad()
def test_the_c_kernel_keeps_a_weight_that_was_computed_for_it(name):
    model = tiny_model(device="cpu", n_embd=256, vocab_size=4000)  # large enough to be unmapped
    engine = engines.choose("fused", model)[1]
    parametrize.register_parametrization(model.get_submodule(name), "weight", Twice())
    idx, pos = torch.tensor([IDS]), torch.tensor([6])
    expected = model.prefill(idx, pos, None)
    torch.testing.assert_close(engine.prefill(model, idx, pos, None), expected, atol=1e-3, rtol=0)


def test_a_stream_keeps_the_weights_that_it_began_with():
    model = tiny_model(block_size=300)
    decoder = Decoder(model, engines.choose("fused", model)[1])
    expected = torch.cat(list(decoder.stream([IDS], 280, GREEDY)), dim=1)
    chunks = decoder.stream([IDS], 280, GREEDY)
    begun = [next(chunks), next(chunks)]
    for p in model.parameters():
        p.data = p.data.clone()
    gc.collect()
    litter = [torch.full_like(p, torch.nan) for p in model.parameters() for _ in range(3)]
    assert torch.equal(torch.cat([*begun, *chunks], dim=1), expected) and litter


def test_the_recorded_digests_are_those_of_model_py():
    """If this fails, check that the kernels compute the edited method, and record its digest."""
    source = (ROOT / "model.py").read_bytes()
    assert plain_code.digests_of(source) == plain_code.DIGESTS
    assert plain_code.edit() is None

    line = b"        x = self.c_fc(x)\n"
    remarked = source.replace(line, b'        """A docstring."""\n        # And a comment\n' + line)
    assert remarked != source and plain_code.digests_of(remarked) == plain_code.DIGESTS


def test_every_function_that_a_pass_runs_has_a_digest():
    model, ran = tiny_model(), set()

    def note(frame, event, _):
        if frame.f_code.co_filename == model_py.__file__:
            ran.add(frame.f_code.co_name)

    idx, pos, cache = (
        torch.tensor([IDS], device=DEVICE),
        torch.tensor([5], device=DEVICE),
        model.new_cache(1, 8),
    )
    sys.setprofile(note)
    try:
        with torch.no_grad():
            model(idx, idx)
            model.prefill(idx[:, :6], pos, cache)
            model.decode(idx[:, 6:], pos + 1, cache)
    finally:
        sys.setprofile(None)
    recorded = {name.rpartition(".")[2] for name in plain_code.DIGESTS}
    assert ran - recorded == {"_matmuls_are_faster"}  # which only chooses between equals


@pytest.mark.parametrize(
    ("method", "old", "new"),
    [
        ("MLP.forward", "x = self.c_fc(x)\n", "x = self.c_fc(x).flip(-1)\n"),
        ("GPT.head", "self.lm_head(self.transformer.ln_f(x))", "self.lm_head(x).tanh() * 9"),
    ],
)
def test_an_edit_to_model_py_shows_in_a_bare_sample_py(method, old, new, out_dir, tmp_path, cli):
    shutil.copytree(ROOT / "nanogpt_inference", tmp_path / "nanogpt_inference")
    for file in ROOT.glob("*.py"):
        (tmp_path / file.name).write_text(file.read_text().replace(old, new))
    arguments = ["--start=abc", "--num_samples=1", "--max_new_tokens=8", "--logprobs"]
    arguments += ["--dtype=float32", f"--output={tmp_path / 'rows.jsonl'}"]
    command = [sys.executable, "sample.py", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"using engine kv_cache: fused runs only plain GPT-2, and {method} in" in done.stderr
    (row,) = records((tmp_path / "rows.jsonl").read_text())

    edited = sys.modules["edited"] = types.ModuleType("edited")
    exec((tmp_path / "model.py").read_text(), vars(edited))
    saved = torch.load(out_dir / "ckpt.pt")
    model = edited.GPT(edited.GPTConfig(**saved["model_args"])).to(DEVICE).eval()
    model.load_state_dict(saved["model"])
    expected = own_logprobs(model, [2, 3, 4, *row["tokens"]])[2:]
    assert row["logprobs"] == pytest.approx(expected, abs=1e-3)

    status, _, err = cli(sample, f"--out_dir={out_dir}", *arguments)
    assert status == 2 and "another model" in err[0]


def test_a_copy_that_has_stepped_aside_comes_back_too():
    gpt = load(tiny_model())
    first(gpt.model).register_forward_hook(steer)
    gpt.score(IDS)
    other = copy.deepcopy(gpt)
    first(other.model)._forward_hooks.clear()
    assert_runs_its_own_code(other)
    assert (gpt.engine, other.engine) == ("kv_cache", "fused")
