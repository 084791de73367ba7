"""Files of records: JSON Lines, a JSON array, or a table with a header."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

DELIMITERS = ",;\t|"
TITLE_ROWS = 20  # that may stand above a table's header
MISSING = object()


class Record(dict):
    """Its fields. It also remembers its pairs, to show a field that is there twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs

    def find(self, name: str) -> Any:
        """A field by its name in any letter case, or a nested one by a path like a.b.0.c."""
        found = [value for key, value in self.pairs if key.strip().lower() == name.lower()]
        if len(found) > 1:
            raise ValueError(f'expected exactly one "{name}" field')
        if found:
            return found[0]
        outer, _, inner = name.rpartition(".")
        holder = self.find(outer) if outer else MISSING
        if isinstance(holder, Record):
            return holder.find(inner)
        if isinstance(holder, list) and re.fullmatch(r"-?\d+", inner):
            return holder[int(inner)] if -len(holder) <= int(inner) < len(holder) else MISSING
        return MISSING


class Row(Record):
    """A table's record. Its values are all text, and it has no field for an empty cell."""


def has_a_header(text: str, field: str) -> bool:
    """Is the first line that of a table, with this column and others?"""
    first_line = text.lstrip("\n").partition("\n")[0]
    is_alone = first_line.strip().lower() == field.lower()
    return not is_alone and find_header(first_line, field, DELIMITERS, 1) is not None


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank."""
    number = 1
    counted = 0
    for found in re.finditer(r"(?m)^[^\S\n]*\S.*", text):  # blank lines take no memory
        number += text.count("\n", counted, found.start())
        counted = found.start()
        yield number, found[0]


def from_json_lines(name: str, text: str, field: str) -> Iterator[tuple[str, Record]]:
    """Each record under the name of its place."""
    for number, line in numbered_lines(text):
        place = f"{name} line {number}"
        expected = f'{place}: expected one JSON object a line, like {{"{field}": "Hello"}}'
        try:
            record = json.loads(line, object_pairs_hook=Record)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{expected} ({getattr(error, 'msg', 'too large')})") from None
        if not isinstance(record, Record):
            raise ValueError(expected)
        yield place, record


def from_json_array(name: str, text: str, field: str) -> Iterator[tuple[str, Record]]:
    try:
        items = json.loads(text, object_pairs_hook=Record)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name}: expected one JSON array of objects ({error})") from None
    for number, item in enumerate(items, start=1):
        place = f"{name} record {number}"
        if not isinstance(item, Record | str):
            raise ValueError(f'{place}: expected a JSON object, like {{"{field}": "Hello"}}')
        yield place, Record([(field, item)]) if isinstance(item, str) else item


class Header(NamedTuple):
    delimiter: str
    above: int  # rows before it
    spaced: bool  # a space follows each delimiter, and is no part of the cell


def find_header(text: str, field: str, delimiters: str, rows: int) -> Header | None:
    """The first row that has this column."""
    found = []
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter)
        for above, cells in enumerate(islice(reader, rows)):
            if field.lower() in [cell.strip().lower() for cell in cells]:
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                found.append(Header(delimiter, above, spaced))
                break
    return min(found, key=lambda header: header.above, default=None)


def from_table(name: str, text: str, field: str, tabs: bool) -> list[tuple[str, Record]]:
    """A header of one column shows no delimiter. Then it is a comma, or with `tabs` a tab."""
    header = find_header(text, field, "\t" * tabs + DELIMITERS, TITLE_ROWS)
    if header is None:
        first_line = text.lstrip().partition("\n")[0][:100]
        raise ValueError(
            f'{name} has no header with a "{field}" column, and begins with {first_line!r}: '
            "name one with --prompt_field, or for one prompt a line, end the file's name in .txt"
        )
    limit = csv.field_size_limit(len(text) + 1)
    reader = csv.reader(
        io.StringIO(text), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    try:
        skipped = [cells for cells in islice(reader, header.above) if "".join(cells).strip()]
        if skipped:
            warnings.warn(f"{name}: skipping what stands above the header", stacklevel=1)
        return list(_rows(name, reader))
    except csv.Error as error:
        problem = f"{name} line {reader.line_num} is not valid CSV ({error})"
        raise ValueError(f"{problem}: quote a cell whole, and double the quotes inside") from None
    finally:
        csv.field_size_limit(limit)


def _rows(name: str, reader: Any) -> Iterator[tuple[str, Record]]:
    columns = next(reader)
    while columns and not columns[-1].strip():
        columns.pop()
    line = reader.line_num + 1
    for cells in reader:
        place = f"{name} line {line}"
        line = reader.line_num + 1
        if "".join(cells[len(columns) :]).strip():
            problem = f"{place} has more cells than the header's {len(columns)}"
            raise ValueError(f"{problem}: put quotes around text with {reader.dialect.delimiter!r}")
        if cells[: len(columns)] == columns:
            raise ValueError(f"{place} repeats the header: delete that line")
        if "".join(cells).strip():
            yield place, Row([pair for pair in zip(columns, cells, strict=False) if pair[1]])
