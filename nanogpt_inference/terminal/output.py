"""What the command prints: samples to standard output or a file, the rest to standard error."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.outputs import Sample, TextStream
from nanogpt_inference.scoring.scoring import Scoring
from nanogpt_inference.terminal.summary import Summary

FORMATS = ("text", "jsonl", "none")
Piece = tuple[Sample, str]  # some of its text; its `finish_reason` is set only with the last


class Output:
    """Writes one job's rows. Text it hands on to be printed, and the next sample as it is made."""

    def __init__(self, job: Job | Scoring, format: str) -> None:
        self.job = job
        self.format = format
        self.file: Any = None  # an `OutputFile`
        self.run = ""  # marks the rows of `file`
        self.remarks: Sequence[str] = ()  # join the last line
        self.copied: dict[int, dict[str, Any]] = {}  # to its rows, by prompt index
        self.left_out: Sequence[str] = ()  # fields
        self.summary = Summary(job.tokenizer) if isinstance(job, Scoring) else None

        self.rows = 0  # with those that the file held before
        self.tokens = 0  # written by this command
        self.appearing: TextStream | None = None
        self.started = time.perf_counter()
        self.first_token = 0.0
        hidden = not sys.stderr.isatty() or (format == "text" and sys.stdout.isatty())
        self.bar = tqdm(total=job.total, unit="row", leave=False, disable=hidden, miniters=0)

    def write_all(self, batches: Iterator[list[Any]], shows_growth: bool) -> Iterator[Piece]:
        try:
            for batch in batches:
                self.first_token = self.first_token or self._seconds()
                yield from self._write(batch)
                if shows_growth and self.format == "text":
                    yield from self._growth()
                if not self.bar.disable and isinstance(self.job, Job):
                    self.bar.set_postfix_str(f"{self.job.row_steps:,} tokens drawn", refresh=False)
                self.bar.update(self.rows - self.bar.n)
        except KeyboardInterrupt:
            yield from self._cut_short()
            raise

    def _write(self, batch: Sequence[Any]) -> Iterator[Piece]:
        file = self.file or sys.stdout
        if batch and file is sys.stdout and file.isatty():
            self.bar.clear()
        for result in batch:
            if self.format == "text":
                if self.appearing and self.appearing.sample is not result:  # after Ctrl-C
                    yield from self._cut_short()
                yield result, self._new_text(result)
                self.appearing = None
                self.rows += 1
            elif self.format == "jsonl":
                file.write(json.dumps(row := self._row(result)) + "\n")
                self.count(row)
            else:
                self.count(vars(result))
            self.tokens += len(result.tokens)
        file.flush()

    def _growth(self) -> Iterator[Piece]:
        """Of the sample whose turn it is."""
        sample = next(iter(self.job.running), None)
        if sample and sample.data and not sample.finish_reason:
            yield sample, self._new_text(sample)

    def _new_text(self, sample: Sample) -> str:
        assert isinstance(self.job, Job)
        if self.appearing:
            return self.appearing.read()
        self.appearing = TextStream(sample, self.job.request_of(sample.prompt_index))
        return sample.prompt + self.appearing.read()

    def _cut_short(self) -> Iterator[Piece]:
        if self.appearing:
            self.appearing.sample.finish_reason = "interrupted"
            yield self.appearing.sample, ""
            self.appearing = None
            print(f"interrupted: sample {self.rows + 1} is cut short", file=sys.stderr)

    def _row(self, sample: Any) -> dict[str, Any]:
        # `run` comes first, so that even a torn line shows whose it is.
        row = {"run": self.run} if self.run else {}
        row |= sample.as_dict()
        for name in self.left_out:
            row.pop(name, None)
        return row | self.copied.get(sample.prompt_index, {})

    def count(self, row: dict[str, Any]) -> None:
        self.rows += 1
        if self.summary:
            self.summary.count(row)

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self.bar.close()
        if failure is None:
            if self.summary and (doubt := self.summary.doubt()):
                print(doubt, file=sys.stderr)
            figures = ", ".join([*self._figures(), *self.remarks])
            print(f"engine {self.job.gpt.engine}: {figures}", file=sys.stderr)

    def _seconds(self) -> float:
        """Since the job began, less the time spent on compiling and capture."""
        return time.perf_counter() - self.started - self.job.setup_seconds

    def _figures(self) -> list[str]:
        seconds = self._seconds()
        figures = [
            f"{self.tokens:,} tokens in {seconds:.2f} s",
            f"{self.tokens / seconds:,.1f} tokens/s",
        ]
        if self.summary:
            return figures + self.summary.figures()
        if self.first_token:
            figures.append(f"time to first token {self.first_token * 1e3:,.1f} ms")
        if self.job.setup_seconds >= 0.01:
            figures.append(f"after {self.job.setup_seconds:.2f} s to set up")
        return figures
