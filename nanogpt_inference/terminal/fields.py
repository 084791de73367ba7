"""What a record's fields mean: its prompt, its settings, and what goes on to its rows."""

import difflib
import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from nanogpt_inference.loading.texts import are_ids, without_padding
from nanogpt_inference.terminal import choices
from nanogpt_inference.terminal.records import MISSING, Record, Row

# The settings that a line may have.
SETTINGS = ("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "stop", "seed")
WHOLE_NUMBERS = ("max_new_tokens", "top_k", "seed")
SAME_AS = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
# Ours and other samplers', which a line cannot have.
OTHER_SETTINGS = (
    "num_samples stop_at_eot stride window logprobs top_logprobs logit_bias n best_of do_sample "
    "num_beams num_return_sequences max_length min_length min_tokens min_new_tokens min_p "
    "presence_penalty frequency_penalty repeat_penalty length_penalty no_repeat_ngram_size "
    "typical_p stop_sequences stop_token_ids ignore_eos n_predict max_output_tokens temp"
).split()
LIKE_A_CONTINUATION = ("completion", "target", "answer", "response", "ending", "continuations")


class Line(NamedTuple):
    prompt: str | list[int]
    fields: dict[str, Any]  # its id, continuation, label and settings, unless they are null
    kept: dict[str, Any] = {}  # the fields that --keep names
    unknown_settings: tuple[str, ...] = ()  # fields that look like settings, and are none of ours
    endings: tuple[str, ...] = ()  # fields that look like continuations
    own_labels: Sequence[Any] = ()  # of its choices
    is_a_row: bool = False  # of a table


def line_of(
    record: Record,
    prompt_field: str,
    continuation_fields: Sequence[str],
    keep: Sequence[str],
    label_field: str,
) -> Line:
    prompt = record.find(prompt_field) if prompt_field else ""
    if prompt is None and isinstance(record, Row):
        raise ValueError(f"its {prompt_field} cell is empty: fill it, or delete the row")
    if choices.has_choices(prompt) and all(isinstance(text, str) for text in prompt):
        raise ValueError(
            f"its {prompt_field} is a list, and choices must be continuations: {choices.HARNESS}"
        )
    if not isinstance(prompt, str) and not are_ids(prompt):
        others = f"; --prompt_field can name another, of {', '.join(record)[:100]}"
        holding = f'expected exactly one "{prompt_field}" field, holding a string or token ids'
        raise ValueError(
            holding + (others if prompt is MISSING or isinstance(prompt, dict) else "")
        )
    if prompt_field == "input_ids" and are_ids(prompt):  # as transformers' tokenizers give them
        prompt = without_padding(record | {"input_ids": prompt})

    given = {key.strip().lower(): value for key, value in record.pairs if value is not None}
    fields = {name: value for name, value in given.items() if name in ("id", *SETTINGS)}
    overruled = []  # by our own name for the same setting
    for alias, name in SAME_AS.items():
        if alias in given and fields.setdefault(name, given[alias]) != given[alias]:
            overruled.append(alias)
    if (continuation := choices.continuation_of(record, continuation_fields)) is not None:
        fields["continuation"] = continuation
    own_labels = []
    if continuation and label_field and (label := record.find(label_field)) is not MISSING:
        fields["label"] = "" if label is None else label
        if choices.has_choices(continuation):
            own_labels = choices.own_labels(record, continuation_fields, label)

    kept = {name: value for name in keep if (value := record.find(name)) is not MISSING}
    inner = [
        (f"{key}.{name}", value)
        for key, holder in record.pairs
        if isinstance(holder, Record) and key != "id"
        for name, value in holder.pairs
    ]
    pairs = [pair for pair in record.pairs + inner if pair[1] is not None]
    unknown = [key for key, _ in pairs if _is_an_unknown_setting(key)]
    endings = [key for key, value in pairs if value is not prompt and _is_ending(key, value)]
    endings += _numbered([key for key, value in pairs if isinstance(value, str)], prompt_field)
    unknown += overruled
    is_a_row = isinstance(record, Row)
    return Line(prompt, fields, kept, tuple(unknown), tuple(endings), own_labels, is_a_row)


@functools.cache
def _is_an_unknown_setting(key: str) -> bool:
    """Another sampler's, or ours in another spelling or nested in another field."""
    if key.strip().lower() in (*SETTINGS, *SAME_AS):
        return False
    name = re.sub(r"[^a-z]", "", key.rpartition(".")[2].lower())
    settings = [setting.replace("_", "") for setting in (*SETTINGS, *SAME_AS, *OTHER_SETTINGS)]
    return name in settings or (
        len(name) > 6 and bool(difflib.get_close_matches(name, settings, 1, 0.88))
    )


def _is_ending(key: str, value: Any) -> bool:
    if isinstance(value, list):
        texts = [item for item in value if isinstance(item, str | Record)]  # or objects with them
        return key != "stop" and 0 < len(texts) == len(value)
    if isinstance(value, str):
        return key.lower() in LIKE_A_CONTINUATION or value.startswith(('["', "['"))
    return False


def _numbered(keys: list[str], prompt_field: str) -> list[str]:
    """Such as answer0 and answer1, option_a and option_b, or A and B."""
    stems = [_stem(key) for key in keys]
    counts = Counter(stems)
    alike = [key for key, stem in zip(keys, stems, strict=True) if stem and counts[stem] > 1]
    return [key for key in alike if key.strip().lower() != prompt_field.lower()]


@functools.cache
def _stem(key: str) -> str:
    """With # for its number or letter, or nothing if it has none."""
    stem, count = re.subn(r"\d+$|(?<![A-Za-z])[A-Ja-j]$|(?<=[a-z])[A-J]$", "#", key.strip())
    return stem * count


def settings_of(line: Line) -> dict[str, Any]:
    """With numbers as numbers: a table has them as text, and pandas writes 5 as 5.0."""
    settings = {name: value for name, value in line.fields.items() if name in SETTINGS}
    for name, value in settings.items():
        if name != "stop" and isinstance(value, str):
            try:
                value = int(value) if value.strip().lstrip("-").isdecimal() else float(value)
            except ValueError:
                raise ValueError(f"{name} must be a number like 5 or 0.5, not {value!r}") from None
        is_whole = name in WHOLE_NUMBERS and isinstance(value, float) and value.is_integer()
        settings[name] = int(value) if is_whole else value
    return settings


def label_of(line: Line) -> int | None:
    """The index of the right choice, if the line has choices and a label."""
    continuation: Any = line.fields.get("continuation")
    if "label" not in line.fields or not choices.has_choices(continuation):
        return None
    return choices.index_of(line.fields["label"], len(continuation), line.own_labels)
