"""What the command prints: samples to standard output or a file, the rest to standard error."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from tqdm import tqdm

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.outputs import FIELDS as FIELDS
from nanogpt_inference.batching.outputs import Sample, TextStream
from nanogpt_inference.scoring.scores import SCORE_FIELDS as SCORE_FIELDS
from nanogpt_inference.scoring.scoring import Scoring
from nanogpt_inference.terminal.summary import Summary

FORMATS = ("text", "jsonl", "none")
SEPARATOR = "\n---------------\n"


class Output:
    """Writes one job's samples or scores. In text, the next sample appears as it is made."""

    def __init__(
        self,
        job: Job | Scoring,
        format: str,
        engine: str,
        *,
        ids: Mapping[int, Any] | None = None,
        file: TextIO | None = None,
        run: str = "",
        remarks: Sequence[str] = (),
    ) -> None:
        self.job = job
        self.engine = engine
        self.streaming = format == "text"
        self.writes_rows = format == "jsonl"
        self.file = file
        self.run = run  # marks the rows of `file`
        self.remarks = remarks  # join the last line
        self.copied = {index: {"id": id} for index, id in (ids or {}).items()}  # by prompt index
        self.left_out: Sequence[str] = ()  # fields
        self.summary = Summary(job.tokenizer) if isinstance(job, Scoring) else None

        self.rows = 0  # with those that the file held before
        self.tokens = 0  # written by this command
        self.unwritten: Sequence[Sample] = ()
        self.appearing: TextStream | None = None
        self.setup_before = job.setup_seconds
        self.started = time.perf_counter()
        self.first_token = 0.0
        hidden = not sys.stderr.isatty() or (self.streaming and sys.stdout.isatty())
        self.bar = tqdm(total=job.total, unit="row", leave=False, disable=hidden, miniters=0)

    def watch(self, batch: Sequence[Sample]) -> None:
        self.first_token = self.first_token or self._seconds()
        self.unwritten = batch
        if self.streaming and batch and batch[0].data:
            self._stream(batch[0])
            sys.stdout.flush()
        if not self.bar.disable and isinstance(self.job, Job):
            self.bar.set_postfix_str(f"{self.job.row_steps:,} tokens drawn", refresh=False)
        self.bar.update(self.rows - self.bar.n)

    def _stream(self, sample: Sample) -> None:
        assert isinstance(self.job, Job)
        if self.appearing is None:
            self.appearing = TextStream(sample, self.job.request_of(sample.prompt_index))
            sys.stdout.write(sample.prompt)
        sys.stdout.write(self.appearing.read())

    def write(self, batch: Sequence[Any]) -> None:
        file = self.file or sys.stdout
        if batch is self.unwritten:
            self.unwritten = ()
        if file.isatty():
            self.bar.clear()
        for sample in batch:
            if self.streaming:
                self._stream(sample)
                self._end_text()
                self.rows += 1
            elif self.writes_rows:
                file.write(json.dumps(row := self._row(sample)) + "\n")
                self.count(row)
            else:
                self.count(vars(sample))
            self.tokens += len(sample.tokens)
        file.flush()

    def _end_text(self) -> None:
        sys.stdout.write(SEPARATOR)
        self.appearing = None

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
        if failure and issubclass(failure, KeyboardInterrupt):
            if self.appearing and not (self.unwritten and self.unwritten[0].finish_reason):
                self._end_text()
                print(f"interrupted: sample {self.rows + 1} is cut short", file=sys.stderr)
            self.write([sample for sample in self.unwritten if sample.finish_reason])
        if failure is None:
            if self.summary and (doubt := self.summary.doubt()):
                print(doubt, file=sys.stderr)
            figures = ", ".join([*self._figures(), *self.remarks])
            print(f"engine {self.engine}: {figures}", file=sys.stderr)

    def _setup_seconds(self) -> float:
        return self.job.setup_seconds - self.setup_before

    def _seconds(self) -> float:
        """Since the job began, less the time spent on compiling and capture."""
        return time.perf_counter() - self.started - self._setup_seconds()

    def _figures(self) -> list[str]:
        seconds = self._seconds()
        figures = [
            f"{self.tokens:,} tokens in {seconds:.2f} s",
            f"{self.tokens / seconds:,.1f} tokens/s",
        ]
        if self.summary:
            return figures + self.summary.figures()
        figures.append(f"time to first token {self.first_token * 1e3:,.1f} ms")
        return [*figures, f"{self._setup_seconds():.2f} s more to get ready"]
