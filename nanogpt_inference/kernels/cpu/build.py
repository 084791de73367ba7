"""Compile the C files on first use, with the system's C compiler."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
# Not -ffast-math: it drops the tests for NaN, and can change how the whole process rounds.
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fPIC"]


class NoCompiler(Exception):
    pass


class CannotBuild(Exception):
    """With what the compiler said."""


@functools.cache
def library() -> ctypes.CDLL:
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS]
    if platform.machine() == "x86_64":  # every 64-bit Arm has the same vectors
        compiler.append("-march=native")

    # The compiler's own macros name its version and this CPU's features. They are part of the
    # file's name, because the machines of a cluster share one home folder.
    macros = sorted(_run([*compiler, "-dM", "-E", "-x", "c", os.devnull]).splitlines())
    facts = repr((compiler, macros)).encode() + b"".join(
        map(Path.read_bytes, sorted(FOLDER.glob("*.[ch]")))
    )
    name = f"cpu-{_digest(facts)}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "nanogpt_inference"
    try:
        return _load(compiler, cache, name)
    except OSError:  # the cache cannot be written, or nothing may run from there
        with tempfile.TemporaryDirectory() as folder:
            return _load(compiler, Path(folder), name)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


def _load(compiler: list[str], cache: Path, name: str) -> ctypes.CDLL:
    """A file's name ends in the digest of its bytes, because loading a damaged one can crash."""
    for file in cache.glob(f"{name}-*.so"):
        if file.stem.endswith(_digest(file.read_bytes())):
            return ctypes.CDLL(str(file))
        file.unlink(missing_ok=True)

    cache.mkdir(parents=True, exist_ok=True)
    # The file appears whole or not at all, since another process may be building it too.
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        built = Path(folder, "cpu.so")
        sources = map(str, sorted(FOLDER.glob("*.c")))
        _run([*compiler, "-shared", *sources, "-o", str(built), "-lm"])
        file = built.replace(cache / f"{name}-{_digest(built.read_bytes())}.so")
    return ctypes.CDLL(str(file))


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise NoCompiler(f"{command[0]}: {error.strerror}") from error
    if done.returncode:
        raise CannotBuild(done.stderr or done.stdout or f"{command[0]} failed, and said nothing")
    return done.stdout
