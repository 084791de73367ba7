"""The fused engine on a CPU: its weights, its building, and what it leaves to torch."""

import copy
import io
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from helpers import ROOT, collect, owner, tiny_model

from nanogpt_inference import load, sample
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.kernels.cpu import build as cpu_build
from nanogpt_inference.loading import checkpoint, half
from nanogpt_inference.model import Engine


def test_a_matrix_outside_float16s_range_stays_in_float32():
    model = tiny_model(device="cpu")
    model.transformer.h[0].mlp.c_fc.weight.data[0, 0] = 1e5
    model.transformer.h[1].mlp.c_fc.weight.data *= 1e-6
    unstored = copy.deepcopy(model)
    half.use_half_weights(model)
    half.use_half_weights(unstored, store=False)
    assert half.remarks(model, "auto") == ["float16 weights in 7 of 9 matrices"]
    for name, weight in model.state_dict().items():
        rounded = weight.dim() == 2 and "c_fc" not in name and "wpe" not in name
        assert weight.dtype == (torch.float16 if rounded else torch.float32)
        assert torch.equal(weight.float(), unstored.state_dict()[name])


def logprobs(gpt):
    generated = gpt.generate("abc", max_new_tokens=1, temperature=0, logprobs=True)[0]
    return generated.logprobs + gpt.score("abc")[0].logprobs, collect(gpt, [[2, 3, 4]], 3)


@torch.no_grad()
def by_torch(model):
    idx = torch.tensor([[2, 3, 4]])
    logits = model(idx, idx)[0][0]
    assert logits.dtype == torch.float32
    table = logits.log_softmax(1).tolist()
    made = model.generate(idx, 3, temperature=0)[:, 3:]
    return pytest.approx([max(table[2]), table[0][3], table[1][4]], abs=1e-4), made.tolist()


def test_the_model_stays_an_ordinary_torch_model(out_dir):
    plain = checkpoint.load(out_dir, device="cpu")[0]
    assert {p.dtype for p in plain.parameters()} == {torch.float32}
    gpt = load(out_dir, device="cpu")
    layer = gpt.model.transformer.h[0].mlp.c_proj
    assert layer.weight.dtype == torch.float16

    def replace_weight():
        layer.weight = torch.nn.Parameter(layer.weight.flip(0))

    seen = []
    for change in (lambda: None, lambda: layer.weight.data.mul_(-2), replace_weight):
        change()
        seen.append(logprobs(gpt))
        assert seen[-1] == by_torch(gpt.model)
    assert seen[0] != seen[1] != seen[2]

    file = io.BytesIO()
    torch.save(gpt.model, file)
    plain.load_state_dict(gpt.model.state_dict())
    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for model in (plain, opened, copy.deepcopy(gpt.model).to("cpu")):
        assert seen[-1] == by_torch(model)
    gpt.model.to("cpu", torch.float32)
    assert logprobs(gpt) == by_torch(gpt.model)
    gpt.model.bfloat16()
    with pytest.warns(UserWarning, match="using engine kv_cache.*float32"):
        assert logprobs(gpt)[0] == pytest.approx(seen[-1][0], abs=0.3)


def test_the_last_line_says_how_the_weights_are_stored(cli, out_dir):
    def last_line(*arguments):
        return cli(sample, f"--out_dir={out_dir}", "--device=cpu", *arguments)[2][-1]

    assert "float16 weights" in last_line("--max_new_tokens=2")
    assert "float32 weights" in last_line("--max_new_tokens=2", "--dtype=float32")


@pytest.fixture
def library(monkeypatch, tmp_path):
    """A function that builds the kernel anew, quickly, with a cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "one.c").write_text("int one(void) { return 1; }")
    monkeypatch.setattr(cpu_build, "FOLDER", tmp_path)
    return cpu_build.library.__wrapped__


def compiler(tmp_path, monkeypatch, script):
    (tmp_path / "cc").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))


def test_the_cache_is_keyed_by_the_source_the_compiler_and_the_cpu(library, tmp_path, monkeypatch):
    names = [library()._name, library()._name]
    (tmp_path / "one.c").write_text("int one(void) { return 2; }")
    assert library().one() == 2
    for feature in ("A", "B"):  # the same command, on two machines
        compiler(tmp_path, monkeypatch, f'exec cc -D__FEATURE_{feature}__ "$@"')
        names.append(library()._name)
    assert names[0] == names[1] and len(list((tmp_path / "cache").rglob("*.so"))) == 4


def test_a_cache_that_cannot_be_written(library, tmp_path):
    (tmp_path / "cache").write_text("a file, where even root cannot make a folder")
    assert library().one() == 1


@pytest.mark.parametrize("kept", [0, 0.5, 1], ids=["empty", "cut short", "a wrong byte"])
def test_a_damaged_file_in_the_cache_is_built_again_once(kept, library, tmp_path, monkeypatch):
    log = tmp_path / "log"
    compiler(tmp_path, monkeypatch, f'echo "$*" >> {log}; exec cc "$@"')
    file = Path(library()._name)
    data = file.read_bytes()
    file.unlink()  # this process has mapped it
    file.write_bytes(data[: int(len(data) * kept)].replace(b"ELF", b"ORC"))
    assert library().one() == library().one() == 1
    assert log.read_text().count("-shared") == 2
    assert [file.read_bytes() for file in file.parent.iterdir()] == [data]


def test_a_compiler_that_fails_is_quoted(cli, out_dir, tmp_path, monkeypatch):
    compiler(tmp_path, monkeypatch, "echo 'cpu.c(9): fatal error C1083: sched.h'; echo bye; exit 2")
    monkeypatch.setattr(cpu_build, "library", cpu_build.library.__wrapped__)
    status, _, err = cli(sample, f"--out_dir={out_dir}", "--device=cpu", "--max_new_tokens=2")
    assert status == 0 and "using engine kv_cache: fused could not build its kernel" in err[0]
    assert "C1083: sched.h" in err[0] and "needs a C compiler" not in err[0]


def test_two_processes_build_at_once(tmp_path):
    (tmp_path / "one.c").write_text("int one(void) { return 1; }")
    code = (
        "import pathlib; from nanogpt_inference.kernels.cpu import build as cpu_build\n"
        f"cpu_build.FOLDER = pathlib.Path({str(tmp_path)!r})\n"
        "assert cpu_build.library().one() == 1"
    )
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    processes = [subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=env) for _ in "abcd"]
    assert [process.wait() for process in processes] == [0] * 4
    assert len(list((tmp_path / "nanogpt_inference").iterdir())) == 1


def test_with_no_compiler_auto_takes_kv_cache_and_gives_the_same_text(cli, out_dir, monkeypatch):
    arguments = [f"--out_dir={out_dir}", "--device=cpu", "--max_new_tokens=20", "--temperature=3"]
    expected = cli(sample, *arguments)[1]
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cpu_build, "library", cpu_build.library.__wrapped__)
    _, out, err = cli(sample, *arguments)
    assert out == expected and "using engine kv_cache: fused needs a C compiler" in err[0]


@pytest.mark.parametrize(
    ("n", "stride", "cache", "notices"),
    [(500, 1, True, 1), (500, 2, True, 0), (70, 1, True, 0), (500, 1, False, 0)],
)
def test_a_job_that_mostly_slides_is_told_of_stride(n, stride, cache, notices):
    gpt = owner(Engine(cache=cache), tiny_model(device="cpu", block_size=64, n_embd=128))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        Job(gpt, ["1"], Request(10, n, stride=stride)).plan()
    assert len(seen) == notices
    assert all("`stride`=16" in str(w.message) and "as few as 49" in str(w.message) for w in seen)
