"""A fork on disk: its checkpoint in out/, beside its model.py."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from fork_helpers import assert_generates_as, fork, save, stepwise
from helpers import ROOT, assert_refused, records

from nanogpt_inference import bench, load, sample
from nanogpt_inference.loading import nearby
from nanogpt_inference.loading.syntax import reached_digest

pytestmark = pytest.mark.filterwarnings("default:using engine")
OURS = (ROOT / "model.py").read_text()
FLAGS = ["--start=abc", "--num_samples=2", "--max_new_tokens=8", "--dtype=float32", "--logprobs"]


def named(out):
    return f"--out_dir={out}", f"--model={out.parent / 'model.py'}"


def rewrite(file, old, new):
    source = file.read_text()
    assert old in source
    file.write_text(source.replace(old, new))


def assert_rows_of(model, out):
    rows = records(out)
    assert len(rows) == 2
    for row in rows:
        assert row["logprobs"] == pytest.approx(stepwise(model, [2, 3, 4], row["tokens"]), abs=1e-3)


@pytest.mark.parametrize(
    ("edits", "engine"),
    [
        ("rotary", "traced"),
        ("no wpe, untied, swiglu, grouped, only logits", "traced"),
        ("documents", "baseline"),
        ("causal mask", "fused"),
    ],
)
def test_a_fork_is_refused_until_its_code_is_named(edits, engine, tmp_path, cli):
    model = fork(edits)
    out = save(model, tmp_path)
    assert_refused(
        cli(sample, f"--out_dir={out}"), f"--model={tmp_path}/model.py", "empty --model="
    )
    status, rows, err = cli(sample, *named(out), *FLAGS)
    assert status == 0 and f"engine {engine}:" in err[-1] and "A fork is built" in err
    assert_rows_of(model, rows)


# ---- Which model.py is GPT-2's ----

TRAP = "\nif __name__:\n    raise SystemExit('it ran')\n"


def edit(old, new):
    assert old in OURS
    return OURS.replace(old, new)


HARMLESS = {
    "ours": OURS,
    "comments": edit("x = self.c_fc(x)\n", "x = self.c_fc(\n            x  # widen\n        )\n"),
    "estimate_mfu": edit("312e12\n", "989e12\n"),
    "the first weights": edit("std=0.02)", "std=0.1)"),
    "a default size": edit("n_layer: int = 12", "n_layer: int = 6"),
    "more code": edit("import math\n", "import math, os\n") + "def plot(model):\n    return 1\n",
    "no GPT": "class Llama:\n    pass\n",
    "no Python": "print 'GPT'\n",
}
HARMFUL = {
    "a forward": edit("x = self.c_fc(x)\n", "x = self.c_fc(x).relu()\n"),
    "a layer": edit("self.ln_2 = LayerNorm", "self.ln_2 = nn.RMSNorm"),
    "a method that it calls": edit("self.transformer.ln_f(x))", "x)"),
    "a default": edit("eps: float = 1e-5  #", "eps: float = 1  #"),
    "an import": edit("from torch.nn import functional as F", "import my_functions as F"),
    "a patch": OURS + "MLP.forward = lambda self, x: x\n",
    "a patch by a call": OURS + "setattr(MLP, 'forward', abs)\n",
    "a GPT from elsewhere": "from llama import Llama as GPT\n",
    "half written": edit("return x\n", "return x +\n"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_these_run_as_gpt2_and_are_never_run(name, out_dir):
    (out_dir.parent / "model.py").write_text(HARMLESS[name] + TRAP)
    assert load(out_dir).engine == "fused"


@pytest.mark.parametrize("name", HARMFUL)
def test_these_are_refused_unless_gpt2_is_asked_for(name, out_dir):
    (out_dir.parent / "model.py").write_text(HARMFUL[name] + TRAP)
    with pytest.raises(ValueError, match="lies near a model.py"):
        load(out_dir)
    assert load(out_dir, model="", draft=out_dir).engine == "fused"


def test_the_nearest_decides_up_to_two_folders_above(out_dir, tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(HARMFUL["a forward"])
    near, far = (shutil.copytree(out_dir, tmp_path / path) for path in ("a/out", "a/b/out"))
    (far / "link").symlink_to(near)
    monkeypatch.chdir(near)
    for source in (near, "ckpt.pt", far / "link"):
        with pytest.raises(ValueError, match="lies near"):
            load(source)
    assert load(far).engine == "fused"
    (near.parent / "model.py").write_text(OURS)
    assert load(near).engine == "fused"


def test_a_checkpoint_without_model_args_is_not_held_to_it(out_dir):
    (out_dir / "model.py").write_text(HARMFUL["a forward"])
    torch.save(torch.load(out_dir / "ckpt.pt")["model"], out_dir / "ckpt.pt")
    (out_dir / "config.json").write_text('{"n_head": 2}')
    assert load(out_dir).engine == "fused"
    with pytest.raises(ValueError, match="no model_args"):
        load(out_dir, model=out_dir / "model.py")


def test_an_early_nanogpts_checkpoint_gets_its_tanh_gelu(out_dir, monkeypatch):
    source = b"class GPT:\n    early = True\n"
    (out_dir.parent / "model.py").write_bytes(source)
    monkeypatch.setattr(nearby, "EARLY_NANOGPT", [reached_digest(source, "GPT")])
    saved = torch.load(out_dir / "ckpt.pt")
    torch.save(saved | {"model": dict(saved["model"])}, out_dir / "ckpt.pt")  # with no metadata
    assert load(out_dir).model.config.gelu == "tanh"


def test_our_model_py_dropped_in_and_edited(out_dir, cli, monkeypatch):
    (out_dir.parent / "model.py").write_text(HARMFUL["a forward"])
    monkeypatch.chdir(out_dir.parent)
    assert_refused(cli(sample), f"--model={out_dir.parent}/model.py")
    status, rows, err = cli(sample, "--model=model.py", *FLAGS)
    assert status == 0 and "engine traced" in err[-1]
    model = load(out_dir, model="", dtype="float32").model
    for block in model.transformer.h:
        block.mlp.c_fc.register_forward_hook(lambda _, x, y: y.relu())
    assert_rows_of(model, rows)


# ---- Running its file ----


@pytest.mark.slow
@pytest.mark.parametrize("line", ["from loud import LOUDNESS", "from .loud import LOUDNESS"])
def test_two_forks_each_import_their_own_neighbour(line, tmp_path):
    path = list(sys.path)
    for loudness in (2, 3):
        model = fork("relu2, untied")
        out = save(model, tmp_path / str(loudness))
        rewrite(out.parent / "model.py", "LOUDNESS = 1.0", line)
        (out.parent / "loud.py").write_text(f"LOUDNESS = {loudness}\n")
        model.lm_head.weight.data *= loudness
        with pytest.warns(UserWarning, match="traced"):
            assert_generates_as(model, load(out, model=out.parent, dtype="float32"), 5e-3)
    assert sys.path == path


def test_a_forward_that_imports_a_neighbour(tmp_path, cli):
    model = fork("relu2")
    out = save(model, tmp_path)
    (tmp_path / "late.py").write_text("")
    rewrite(tmp_path / "model.py", "x = net.ln_f(x)", "import late; x = net.ln_f(x)")
    assert_rows_of(model, cli(sample, *named(out), *FLAGS)[1])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("class GPT(", "class Llama(", "no attribute 'GPT'"),
        ("END = 0", "END = 1 / 0", "ZeroDivisionError"),
        ("END = 0", "raise SystemExit(0)", "SystemExit"),
        ("    window: int = 5\n", "", "window"),
        ("else 4) * c.n_embd", "else 2) * c.n_embd", "c_fc.weight is (64, 32)"),
        ("x = net.ln_f(x)", "x = net.ln_g(x)", "ln_g"),
    ],
)
def test_a_file_that_does_not_serve_is_refused(old, new, words, tmp_path, cli):
    out = save(fork("relu2"), tmp_path)
    rewrite(tmp_path / "model.py", 'print("A fork is built")', "pass")
    rewrite(tmp_path / "model.py", old, new)
    assert_refused(cli(sample, *named(out)), words)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--dtype=int8", "int8 needs fused"),
        ("--draft=gpt2", "--draft needs the fused engine"),
        ("--model=nowhere.py", "there is no file nowhere.py"),
        ("--model=", "name its code with --model"),
    ],
)
def test_flags_that_do_not_suit_a_fork_are_refused(flag, words, tmp_path, cli):
    out = save(fork("swiglu"), tmp_path)
    rewrite(tmp_path / "model.py", 'print("A fork is built")', "pass")
    assert_refused(cli(sample, *named(out), flag), words)


def test_an_output_file_goes_on_only_with_the_same_code(tmp_path, cli):
    out = save(fork("relu2"), tmp_path)
    rewrite(tmp_path / "model.py", "LOUDNESS = 1.0", "from beside import LOUDNESS")
    (tmp_path / "beside.py").write_text("LOUDNESS = 1.0\n")
    file = tmp_path / "rows.jsonl"
    command = (sample, *named(out), *FLAGS, f"--output={file}")
    cli(*command)
    whole = file.read_text().splitlines(keepends=True)
    file.write_text(whole[0])
    rewrite(tmp_path / "model.py", "# of a document", "# another comment")
    assert cli(*command)[0] == 0
    assert json.loads(file.read_text().splitlines()[1])["tokens"] == json.loads(whole[1])["tokens"]

    for name, old, new in [("model.py", "square()", "sqrt()"), ("beside.py", "1.0", "2.25")]:
        file.write_text(whole[0])
        rewrite(tmp_path / name, old, new)
        status, _, err = cli(*command)
        assert (status, file.read_text()) == (2, whole[0]) and "another model.py" in err[-1]
        rewrite(tmp_path / name, new, old)


def test_a_val_bin_gives_the_forks_own_loss(tmp_path, cli):
    model = fork("rotary, only logits")
    ids = np.random.default_rng(0).integers(40, size=49)
    ids.astype(np.uint16).tofile(tmp_path / "val.bin")
    flags = [f"--prompts={tmp_path / 'val.bin'}", "--score", "--dtype=float32"]
    rows = records(cli(sample, *named(save(model, tmp_path)), *flags)[1])
    text = torch.tensor(ids, device=model.lm_head.weight.device)
    loss = model(text[:-1].view(2, 24), text[1:].view(2, 24)).item()
    assert -sum(row["logprob"] for row in rows) / 48 == pytest.approx(loss, abs=1e-4)


@pytest.mark.slow
def test_torchrun(tmp_path):
    model = fork("rotary")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    command += ["--", ROOT / "sample.py", *named(save(model, tmp_path)), *FLAGS, "--device=cpu"]
    done = subprocess.run([*command, "--batch_size=1"], capture_output=True, text=True)
    assert_rows_of(model, done.stdout)


@pytest.mark.slow
def test_a_pickle_opens_in_another_process(tmp_path):
    out = save(fork("rotary"), tmp_path)
    gpt = load(out, model=tmp_path / "model.py", device="cpu", engine="baseline")
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).score('abc')[0].logprob)"
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, input=pickle.dumps(gpt), capture_output=True, cwd=ROOT)
    assert float(done.stdout) == pytest.approx(gpt.score("abc")[0].logprob, abs=1e-4)


@pytest.mark.slow
def test_bench_py_times_baseline_and_traced(tmp_path, cli):
    flags = [*named(save(fork("rotary", size=1), tmp_path)), f"--results_dir={tmp_path}"]
    assert cli(bench, *flags, "--batch_sizes=2", "--repeats=1", "--ragged=4")[0] == 0
    results = json.loads((tmp_path / "results.json").read_text())
    ran = [(row["engine"], row["status"]) for row in results["rows"]]
    assert ran == [("baseline", "ok"), ("traced", "ok")] and results["ragged"]["engine"] == "traced"
