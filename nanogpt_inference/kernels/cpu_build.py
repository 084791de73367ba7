"""Compile cpu.c on first use, with the system's C compiler."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("cpu.c")
# Not -ffast-math: it drops the tests for NaN, and can change how the whole process rounds.
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fPIC"]


class CannotBuild(Exception):
    pass


@functools.cache
def library() -> ctypes.CDLL:
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS]
    if platform.machine() == "x86_64":  # every 64-bit Arm has the same vectors
        compiler.append("-march=native")

    # The compiler's own macros name its version and this CPU's features. They are part of the
    # file's name, because the machines of a cluster share one home folder.
    macros = sorted(_run([*compiler, "-dM", "-E", "-x", "c", os.devnull]).splitlines())
    facts = repr((compiler, macros)).encode() + SOURCE.read_bytes()
    name = f"cpu-{hashlib.blake2b(facts, digest_size=12).hexdigest()}.so"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "nanogpt_inference"
    try:
        return _load(compiler, cache / name)
    except OSError:  # the cache cannot be written, or its file is damaged
        with tempfile.TemporaryDirectory() as folder:
            return _load(compiler, Path(folder, name))


def _load(compiler: list[str], file: Path) -> ctypes.CDLL:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        # The file appears whole or not at all, since another process may be building it too.
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            built = Path(folder, file.name)
            command = [*compiler, "-shared", str(SOURCE), "-o", str(built), "-lm"]
            try:
                _run([*command, "-fopenmp"])
            except CannotBuild:  # Apple's compiler has no OpenMP, so there we have one thread
                _run(command)
            built.replace(file)
    return ctypes.CDLL(str(file))


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CannotBuild(f"{command[0]}: {error.strerror}") from error
    if done.returncode:
        raise CannotBuild(done.stderr)
    return done.stdout
