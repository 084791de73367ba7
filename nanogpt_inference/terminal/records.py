"""Files of records: JSON Lines, a JSON array, or a table with a header."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Any, NamedTuple

DELIMITERS = ",;\t|"
TITLE_ROWS = 20  # that may stand above a table's header, beside empty ones
MAX_DEPTH = 32  # of the lists that a path may lead through
MISSING = object()


class Record(dict):
    """Its fields. It also remembers its pairs, to show a field that is there twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs

    def find(self, name: str) -> Any:
        """A field by its name in any letter case, or a nested one by a path like a.b.0.c."""
        found = [value for key, value in self.pairs if key.strip().lower() == name.lower()]
        filled = [value for value in found if value is not None]
        if len(filled) > 1:
            raise ValueError(f'expected exactly one "{name}" field')
        if found:
            return filled[0] if filled else None
        outer, _, inner = name.rpartition(".")
        return _within(self.find(outer), inner) if outer else MISSING


class Row(Record):
    """A table's record. Its values are all text, or None for an empty cell."""

    def __init__(self, pairs: list[tuple[str, Any]], columns: set[str]) -> None:
        super().__init__(pairs)
        self.columns = columns  # in lower case; a short row has no pairs for the last ones

    def find(self, name: str) -> Any:
        found = super().find(name)
        return None if found is MISSING and name.lower() in self.columns else found


class Gathered(list):
    """What a path gives that passes through a list: that field of each item."""


def _within(holder: Any, name: str, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"its lists are nested over {MAX_DEPTH} deep: flatten them")
    if isinstance(holder, Record):
        return holder.find(name)
    if not isinstance(holder, list):
        return MISSING
    if re.fullmatch(r"-?\d+", name):
        return holder[int(name)] if -len(holder) <= int(name) < len(holder) else MISSING
    values = Gathered(_within(item, name, depth + 1) for item in holder)
    return values if values and MISSING not in values else MISSING


def is_a_table(text: str, field: str, may_be_ragged: bool) -> bool:
    """In a file whose name does not say so. Prose may begin "Prompt, friendly service"."""
    header = find_header(text, field, DELIMITERS)
    if header is None:
        return False
    with _any_cell_size(text):
        rows = _reader(text, header, strict=False)
        has_a_title = bool([cells for cells in islice(rows, header.above) if any(cells)])
        columns = next(rows)
        fit = [len(cells) == len(columns) for cells in rows if "".join(cells).strip()]
    all_fit = bool(fit) and all(fit)
    if len(columns) == 1:
        return all_fit and not has_a_title

    # Prose has a space after a comma, and phrases between its commas.
    has_phrases = any(" " in column.strip() for column in columns)
    if header.spaced and has_phrases:
        return False
    if header.spaced or has_phrases:
        return all_fit
    most_fit = 2 * sum(fit) > len(fit)  # the others will be refused
    return most_fit or (may_be_ragged and not has_a_title)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank."""
    number = 1
    counted = 0
    for found in re.finditer(r"(?m)^[^\S\n]*\S.*", text):  # StringIO would copy all of the text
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


def find_header(text: str, field: str, delimiters: str) -> Header | None:
    """The first row that has this column.

    If several rows have it, we prefer one that names more columns, and is as wide as the next row.
    """
    found = []
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter)
        filled = ((above, cells) for above, cells in enumerate(reader) if "".join(cells).strip())
        rows = list(islice(filled, TITLE_ROWS))
        for (above, cells), (_, following) in pairwise([*rows, (0, [])]):
            if field.lower() in _names(cells) and not _is_a_title(cells, following, field):
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                is_wide = sum(map(bool, _names(cells))) > 1 and len(following) == len(cells)
                found.append((not is_wide, above, Header(delimiter, above, spaced)))
    return min(found, key=lambda candidate: candidate[:2])[2] if found else None


def _is_a_title(cells: list[str], following: list[str], field: str) -> bool:
    """A title above the header may be the column's very word."""
    names, below = _names(cells), _names(following)
    is_empty_over_the_column = ("", field.lower()) in zip(names, below, strict=False)
    is_only_spelt_otherwise = names == below and cells != following
    return is_empty_over_the_column or is_only_spelt_otherwise


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def from_table(name: str, text: str, field: str, tabs: bool) -> list[tuple[str, Record]]:
    """A header of one column shows no delimiter. Then it is a comma, or with `tabs` a tab."""
    header = find_header(text, field, "\t" * tabs + DELIMITERS)
    if header is None:
        first_line = text.lstrip().partition("\n")[0][:100]
        raise ValueError(
            f'{name} has no header with a "{field}" column, and begins with {first_line!r}: '
            "name one with --prompt_field, or for one prompt a line, end the file's name in .txt"
        )
    try:
        with _any_cell_size(text):
            has_no_quoting = _quotes_are_text(name, text, header)
            reader = _reader(
                text, header, quoting=csv.QUOTE_NONE if has_no_quoting else csv.QUOTE_MINIMAL
            )
            if [cells for cells in islice(reader, header.above) if "".join(cells).strip()]:
                warnings.warn(f"{name}: skipping what stands above the header", stacklevel=1)
            return list(_rows(name, reader))
    except csv.Error as error:
        problem = f"{name} line {reader.line_num} is not valid CSV ({error})"
        raise ValueError(f"{problem}: quote a cell whole, and double the quotes inside") from None


