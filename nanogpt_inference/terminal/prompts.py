"""Read prompts from files as people save them."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nanogpt_inference.terminal import records
from nanogpt_inference.terminal.fields import Line, line_of
from nanogpt_inference.terminal.records import Record

MAX_FILE_BYTES = 256 * 2**20
# A list, an array, a tensor or a tuple of numbers, as Python prints it.
PRINTED_IDS = re.compile(
    r"\s*(?:(\w+\()?\[(?:[\d\s,.()\[\]]|np\.u?int)*\](,.*\)|\))?|\(\d+,[\d\s,]*\))\s*"
)
NO_FIELDS: dict[str, Any] = {}
JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv", ".tab", ".psv")
OTHER_RECORDS = (".parquet", ".arrow", ".xlsx", ".xls", ".ods", ".yaml", ".yml", ".toml", ".xml")


def _read_bytes(path: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            unpacked = gzip.open(file) if path.lower().endswith(".gz") else file
            data = unpacked.read(MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or not gzip's ({error}): fetch it again") from error
    except OSError as error:
        raise ValueError(f"cannot read {path!r}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{_name(path)} is over {MAX_FILE_BYTES >> 20} MiB: split it")
    return data


def read_text(path: str) -> str:
    """A file, or standard input for "-", with \\n for its line ends."""
    data = _read_bytes(path)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        problem = f"{_name(path)} line {line} is not {error.encoding}"
        raise ValueError(f"{problem}: save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{_name(path)} holds a NUL, which text does not: save it as UTF-8")
    return text.replace("\ufeff", "")  # files that were joined have a byte-order mark for each


def read_lines(
    path: str,
    field: str = "prompt",
    continuation_fields: Sequence[str] = ("continuation",),
    keep: Sequence[str] = (),
    label_field: str = "label",
) -> dict[str, Line]:
    name = _name(path)
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in OTHER_RECORDS:
        raise ValueError(
            f"{name} holds records that we cannot read: save them as JSON Lines or CSV"
        )
    text = read_text(path).removesuffix("\x1a")  # the end-of-file mark of some Windows tools
    found = _records(name, text, suffix, field or continuation_fields[0])
    lines = {}
    if found is None:
        for number, prompt in records.numbered_lines(text):
            lines[f"{name} line {number}"] = Line(prompt, NO_FIELDS)
    for place, record in found or ():
        try:
            lines[place] = line_of(record, field, continuation_fields, keep, label_field)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if not lines:
        raise ValueError(f"{name} has no prompts: write one on each line")
    if any(line.is_a_row for line in lines.values()):
        _refuse_ids_as_text(name, [line.prompt for line in lines.values()])
        _refuse_ids_as_text(name, [line.fields.get("continuation") for line in lines.values()])
    return lines


def _refuse_ids_as_text(name: str, column: list) -> None:
    """pandas writes a list or an array as Python prints it, which may leave ids out."""
    cells = [cell for held in column if held for cell in (held if type(held) is list else [held])]
    if cells and all(isinstance(cell, str) and PRINTED_IDS.fullmatch(cell) for cell in cells):
        raise ValueError(
            f"{name} has a column of lists of numbers, like {cells[0][:30]!r}: save it as JSON "
            "Lines, where a list is token ids and a string is text"
        )


def _records(name: str, text: str, suffix: str, field: str) -> Iterable[tuple[str, Record]] | None:
    """None if the file has one prompt a line. A .txt file or standard input must leave no doubt."""
    is_plain = suffix == ".txt" or name == _name("-")
    if suffix in TABLES or (suffix not in JSON and records.is_a_table(text, field, not is_plain)):
        return records.from_table(name, text, field, tabs=suffix in (".tsv", ".tab"))
    is_json = (
        field != "prompt"
        or suffix in JSON
        or re.search(r'(?im)^[ \t\[]*\{.*"prompt"\s*:', text)
        or (suffix != ".txt" and re.match(r'[\s\[]*\{\s*"', text))
    )
    if re.match(r"\s*\[", text) and (is_json or _is_an_array_of_texts(text)):
        return records.from_json_array(name, text, field)
    return records.from_json_lines(name, text, field) if is_json else None


def _is_an_array_of_texts(text: str) -> bool:
    try:
        return {type(item) for item in json.loads(text)} in ({str}, {dict})
    except (ValueError, RecursionError):
        return False


def _name(path: str) -> str:
    return "standard input" if path == "-" else path
