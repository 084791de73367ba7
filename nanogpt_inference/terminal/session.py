"""One run of sample.py: all that goes on around its `load` and its loop."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from nanogpt_inference.batching.job import Job
from nanogpt_inference.loading import checkpoint, half
from nanogpt_inference.scoring.scoring import Scoring
from nanogpt_inference.terminal import fields, flags, inputs, old_runs, output_file, resume
from nanogpt_inference.terminal.command import (
    Terminated,
    deferred_interrupts,
    notice,
    one_line_errors,
)
from nanogpt_inference.terminal.inputs import Lines
from nanogpt_inference.terminal.output import Output, Piece
from nanogpt_inference.terminal.output_file import OutputFile
from nanogpt_inference.terminal.ranks import Ranks

if TYPE_CHECKING:
    from nanogpt_inference.api import LanguageModel
    from nanogpt_inference.sample import Settings


@contextmanager
def start_session(settings: type[Settings]) -> Iterator[Session]:
    """Read the flags and the prompts. Within it, a refusal is one line, and ends every rank."""
    with one_line_errors(), Ranks() as ranks, ExitStack() as loading:
        with ranks.together():
            s = flags.read(settings, sys.argv[1:], ranks)
        with ranks.together():  # rank 0 alone reads files: other machines may not have them
            given = (inputs.given_lines(s), _choose_seed(s)) if ranks.rank == 0 else ({}, 0)
        lines, seed = ranks.gather(given)[0]
        loading.enter_context(ranks.together())
        yield Session(s, checkpoint.source_of(s.init_from, s.out_dir), lines, seed, ranks, loading)


def _choose_seed(s: Settings) -> int:
    """With none given: that of the run in the output file, or a new one."""
    for seed in (s.seed, output_file.stored_seed(s.output) if s.output else None):
        if seed is not None:
            return seed
    return secrets.randbelow(2**31)


@dataclass
class Session:
    settings: Settings
    source: checkpoint.Source  # of the model
    lines: Lines
    seed: int
    ranks: Ranks
    loading: ExitStack  # the ranks meet when it is closed

    def generate(self, gpt: LanguageModel, **keywords: Any) -> Iterator[Piece]:
        s = self.settings
        torch.manual_seed(self.seed)  # each interactive answer draws a seed of its own from this
        options = flags.options_of(s) | {"seed": None if s.interactive else self.seed} | keywords
        return self._answers(lambda lines: inputs.job_for(s, gpt, lines, options))

    def score(self, gpt: LanguageModel) -> None:
        for _ in self._answers(lambda lines: inputs.scoring_for(self.settings, gpt, lines)):
            pass  # scores are rows, which it writes itself

    def _answers(self, job_for: Callable[[Lines], Job | Scoring]) -> Iterator[Piece]:
        self.loading.close()
        if not self.settings.interactive:
            yield from self._answer(job_for, self.lines)
            return
        for lines in inputs.typed_lines():  # a bad prompt or Ctrl-C ends only that answer
            try:
                yield from self._answer(job_for, lines)
            except (ValueError, FloatingPointError) as error:
                notice(f"error: {error}")
            except Terminated:
                raise
            except KeyboardInterrupt:
                pass

    def _answer(self, job_for: Callable[[Lines], Job | Scoring], lines: Lines) -> Iterator[Piece]:
        s, ranks = self.settings, self.ranks
        with ranks.together():
            job = job_for(lines)
            job.plan()
        with ExitStack() as stack:
            output = None
            missing: Sequence[int] = range(job.total)
            with ranks.together():
                if ranks.rank == 0:
                    output = self._output(job, lines)
                if output and s.output:
                    file = stack.enter_context(OutputFile(s.output))
                    missing = self._catch_up(output, file)
            check = stack.enter_context(deferred_interrupts())
            missing = ranks.gather(missing)[0]
            batches = stack.enter_context(closing(ranks.batches(job, missing, check)))
            if not output:
                for _ in batches:
                    pass
                return
            stack.enter_context(output)
            yield from output.write_all(batches, shows_growth=ranks.size == 1)
            if s.output:
                file.put_in_order()
            output.remarks = self._remarks(job)

    def _output(self, job: Job | Scoring, lines: Lines) -> Output:
        s = self.settings
        output = Output(job, s.format)
        keep = flags.kept_fields(s)
        for i, line in enumerate(lines.values()):
            copied = {"id": line.fields["id"]} if "id" in line.fields else {}
            if copied or keep:
                output.copied[i] = copied | {name: line.kept.get(name) for name in keep}
        if output.summary:
            labels = {i: fields.label_of(line) for i, line in enumerate(lines.values())}
            output.summary.labels = {i: label for i, label in labels.items() if label is not None}
            output.summary.val_loss = job.gpt.val_loss if flags.has_token_file(s) else None
        return output

    def _catch_up(self, output: Output, file: OutputFile) -> Sequence[int]:
        """Count the rows that the file has already, if they are this run's. Return the others."""
        s, job = self.settings, output.job
        run = resume.Run(job, 0 if s.score else self.seed, output.copied)
        stored = output_file.first_run(file.file)
        if stored and run.difference(stored):
            old_runs.go_on(stored, run, output, self.source, s.tokenizer or None)
        output.run = output.run or run.name

        def difference(name: str) -> str | None:
            return None if name == output.run else run.difference(name)

        def count(row: dict[str, Any]) -> None:
            if s.score and "logprob" not in row:  # an earlier release began the file
                output.left_out = ("logprob",)
            output.count(row)

        missing = file.catch_up(difference, job, count)
        output.file = file
        if done := job.total - len(missing):
            notice(f"{s.output} already has {done:,} of its {job.total:,} rows")
        return missing

    def _remarks(self, job: Job | Scoring) -> list[str]:
        s = self.settings
        remarks = half.remarks(job.gpt.net, s.dtype)
        if s.seed is None and not s.score:
            remarks.append(f"seed {self.seed}")
        if isinstance(job, Job) and job.draft and job.draft.checked:
            remarks.append(f"{job.draft.kept / job.draft.checked:.0%} of guesses kept")
        return remarks
