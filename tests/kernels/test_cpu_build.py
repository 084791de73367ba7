"""Building the C kernel, and what happens if that fails."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from nanogpt_inference import sample
from nanogpt_inference.kernels.cpu import build as cpu_build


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


@pytest.mark.slow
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
