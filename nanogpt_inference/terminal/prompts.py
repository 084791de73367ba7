"""Read prompts from files as people save them."""

import codecs
import json
import re
import sys
from pathlib import Path

MAX_FILE_BYTES = 256 * 2**20
BYTE_ORDER_MARKS = {  # UTF-32 comes first, as its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str) -> str:
    """A file, or standard input for "-", without a byte-order mark and with \\n for line ends."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path!r}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{_name(path)} is over {MAX_FILE_BYTES >> 20} MiB: split it")
    encoding = next((e for mark, e in BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:
        raise ValueError(f"{_name(path)} is binary, or UTF-16 without a mark: save it as UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:  # a guess at an old code page would silently change text
        line = len((data[: error.start] + b".").splitlines())
        raise ValueError(f"{_name(path)} line {line} is not {encoding}: save it as UTF-8") from None
    # Files that were joined have a mark at the start of each part.
    return re.sub("(?m)^\ufeff+", "", re.sub("\r+\n|\r", "\n", text))


def read_prompts(path: str) -> dict[str, str]:
    """The prompts of a plain or JSON Lines file in order, each under the name of its line."""
    text = read_text(path).removesuffix("\x1a")  # the end-of-file mark of some Windows tools
    suffix = Path(path).suffix.lower()
    is_json = (
        suffix in (".jsonl", ".ndjson", ".json")
        or re.search(r'(?im)^[ \t\[]*\{.*"prompt"\s*:', text)
        or (suffix != ".txt" and re.match(r'[\s\[]*\{\s*"', text))
    )
    lines = {f"{_name(path)} line {n}": line for n, line in enumerate(text.split("\n"), start=1)}
    prompts = {
        place: _from_json(place, line) if is_json else line
        for place, line in lines.items()
        if line.strip()
    }
    if not prompts:
        raise ValueError(f"{_name(path)} has no prompts: write one on each line")
    return prompts


def _from_json(place: str, line: str) -> str:
    expected = f'{place}: expected one JSON object a line, like {{"prompt": "Hello"}}'
    try:
        record = json.loads(line, object_pairs_hook=tuple)  # pairs, to see a repeated key
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{expected} ({getattr(error, 'msg', 'too large')})") from None
    if not isinstance(record, tuple):
        raise ValueError(expected)
    found = [value for key, value in record if key.strip().lower() == "prompt"]
    if len(found) != 1 or not isinstance(found[0], str):
        raise ValueError(f'{place}: expected exactly one "prompt" field, holding a string')
    return found[0]


def _name(path: str) -> str:
    return "standard input" if path == "-" else path
