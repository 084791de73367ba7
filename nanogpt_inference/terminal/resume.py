"""An output file from which a run goes on where it stopped.

Each row begins with a `run` field: the seed, and a hash of everything else that decides the rows.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO

import torch

from nanogpt_inference.model import GPT, dtype_of
from nanogpt_inference.terminal.command import notice


def run_name(seed: int, model: GPT, facts: Iterable[Any]) -> str:
    digest, c = hashlib.blake2b(digest_size=8), model.config
    # A sum of each tensor's bits is exact, and reads gigabytes in a moment.
    bits = (
        w.to(dtype_of(model)).contiguous().view(torch.int16) for w in model.state_dict().values()
    )
    sums = [int(w.sum(-1, dtype=torch.int32).sum()) for w in bits]
    for fact in (sums, c.n_head, c.gelu, c.eps, *facts):
        digest.update(repr(fact).encode(errors="backslashreplace"))
    return f"{seed}/{digest.hexdigest()}"


def stored_seed(path: str) -> int | None:
    if not Path(path).is_file():
        return None
    with open(path, "rb") as file:
        found = re.match(rb'\{"run": "(-?\d+)/', file.read(64))
    return int(found[1]) if found else None


def open_locked(path: str) -> TextIO:
    if Path(path).exists() and not Path(path).is_file():
        raise ValueError(f"--output must be a regular file, which {path} is not")
    try:
        file = open(path, "a+", encoding="ascii", errors="replace", newline="\n")
    except OSError as error:
        raise ValueError(
            f"cannot write {path}: {error.strerror}; choose another --output"
        ) from error
    if hasattr(os, "lockf"):
        try:
            file.seek(0)
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError) as error:
            message = f"another run is writing {path}: wait, or choose another --output"
            raise ValueError(message) from error
        except OSError as error:  # some network file systems have no locks
            notice(f"cannot lock {path} ({error.strerror}): do not start a second run on it")
    return file


def catch_up(
    file: TextIO, run: str, num_samples: int, count: Callable[[dict[str, Any]], None]
) -> int:
    """Pass each finished row to `count`, and return how many there are.

    The rest is cut off and made again: a torn line, or rows that Ctrl-C saved after a gap.
    """
    start, done, kept, number = json.dumps({"run": run})[:-1], 0, 0, 0
    prefixes = [re.escape(start[:n]) for n in range(len(start))]
    torn = re.compile("|".join([*prefixes, r'\{"run": "-?\d+']))  # a new seed's digits tell nothing
    file.seek(0)
    for number, line in enumerate(iter(file.readline, ""), start=1):
        whole = line.endswith("\n")
        if not (line.startswith(start) or (not whole and torn.fullmatch(line))):
            raise ValueError(
                f"{file.name} line {number} is from another model, prompts, settings or "
                "program: choose another --output"
            )
        try:
            row = json.loads(line) if whole else {}
            unbroken = row and number == done + 1  # every line before this one was kept
            is_next = (
                unbroken and row["prompt_index"] * num_samples + row.get("sample_index", 0) == done
            )
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{file.name} line {number} is damaged: delete it, and run again"
            ) from None
        if is_next:
            count(row)
            done, kept = done + 1, kept + len(line)
    if number > done:
        notice(f"{file.name} has a gap at row {done + 1:,}: the rest is made again")
    file.truncate(kept)
    file.seek(kept)
    return done
