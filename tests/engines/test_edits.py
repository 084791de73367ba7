"""An edit to model.py or sample.py applies, in a bare `python sample.py` and in `generate`."""

import importlib.util
import shutil
import subprocess
import sys
import warnings
import zlib

import pytest
import torch
from helpers import DEVICE, ROOT, SEPARATOR, plain_greedy, records, tiny_model

from nanogpt_inference import load, sample
from nanogpt_inference.engines import plain_code
from nanogpt_inference.loading import nearby
from nanogpt_inference.loading.syntax import reached_digest
from nanogpt_inference.model import runs_other_python

SOURCE = (ROOT / "model.py").read_text()
BEFORE_THE_CACHE = "        if cache is not None:  #"


def before_the_cache(line):
    return BEFORE_THE_CACHE, f"        {line}\n{BEFORE_THE_CACHE}"


# The old text, the new, and whether the cache still gives the same logits.
EDITS = {
    "scale": ("is_causal=causal)", "is_causal=causal, scale=1.0)", True),
    "a norm on q and k": (
        *before_the_cache("q, k = (F.rms_norm(t, t.shape[-1:]) for t in (q, k))"),
        True,
    ),
    "a soft cap": ("logits = self.head(x)  #", "logits = 2 * (self.head(x) / 2).tanh()  #", True),
    "the MLP": ("x = self.c_fc(x)\n", "x = self.c_fc(x).flip(-1)\n", True),
    "rotary by arange(T)": (
        *before_the_cache(
            "a = torch.arange(T, device=x.device)[:, None]; "
            "q, k = (t * a.cos().to(t) + torch.cat([-t[..., 8:], t[..., :8]], -1) * a.sin().to(t) "
            "for t in (q, k))"
        ),
        False,
    ),
    "a token shift": (*before_the_cache("v = v + F.pad(v, (0, 0, 1, 0))[:, :, :-1]"), False),
    "a ban on repeats": (
        "(B, T, V), or (B, 1, V)\n",
        "\n        if targets is None:"
        "\n            logits = logits.scatter(2, idx[:, None], -torch.inf)\n",
        False,
    ),
    "a tensor of its own": (
        "\n    def forward(self, x: Tensor) -> Tensor:\n        x = self.c_fc",
        "        self.register_buffer('keep', torch.arange(config.n_embd) % 2)\n"
        "        self.signs = 1 - 2 * self.keep\n\n"
        "    def forward(self, x: Tensor) -> Tensor:\n"
        "        x = x * self.keep.roll(1) * self.signs.to(x)\n"
        "        x = self.c_fc",
        True,
    ),
    "no mask": ("q, k, v, mask, dropout_p", "q, k, v, None, dropout_p", False),
}
MIX_TOKENS = ("a token shift", "a ban on repeats")


def edited(old, new):
    assert SOURCE.count(old) == 1
    return SOURCE.replace(old, new)


def code_from(source, folder, monkeypatch):
    file = folder / f"edited_{len(source)}.py"
    file.write_text(source)
    spec = importlib.util.spec_from_file_location("edited", file)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "edited", module)
    spec.loader.exec_module(module)
    return module


def model_from(source, out_dir, monkeypatch):
    module = code_from(source, out_dir.parent, monkeypatch)
    saved = torch.load(out_dir / "ckpt.pt")
    model = module.GPT(module.GPTConfig(**saved["model_args"])).to(DEVICE).eval()
    model.load_state_dict(saved["model"], strict=False)
    return model


@torch.no_grad()
def stepwise(model, ids):
    """The log-probabilities after the first three ids, by a call of `forward` for each."""
    idx = torch.tensor([ids], device=DEVICE)
    return [model(idx[:, :n])[0][0, -1].log_softmax(0)[ids[n]].item() for n in range(3, len(ids))]


