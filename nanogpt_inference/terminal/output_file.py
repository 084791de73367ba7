"""The file of `--output`, from which a run goes on. No whole row of it is ever lost.

People open it in other programs: they add fields, delete rows, sort it and save it again. So each
line is read as JSON, missing rows go at the end, and only then is the file put in order.
"""

import codecs
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from nanogpt_inference.terminal.command import notice

RUN = re.compile(rb'"run"\s*:\s*"(-?\d+\\?/[^"]*)')
STRING = re.compile(
    rb'"(?:[^"\\]|\\.)*(?:"|\\?(?<!})$)'
)  # whole or torn; a last brace may end a row
ROW_START = b'{"run": "'


def _run_in(line: bytes) -> str:
    """As far as it was written. pandas puts a backslash before a slash."""
    found = RUN.search(line)
    return found[1].decode(errors="replace").replace("\\/", "/") if found else ""


def first_run(file: BinaryIO) -> str:
    return next((_run_in(line) for _, _, line in _lines(file)), "")


def stored_seed(path: str) -> int | None:
    if not Path(path).is_file():
        return None
    with open(path, "rb") as file:
        run = first_run(file)
    return int(run.partition("/")[0]) if run else None


def _lines(file: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """Those that are not blank, each with its number and its offset."""
    offset = file.seek(0)
    for number, line in enumerate(file, start=1):
        if text := line.removeprefix(codecs.BOM_UTF8).lstrip():
            yield number, offset + len(line) - len(text), text
        offset += len(line)


def _place_of(row: dict[str, Any]) -> tuple[int, int]:
    return int(row["prompt_index"]), int(row.get("sample_index") or row.get("choice_index") or 0)


class OutputFile:
    def __init__(self, path: str) -> None:
        if Path(path).exists() and not Path(path).is_file():
            raise ValueError(f"--output must be a regular file, which {path} is not")
        self.path = path
        self.needs_sorting = False
        try:
            self.file = open(path, "a+b")
        except OSError as error:
            message = f"cannot write {path}: {error.strerror}; choose another --output"
            raise ValueError(message) from error
        target = Path(path).resolve()
        self.lock = FileLock(target.with_name(f".{target.name}.lock"), timeout=0)

    def __enter__(self) -> "OutputFile":
        try:
            self.lock.acquire()
        except Timeout as error:
            self.file.close()
            message = f"another run is writing {self.path}: wait, or choose another --output"
            raise ValueError(message) from error
        except OSError as error:  # some network file systems have no locks
            notice(f"cannot lock {self.path} ({error.strerror}): do not start a second run on it")
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()
        with suppress(OSError):
            os.remove(self.lock.lock_file)
        self.lock.release()

    def write(self, line: str) -> None:
        self.file.write(line.encode())

    def flush(self) -> None:
        self.file.flush()

    def catch_up(
        self, difference: Callable[[str], str | None], job: Any, count: Callable[[dict], None]
    ) -> Sequence[int]:
        """Pass each row to `count`, and return the numbers of the job's rows that are missing."""
        accepted: set[str] = set()
        places: dict[tuple[int, int], None] = {}  # in the file's order
        end = 0  # of the last whole row
        for number, offset, line in _lines(self.file):
            where = f"{self.path} line {number}"
            row = _row_in(line, where)
            has_a_whole_run = row or line.count(b'"') >= 4
            if has_a_whole_run and (run := _run_in(line)) not in accepted:
                if other := difference(run):
                    raise ValueError(f"{where} was made with {other}: choose another --output")
                accepted.add(run)
            if row:
                try:
                    if _place_of(row) not in places:
                        count(row)
                    places[_place_of(row)] = None
                except (ValueError, LookupError, TypeError):
                    raise ValueError(f"{where} is damaged: delete it, and run again") from None
                self.needs_sorting |= offset != end and end > 0  # which drops blank lines
                end = offset + len(line)

        self.file.truncate(end)
        self.file.seek(max(0, end - 1))
        if self.file.read(1) not in (b"", b"\n"):
            self.file.write(b"\n")
        missing = [number for number in range(job.total) if job.place_of(number) not in places]
        self.needs_sorting |= list(places) != list(
            map(job.place_of, range(job.total)[: len(places)])
        )
        return missing

    def put_in_order(self) -> None:
        """In a copy, which then takes the file's place at once."""
        if not self.needs_sorting:
            return
        rows = sorted(
            (_place_of(json.loads(line)), offset) for _, offset, line in _lines(self.file)
        )
        target = Path(self.path).resolve()
        with NamedTemporaryFile(dir=target.parent, prefix=target.name, delete=False) as copy:
            for _, offset in rows:
                self.file.seek(offset)
                copy.write(self.file.readline())
            copy.flush()
            os.fsync(copy.fileno())
        shutil.copymode(target, copy.name)
        self.file.close()  # or Windows would not replace it
        os.replace(copy.name, target)


def _row_in(line: bytes, where: str) -> dict[str, Any] | None:
    """None for our last line, if a killed run tore it. That is ASCII, and its braces are open."""
    is_ours = ROW_START.startswith(line) or re.match(rb'\{"run": "-?\d*(/|$)', line)
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        outside_strings = STRING.sub(b"", line)
        is_open = outside_strings.count(b"{") > outside_strings.count(b"}")
        if is_ours and is_open and line.isascii() and not line.endswith(b"\n"):
            return None
        if is_ours:
            raise ValueError(f"{where} is damaged: mend or delete it, and run again") from None
        row = None
    if not (isinstance(row, dict) and _run_in(line)):
        raise ValueError(f"{where} is from another program: choose another --output")
    return row
