"""What the command prints: samples to standard output or a file, the rest to standard error."""

import json
import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from tqdm import tqdm

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Sample, TextStream
from nanogpt_inference.batching.scoring import Scoring

FORMATS = ("text", "jsonl")
FIELDS = ("prompt_index", "sample_index", "prompt", "text", "tokens", "finish_reason")
SCORE_FIELDS = ("prompt_index", "prompt", "continuation", "tokens", "logprobs", "greedy")
SEPARATOR = "\n---------------\n"


class Output:
    """Writes one job's samples or scores. In text, the next sample appears as it is made.

    `ids` are the prompts' own, by index. `run` marks the rows of a `file`.
    `remarks` join the last line.
    """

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
        self.job, self.format, self.engine, self.remarks = job, format, engine, remarks
        self.ids, self.file, self.run = ids or {}, file, run
        self.streaming = format == "text"
        self.appearing: TextStream | None = None
        self.setup_before = job.decoder.setup_seconds
        self.started, self.first_token = time.perf_counter(), 0.0
        self.tokens = self.samples = 0  # written by this command
        self.rows = self.greedy_rows = self.scored = 0  # with those that the file held before
        self.log_likelihood = 0.0
        self.unwritten: Sequence[Sample] = ()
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
        file, self.unwritten = (
            self.file or sys.stdout,
            () if batch is self.unwritten else self.unwritten,
        )
        if file.isatty():
            self.bar.clear()
        for sample in batch:
            if self.streaming:
                self._stream(sample)
                self._end_text()
                self.rows += 1
            else:
                file.write(json.dumps(row := self._row(sample)) + "\n")
                self.count(row)
            self.samples, self.tokens = self.samples + 1, self.tokens + len(sample.tokens)
        file.flush()

    def _end_text(self) -> None:
        sys.stdout.write(SEPARATOR)
        self.appearing = None

    def _row(self, sample: Any) -> dict[str, Any]:
        # `run` comes first, so that even a torn line shows whose it is.
        row = {"run": self.run} if self.run else {}
        for name in FIELDS if isinstance(sample, Sample) else SCORE_FIELDS:
            row[name] = getattr(sample, name)
        extras: dict[str, Any] = {}
        if sample.logprobs is not None:
            extras["logprobs"] = [round(logprob, 6) for logprob in sample.logprobs]
        if sample.prompt_index in self.ids:
            extras["id"] = self.ids[sample.prompt_index]
        return row | extras

    def count(self, row: dict[str, Any]) -> None:
        self.rows += 1
        if "greedy" in row:
            self.greedy_rows += row["greedy"]
            self.scored += len(row["tokens"])
            self.log_likelihood += sum(row["logprobs"])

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
            print(
                f"engine {self.engine}: {', '.join([*self._figures(), *self.remarks])}",
                file=sys.stderr,
            )

    def _setup_seconds(self) -> float:
        return self.job.decoder.setup_seconds - self.setup_before

    def _seconds(self) -> float:
        """Since the job began, less the time spent on compiling and capture."""
        return time.perf_counter() - self.started - self._setup_seconds()

    def _figures(self) -> list[str]:
        seconds = self._seconds()
        figures = [
            f"{self.tokens:,} tokens in {seconds:.2f} s",
            f"{self.tokens / seconds:,.1f} tokens/s",
        ]
        if isinstance(self.job, Job):
            figures.append(f"time to first token {self.first_token * 1e3:,.1f} ms")
            return [*figures, f"{self._setup_seconds():.2f} s more to get ready"]
        loss = -self.log_likelihood / self.scored if self.scored else math.nan
        perplexity = math.inf if loss > 700 else math.exp(loss)
        greedy = self.greedy_rows / self.rows
        return [*figures, f"perplexity {perplexity:,.2f} a token", f"{greedy:.2%} of rows greedy"]