@contextmanager
def _any_cell_size(text: str) -> Iterator[None]:
    limit = csv.field_size_limit(len(text) + 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _reader(text: str, header: Header, **dialect: Any) -> Any:
    usual: Any = {"delimiter": header.delimiter, "skipinitialspace": header.spaced, "strict": True}
    return csv.reader(io.StringIO(text), **usual | dialect)


def _quotes_are_text(name: str, text: str, header: Header) -> bool:
    """Files with tabs or bars often quote nothing, and then a cell may begin with a quote.

    Read as CSV, such a cell fails, or swallows lines that each have all the cells of a row.
    """
    if header.delimiter not in "\t|" or '"' not in text:
        return False
    lines = text.split("\n")
    if '"' in lines[header.above]:  # the header is quoted, so the file does quote
        return False
    reader = _reader(text, header)
    delimiters = lines[header.above].count(header.delimiter)

    def are_rows(some: list[str]) -> bool:
        return all(line.count(header.delimiter) == delimiters for line in some if line.strip())

    first = 0  # of the lines of the row that is read next
    try:
        for _ in reader:
            if reader.line_num > first + 1 and are_rows(lines[first : reader.line_num]):
                if delimiters:
                    return True
                raise ValueError(
                    f"{name} lines {first + 1} to {reader.line_num} may be one quoted cell, or a "
                    "prompt each: name the file .csv for the one, or .txt for the other"
                )
            first = reader.line_num
    except csv.Error:
        return first > header.above and are_rows(lines[first:])
    return False


def _rows(name: str, reader: Any) -> Iterator[tuple[str, Record]]:
    columns = next(reader)
    while columns and not columns[-1].strip():
        columns.pop()
    names = set(_names(columns))
    line = reader.line_num + 1
    for cells in reader:
        place = f"{name} line {line}"
        line = reader.line_num + 1
        if "".join(cells[len(columns) :]).strip():
            problem = f"{place} has more cells than the header's {len(columns)}"
            raise ValueError(f"{problem}: put quotes around text with {reader.dialect.delimiter!r}")
        if cells[: len(columns)] == columns:
            raise ValueError(f"{place} repeats the header: delete that line")
        is_a_rule = reader.dialect.delimiter == "|" and re.fullmatch(
            r"[\s:]*---[\s:-]*", "".join(cells)
        )
        if "".join(cells).strip() and not is_a_rule:  # as under a header in Markdown
            pairs = zip(columns, cells, strict=False)
            yield place, Row([(column, cell or None) for column, cell in pairs], names)