def run_a_clone(folder, changed, *arguments):
    shutil.copytree(ROOT / "nanogpt_inference", folder / "nanogpt_inference")
    for file in ROOT.glob("*.py"):
        (folder / file.name).write_text(changed.get(file.name, file.read_text()))
    command = [sys.executable, "sample.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


FLAGS = ["--start=abc", "--num_samples=2", "--max_new_tokens=8", "--dtype=float32"]


@pytest.mark.slow
@pytest.mark.parametrize("name", EDITS)
def test_a_bare_sample_py_runs_the_edited_model(name, out_dir, tmp_path, cli, monkeypatch):
    old, new, keeps_the_cache = EDITS[name]
    flags = [*FLAGS, "--logprobs", f"--output={tmp_path / 'rows.jsonl'}"]
    done = run_a_clone(tmp_path, {"model.py": edited(old, new)}, *flags)
    engine = "kv_cache" if keeps_the_cache else "baseline" if name in MIX_TOKENS else "traced"
    assert f"using engine {engine}: " in done.stderr and "model.py was edited" in done.stderr
    model = model_from(edited(old, new), out_dir, monkeypatch)
    plain = model_from(SOURCE, out_dir, monkeypatch)
    for row in records((tmp_path / "rows.jsonl").read_text()):
        ids = [2, 3, 4, *row["tokens"]]
        assert row["logprobs"] == pytest.approx(stepwise(model, ids), abs=1e-3)
        if name != "no mask":  # which only the cache needs
            assert row["logprobs"] != pytest.approx(stepwise(plain, ids), abs=1e-2)

    status, _, err = cli(sample, f"--out_dir={out_dir}", "--model=", *flags)
    assert status == 2 and "was made with another" in err[0]


OTHER_TENSORS = [
    ("        self.transformer.wpe = nn.Embedding(config.block_size, config.n_embd)", "        "),
    (" + net.wpe(positions))", ")"),
    (
        "self.lm_head.weight = self.transformer.wte.weight",
        "self.gain = nn.Parameter(torch.rand(()))",
    ),
    (
        "self.lm_head(self.transformer.ln_f(x))",
        "self.lm_head(self.transformer.ln_f(x)) * self.gain",
    ),
    ("or 4 * config.n_embd", "or config.ratio * config.n_embd"),
    ("    # nanoGPT's fields end here.", "    ratio: int = 4\n    # nanoGPT's fields end here."),
]


@pytest.mark.slow
def test_an_edit_may_add_drop_and_reshape_tensors(out_dir, tmp_path, monkeypatch):
    source = SOURCE
    for old, new in OTHER_TENSORS:
        assert source.count(old) == 1
        source = source.replace(old, new)
    code = code_from(source, tmp_path, monkeypatch)
    arguments = torch.load(out_dir / "ckpt.pt")["model_args"] | {"ratio": 3}
    model = code.GPT(code.GPTConfig(**arguments)).to(DEVICE).eval()
    for p in model.parameters():
        p.data.normal_(std=0.5)
    torch.save({"model": model.state_dict(), "model_args": arguments}, out_dir / "ckpt.pt")
    done = run_a_clone(tmp_path, {"model.py": source}, *FLAGS, "--logprobs")
    assert "using engine kv_cache" in done.stderr and len(records(done.stdout)) == 2
    for row in records(done.stdout):
        assert row["logprobs"] == pytest.approx(
            stepwise(model, [2, 3, 4, *row["tokens"]]), abs=1e-3
        )


@pytest.mark.parametrize("name", EDITS)
def test_model_generate_runs_the_edited_model(name, out_dir, monkeypatch):
    old, new, keeps_the_cache = EDITS[name]
    model = model_from(edited(old, new), out_dir, monkeypatch)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        made = model.generate(torch.tensor([[2, 3, 4]], device=DEVICE), 20, top_k=1)
    assert made[0, 3:].tolist() == plain_greedy(model, [2, 3, 4], 20)
    assert any("without the KV cache" in str(n.message) for n in notices) != keeps_the_cache


def test_under_model_generate_a_print_runs_for_each_token(out_dir, monkeypatch, capsys):
    source = edited("        return x\n", "        print(x.sum().item())\n        return x\n")
    model = model_from(source, out_dir, monkeypatch)
    model.generate(torch.tensor([[2, 3, 4]], device=DEVICE), 12)
    assert len(capsys.readouterr().out.splitlines()) == 3 + 12  # the first three try the cache
    assert sys.modules["edited"].runs_other_python(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "flag"),
    [
        ("return logits.argmax(1)", "return logits.argmin(1)", "--temperature=0"),
        ("x = logits.float() /", "x = -logits.float() /", "--top_k=1"),
        ("probs.div_(exponential).argmax(1)", "x.argmin(1)", "--top_k=0"),
        ("] = sample_by_sorting", "] = lambda logits, *_: logits.argmin(1)", "--top_k=0"),
    ],
    ids=["greedy", "the temperature", "the draw", "the engines' default"],
)
def test_a_bare_sample_py_runs_the_edited_sampler(old, new, flag, out_dir, tmp_path, monkeypatch):
    done = run_a_clone(tmp_path, {"model.py": edited(old, new)}, *FLAGS, flag, "--format=jsonl")
    model, ids = model_from(SOURCE, out_dir, monkeypatch), [2, 3, 4]
    for _ in range(8):
        ids.append(model(torch.tensor([ids], device=DEVICE))[0].argmin().item())
    assert [row["tokens"] for row in records(done.stdout)] == [ids[3:]] * 2


