"""The prompts that sample.py's flags name, or that are typed in, and the jobs that they make."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request, request_for
from nanogpt_inference.loading.texts import are_ids
from nanogpt_inference.scoring.scoring import Scoring
from nanogpt_inference.scoring.token_file import TokenFile
from nanogpt_inference.terminal import fields
from nanogpt_inference.terminal.choices import has_choices
from nanogpt_inference.terminal.command import notice
from nanogpt_inference.terminal.fields import Line
from nanogpt_inference.terminal.flags import each_of, has_token_file, kept_fields, stops_of
from nanogpt_inference.terminal.prompts import read_lines, read_text

if TYPE_CHECKING:
    from nanogpt_inference.api import LanguageModel
    from nanogpt_inference.sample import Settings

Lines = dict[str, Line]  # under the names of their places


def given_lines(s: Settings) -> Lines:
    if has_token_file(s):
        return {}  # each rank maps it
    if s.start.startswith("FILE:") and not s.prompts:
        return {s.start[5:]: Line(read_text(os.path.expanduser(s.start[5:])), {})}
    if not s.prompts:
        return {"--start": Line(s.start, {})}

    continuation_fields = list(filter(None, each_of(s.continuation_field))) if s.score else []
    keep = kept_fields(s)
    lines = read_lines(s.prompts, s.prompt_field, continuation_fields, keep, s.label_field)
    for name in keep:
        if not any(name in line.kept for line in lines.values()):
            raise ValueError(f"no line of {s.prompts} has a field {name}: leave it out of --keep")
    if not s.score:
        _check_the_settings(s, lines)
    elif continuation_fields:
        _check_the_choices(s, lines, continuation_fields[0])
    return lines


def _check_the_settings(s: Settings, lines: Lines) -> None:
    """A field such as `seed` may be a setting, or only a note on where the prompt came from."""
    if s.per_prompt is False:
        return
    keep = set(kept_fields(s))
    for place, line in lines.items():
        if s.per_prompt is None and (known := sorted(line.fields.keys() & fields.SETTINGS)):
            raise ValueError(
                f"{place} sets {', '.join(known)}: give --per_prompt=True to apply "
                "each line's own settings, or --per_prompt=False to ignore them"
            )
        for name in line.unknown_settings:
            if keep.isdisjoint([name, name.partition(".")[0]]):
                raise ValueError(
                    f"{place} has {name}, and a line can set only {', '.join(fields.SETTINGS)}: "
                    "rename it, copy it to the rows with --keep, or give --per_prompt=False"
                )


def _check_the_choices(s: Settings, lines: Lines, field: str) -> None:
    for place, line in lines.items():
        if field != "continuation" and "continuation" not in line.fields:
            hint = "; repeat that flag for several" if "," in field else ""
            raise ValueError(f"{place} has no {field}, the --continuation_field{hint}")
        if line.endings and "continuation" not in line.fields:
            raise ValueError(
                f"{place} has {', '.join(line.endings)[:100]}: name what is to be scored with "
                "--continuation_field, or give an empty --continuation_field= to score the prompts"
            )
        _at(place, fields.label_of, line)
        if "label" in line.fields and are_ids(line.fields["continuation"]):
            raise ValueError(
                f"{place} has a label, but a list of numbers is one continuation's token ids: "
                "write choices as strings, or give an empty --label_field="
            )
    labelled = [line.fields["continuation"] for line in lines.values() if "label" in line.fields]
    if s.label_field and not any(map(has_choices, labelled)):
        problem = f"no line of {s.prompts} has both choices and a field {s.label_field}"
        if s.label_field != "label":
            raise ValueError(f"{problem}: name another with --label_field")
        if any(has_choices(line.fields.get("continuation")) for line in lines.values()):
            notice(f"{problem}: for an accuracy, name the right answer's with --label_field")


def _at(place: str, read: Callable[..., Any], *arguments: Any) -> Any:
    """Call it, and name the place if it refuses. There, a setting is no flag."""
    try:
        return read(*arguments)
    except ValueError as error:
        raise ValueError(f"{place}: {str(error).replace('`', '')}") from None


def scoring_for(s: Settings, gpt: LanguageModel, lines: Lines) -> Scoring:
    return Scoring(
        gpt,
        TokenFile(s.prompts) if has_token_file(s) else _prompts_of(lines),
        [line.fields.get("continuation") for line in lines.values()],
        window=s.window,
        overlap=s.overlap,
        top_logprobs=s.top_logprobs,
        words=s.words,
        bos=s.bos,
        entropy=s.entropy,
        delimiter=s.delimiter,
    )


def job_for(s: Settings, gpt: LanguageModel, lines: Lines, options: dict[str, Any]) -> Job:
    """`options` are keywords of `gpt.generate`."""
    own = {}
    for i, (place, line) in enumerate(lines.items()):
        if s.per_prompt and line.fields.keys() & fields.SETTINGS:
            own[i] = _at(place, _own_request, options, line)
    return Job(gpt, _prompts_of(lines), request_for(**options), own)


def _prompts_of(lines: Lines) -> dict[str, Any]:
    return {place: line.prompt for place, line in lines.items()}


def _own_request(options: dict[str, Any], line: Line) -> Request:
    settings = fields.settings_of(line)
    if line.is_a_row and "stop" in settings:
        settings["stop"] = stops_of(settings["stop"])
    settings.setdefault("seed", None)  # which means the job's
    return request_for(**options | settings)


def typed_lines() -> Iterator[Lines]:
    """Each line of standard input, as a prompt alone."""
    while line := _read_line():
        yield {"the prompt": Line(line.rstrip("\r\n").lstrip("\ufeff"), {})}


def _read_line() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.readline()
    if sys.platform != "win32":  # whose console edits lines itself
        import readline  # noqa: F401

    # input() edits only if standard output is the terminal too, and prints its prompt there.
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        return input("> ") + "\n"
    except EOFError:
        return ""
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
