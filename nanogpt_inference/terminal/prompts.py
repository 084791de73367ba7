"""Read prompts from files as people save them."""

import codecs
import json
import re
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

MAX_FILE_BYTES = 256 * 2**20
# The settings that a line may have.
SETTINGS = ("max_new_tokens", "temperature", "top_k", "top_p", "stop", "seed")
FIELDS = ("id", "continuation", *SETTINGS)
NO_FIELDS: dict[str, Any] = {}
BYTE_ORDER_MARKS = {  # UTF-32 comes first, as its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str) -> str:
    """A file, or standard input for "-", without a byte-order mark and with \\n for line ends."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = b"".join(
                islice(iter(lambda: file.read(2**20), b""), MAX_FILE_BYTES // 2**20 + 1)
            )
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
    text = re.sub("(?<!\r)\r\r+\n", "\n", text).replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined have a mark at the start of each part.
    return re.sub("(?m)^\ufeff+", "", text)


class Line(NamedTuple):
    prompt: str
    fields: dict[str, Any]  # those of FIELDS that it has, unless they are null


def read_prompts(path: str) -> dict[str, str]:
    """The prompts of a plain or JSON Lines file in order, each under the name of its line."""
    return {place: line.prompt for place, line in read_lines(path).items()}


def read_lines(path: str, field: str = "prompt") -> dict[str, Line]:
    text = read_text(path).removesuffix("\x1a")  # the end-of-file mark of some Windows tools
    suffix = Path(path).suffix.lower()
    is_json = (
        field != "prompt"
        or suffix in (".jsonl", ".ndjson", ".json")
        or re.search(r'(?im)^[ \t\[]*\{.*"prompt"\s*:', text)
        or (suffix != ".txt" and re.match(r'[\s\[]*\{\s*"', text))
    )
    lines, number, counted = {}, 1, 0
    for found in re.finditer(r"(?m)^[^\S\n]*\S.*", text):  # blank lines take no memory
        number, counted = number + text.count("\n", counted, found.start()), found.start()
        place = f"{_name(path)} line {number}"
        lines[place] = _from_json(place, found[0], field) if is_json else Line(found[0], NO_FIELDS)
    if not lines:
        raise ValueError(f"{_name(path)} has no prompts: write one on each line")
    return lines


class _Object(dict):
    """A JSON object that remembers its pairs, to show a repeated key."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _from_json(place: str, line: str, field: str) -> Line:
    expected = f'{place}: expected one JSON object a line, like {{"{field}": "Hello"}}'
    try:
        record = json.loads(line, object_pairs_hook=_Object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{expected} ({getattr(error, 'msg', 'too large')})") from None
    if not isinstance(record, _Object):
        raise ValueError(expected)
    pairs = [(key.strip().lower(), value) for key, value in record.pairs]
    found = [value for key, value in pairs if key == field.lower()]
    if len(found) != 1 or not isinstance(found[0], str):
        remedy = "" if found else f"; --prompt_field can name another, of {', '.join(record)[:100]}"
        raise ValueError(f'{place}: expected exactly one "{field}" field, holding a string{remedy}')
    fields = {key: value for key, value in pairs if key in FIELDS and value is not None}
    return Line(found[0], fields or NO_FIELDS)


def _name(path: str) -> str:
    return "standard input" if path == "-" else path