@pytest.mark.slow
def test_an_edited_draw_follows_the_seed_at_any_batch_size(out_dir, tmp_path):
    source = edited("probs = x.softmax(1)\n", "probs = (x / 9).softmax(1)\n")
    one, two = (
        run_a_clone(tmp_path / size, {"model.py": source}, *FLAGS, f"--out_dir={out_dir}", size)
        for size in ("--batch_size=1", "--batch_size=2")
    )
    assert one.stdout == two.stdout and len(set(one.stdout.split(SEPARATOR))) == 3


@pytest.mark.slow
def test_a_keyword_and_a_flag_that_are_put_into_sample_py_apply(out_dir, tmp_path):
    source = (ROOT / "sample.py").read_text()
    source = source.replace("top_k=s.top_k,", "top_k=s.top_k, logit_bias={2: 100},")
    source = source.replace("\n\n\ndef main", "\n    shout: bool = False\n\n\ndef main")
    source = source.replace("print(text, end", "print(text.upper() if s.shout else text, end")
    done = run_a_clone(tmp_path, {"sample.py": source}, *FLAGS, "--shout")
    assert done.stdout == "ABCAAAAAAAA\n---------------\n" * 2


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--dtype=int8", "--draft=out", "--engine=fused"])
def test_what_needs_the_kernels_is_refused_after_an_edit(flag, out_dir, tmp_path):
    done = run_a_clone(tmp_path, {"model.py": edited(*EDITS["scale"][:2])}, flag)
    assert (done.returncode, done.stdout) == (2, "") and "plain GPT-2" in done.stderr


def test_the_recorded_digest_is_that_of_model_py():
    """If this fails, check that the kernels compute what model.py does, and record its digest."""
    assert (plain_code.FOUND, plain_code.draw_digest()) == (
        plain_code.DIGEST,
        plain_code.DRAW_DIGEST,
    )
    assert reached_digest(SOURCE.encode(), "Engine") == plain_code.SAMPLER_DIGEST
    assert nearby.our_digest() in nearby.RELEASED
    line = "        x = self.c_fc(x)\n"
    remarked = edited(line, f'        """A docstring."""\n        # And a comment\n{line}')
    assert plain_code.digest_of(remarked.encode()) == plain_code.DIGEST


def test_model_py_knows_its_own_checksum():
    """If this fails, record the checksum in `runs_other_python`, or `generate` uses no graphs."""
    lesson = SOURCE.partition("# ---- The lesson ends")[0]
    assert not runs_other_python(tiny_model()), hex(zlib.crc32(lesson.encode()))


def test_a_second_copy_of_our_classes_is_plain_too():
    import model

    state = tiny_model().state_dict()
    second = model.GPT(model.GPTConfig(24, 65, 2, 2, 64)).to(DEVICE)
    second.load_state_dict(state)
    assert type(second) is not type(tiny_model()) and load(second).engine == "fused"
