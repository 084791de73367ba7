"""A record's choices, and which of them is the right one."""

import json
import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from nanogpt_inference.loading.texts import are_ids
from nanogpt_inference.terminal.records import MISSING, Gathered, Record, Row

NO_LABEL = ("", "-1")  # test splits keep their answers back with these
HARNESS = "for such a task, use lm-evaluation-harness with nanogpt_inference.harness.Adapter"


def continuation_of(record: Record, fields: Sequence[str]) -> Any:
    """A text, a list of choices, or None. Several fields hold a choice each, or a list of them."""
    values = [_value(record, field) for field in fields]
    if len(values) <= 1:
        return next((value for value in values if value is not MISSING), None)
    while len(values) > 1 and values[-1] is None:  # this record has fewer choices than others
        values.pop()
    choices: list[Any] = []
    for field, value in zip(fields, values, strict=False):
        if value is MISSING or value is None:
            raise ValueError(f"it has no {field}, a --continuation_field")
        choices += value if has_choices(value) else _texts(field, [value])
    return choices


def _value(record: Record, field: str) -> Any:
    value = record.find(field)
    if isinstance(value, Record) and all(isinstance(text, str) for text in value.values()):
        return list(value.values())
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, Record):
        inner = [key for key, held in first.items() if isinstance(held, str) or has_choices(held)]
        if not inner:
            raise ValueError(f"{field} has its choices as keys, if it has any: {HARNESS}")
        raise ValueError(
            f"{field} holds more than texts: name a field in it, like {field}.{inner[0]}"
        )
    if isinstance(value, Gathered):
        return _texts(field, value)
    is_a_list = isinstance(value, str) and re.fullmatch(r"""(?s)\[\s*["'].*["']\s*\]""", value)
    if is_a_list and isinstance(record, Row):  # a table can hold one only as text
        try:
            return json.loads(value)
        except ValueError:
            raise ValueError('write its list of choices as JSON, like ["a", "b"]') from None
    return value


def _texts(field: str, values: list) -> list:
    """Numbers would be taken for one text's token ids."""
    for value in values:
        if not isinstance(value, str) and not are_ids(value):
            raise ValueError(f"each choice in {field} must be a string, not {value!r:.60}")
    return list(values)


def has_choices(continuation: Any) -> bool:
    return isinstance(continuation, list) and bool(continuation) and not are_ids(continuation)


def own_labels(record: Record, fields: Sequence[str], label: Any) -> list:
    """The names of their fields or keys, or else a field `label` beside their texts."""
    if len(fields) > 1 and _spelled(label) in map(_spelled, fields):
        return [field for field in fields if record.find(field) is not None]
    labels: list[Any] = []
    for field in fields:
        found = record.find(field)
        if not isinstance(found, Record):
            outer, dot, _ = field.rpartition(".")
            found = record.find(f"{outer}{dot}label")
        labels += found if isinstance(found, list | Record) else []
    return labels


def index_of(label: Any, count: int, own: Sequence[Any]) -> int | None:
    """Of the right one among `count` choices, which may have labels of their `own`."""
    if _spelled(label) in NO_LABEL:
        return None
    names = [_spelled(name) for name in own] if len(own) == count else list(ascii_uppercase[:count])
    if _spelled(label) in names:
        return names.index(_spelled(label))
    expected = f"one of {', '.join(names)}"
    if not any(name.isdecimal() for name in names):
        if _spelled(label) in map(str, range(count)):
            return int(_spelled(label))
        expected = f"a choice's index, from 0 to {count - 1}, or {expected}"
    raise ValueError(
        f"label must be {expected}, not {label!r:.60}; an empty --label_field ignores it"
    )


def _spelled(label: Any) -> str:
    """pandas writes 1 as 1.0."""
    return str(label).strip().removesuffix(".0").upper()
