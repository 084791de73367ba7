"""What sample.py does with its settings: read the prompts, make a job, and run it."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.loading import half
from nanogpt_inference.loading.texts import are_ids
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder
from nanogpt_inference.old_names import _runs
from nanogpt_inference.scoring.scoring import Scoring
from nanogpt_inference.scoring.token_file import TokenFile
from nanogpt_inference.terminal import fields, resume
from nanogpt_inference.terminal.choices import has_choices
from nanogpt_inference.terminal.command import Terminated, deferred_interrupts, notice
from nanogpt_inference.terminal.fields import Line
from nanogpt_inference.terminal.flags import each_of, has_token_file, kept_fields
from nanogpt_inference.terminal.flags import resolve as resolve
from nanogpt_inference.terminal.output import Output
from nanogpt_inference.terminal.prompts import read_lines, read_text
from nanogpt_inference.terminal.ranks import Ranks

if TYPE_CHECKING:
    from sample import Settings


def given_lines(s: Settings) -> dict[str, Line]:
    if has_token_file(s):
        return {}  # each rank maps it
    if s.start.startswith("FILE:") and not s.prompts:
        return {s.start[5:]: Line(read_text(os.path.expanduser(s.start[5:])), {})}
    if not s.prompts:
        return {"--start": Line(s.start, {})}

    continuation_fields = each_of(s.continuation_field) if s.score else []
    keep = kept_fields(s)
    lines = read_lines(s.prompts, s.prompt_field, continuation_fields, keep, s.label_field)
    for name in keep:
        if not any(name in line.kept for line in lines.values()):
            raise ValueError(f"no line of {s.prompts} has a field {name}: leave it out of --keep")
    if s.score:
        _check_the_choices(s, lines)
    return lines


def _check_the_choices(s: Settings, lines: dict[str, Line]) -> None:
    field = each_of(s.continuation_field)[0]
    for place, line in lines.items():
        if field != "continuation" and "continuation" not in line.fields:
            hint = "; repeat that flag for several" if "," in field else ""
            raise ValueError(f"{place} has no {field}, the --continuation_field{hint}")
        _at(place, fields.label_of, line)
    labelled = [line.fields["continuation"] for line in lines.values() if "label" in line.fields]
    if any(map(are_ids, labelled)):
        notice("a list of numbers is one continuation's token ids: write choices as strings")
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


def choose_seed(s: Settings) -> int:
    """With none given: that of the run in the output file, or a new one."""
    for seed in (s.seed, resume.stored_seed(s.output) if s.output else None):
        if seed is not None:
            return seed
    return secrets.randbelow(2**31)


def make_job(
    s: Settings, decoder: Decoder, tokenizer: Tokenizer, lines: dict[str, Line], seed: int | None
) -> Job | Scoring:
    """Checked, but a `Job` is not yet planned."""
    prompts = {place: line.prompt for place, line in lines.items()}
    if s.score:
        scoring = Scoring(
            decoder,
            tokenizer,
            TokenFile(s.prompts) if has_token_file(s) else prompts,
            [line.fields.get("continuation") for line in lines.values()],
            window=s.window,
            overlap=s.overlap,
            top_logprobs=s.top_logprobs,
            words=s.words,
            bos=s.bos,
            entropy=s.entropy,
            delimiter=s.delimiter,
        )
        alone = [line for line in lines.values() if "continuation" not in line.fields]
        if names := _all(line.endings for line in alone):
            notice(f"scoring the prompts alone: --continuation_field can name a field, of {names}")
        return scoring

    own = {}
    for i, (place, line) in enumerate(lines.items()):
        if s.per_prompt and line.fields.keys() & fields.SETTINGS:
            own[i] = _at(place, _own_request, s, line)
    job = Job(decoder, tokenizer, prompts, replace(s.request(), seed=seed), own, plan=False)
    names = _all(line.fields.keys() & fields.SETTINGS for line in lines.values())
    if names and not s.per_prompt:
        notice(f"ignoring the prompts' own {names}: --per_prompt applies them")
    if names := _all(line.unknown_settings for line in lines.values()):
        notice(f"ignoring the prompts' {names}: a line can set only {', '.join(fields.SETTINGS)}")
    return job


def _all(names: Any) -> str:
    return ", ".join(sorted(set().union(*names)))


def _own_request(s: Settings, line: Line) -> Request:
    settings = fields.settings_of(line)
    settings.setdefault("seed", None)  # which means the job's
    return replace(s, **settings).request()


def answer(
    s: Settings,
    job: Job | Scoring,
    lines: dict[str, Line],
    engine: str,
    seed: int,
    ranks: Ranks,
    val_loss: float | None = None,
    draft: Decoder | None = None,
) -> None:
    if isinstance(job, Job):
        job.use_draft(draft)
        with ranks.together():
            job.plan()
    with ExitStack() as stack:
        output = None
        done = 0
        with ranks.together():
            if ranks.rank == 0:
                output = _output(s, job, list(lines.values()), engine, val_loss)
            if output and s.output:
                output.file = stack.enter_context(resume.open_locked(s.output))
                done = _catch_up(s, output, list(lines.values()), 0 if s.score else seed)
        check = stack.enter_context(deferred_interrupts())
        if output:
            stack.enter_context(output)
        ranks.run(job, output, ranks.gather(done)[0], check)
        if output:
            drawn = [f"seed {seed}"] if s.seed is None and not s.score else []
            output.remarks = half.remarks(job.decoder.model) + drawn
            if isinstance(job, Job) and job.draft and job.draft.checked:
                output.remarks += [f"{job.draft.kept / job.draft.checked:.0%} of guesses kept"]


def _output(
    s: Settings, job: Job | Scoring, lines: list[Line], engine: str, val_loss: float | None
) -> Output:
    output = Output(job, s.format, engine)
    keep = kept_fields(s)
    for i, line in enumerate(lines):
        copied = {"id": line.fields["id"]} if "id" in line.fields else {}
        if copied or keep:
            output.copied[i] = copied | {name: line.kept.get(name) for name in keep}
    if output.summary:
        labels = {i: fields.label_of(line) for i, line in enumerate(lines)}
        output.summary.labels = {i: label for i, label in labels.items() if label is not None}
        output.summary.val_loss = val_loss if has_token_file(s) else None
    return output


def _catch_up(s: Settings, output: Output, lines: list[Line], seed: int) -> int:
    """Count the rows that the output file has already, if they are this run's."""
    job = output.job
    assert output.file
    run = resume.Run(
        job, seed, output.engine, output.copied, s.prompts if has_token_file(s) else None
    )
    output.run = run.name
    ids = {i: line.fields["id"] for i, line in enumerate(lines) if "id" in line.fields}
    output.file.seek(0)
    stored = resume.run_in(output.file.read(1000))
    if stored and not s.keep and _runs.goes_on(stored, job, seed, output.engine, ids):
        output.run = stored
        output.left_out = _runs.NEW_FIELDS

    def difference(name: str) -> str | None:
        return None if name == output.run else run.difference(name)

    def count(row: dict[str, Any]) -> None:
        if s.score and "logprob" not in row:  # an earlier release began the file
            output.left_out = ("logprob",)
        output.count(row)

    done = resume.catch_up(output.file, difference, job, count)
    if done:
        notice(f"{s.output} already has {done:,} of its {job.total:,} rows")
    return done


def converse(respond: Callable[[dict[str, Line]], None]) -> None:
    """Answer each line of standard input. A bad prompt or Ctrl-C ends only that answer."""
    while line := read_line():
        try:
            respond({"the prompt": Line(line.rstrip("\r\n").lstrip("\ufeff"), {})})
        except (ValueError, FloatingPointError) as error:
            notice(f"error: {error}")
        except Terminated:
            raise
        except KeyboardInterrupt:
            pass


def read_line() -> str:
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
