"""What the command prints: samples on standard output; progress and speed on standard error."""

import codecs
import json
import sys
import time

from tqdm import tqdm

from nanogpt_inference.batching.job import Job, Sample

FORMATS = ("text", "jsonl")
FIELDS = ("prompt_index", "sample_index", "prompt", "text", "tokens", "finish_reason")
SEPARATOR = "\n---------------\n"


class Output:
    """Writes one job's samples. A lone text sample appears as it is made."""

    def __init__(self, job: Job, format: str, engine: str) -> None:
        self.job, self.format, self.engine = job, format, engine
        self.streaming = format == "text" and job.total == 1
        self.characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.bytes_shown: int | None = None
        self.started, self.first_token = time.perf_counter(), 0.0
        self.tokens = self.samples = 0
        self.unwritten: list[Sample] = []
        self.bar = tqdm(
            total=job.total * job.request.max_new_tokens,
            unit="token",
            leave=False,
            disable=self.streaming or not sys.stderr.isatty(),
        )

    def watch(self, batch: list[Sample]) -> None:
        self.first_token = self.first_token or time.perf_counter() - self.started
        self.unwritten = batch
        if self.streaming:
            self._stream(batch[0])
        elif not self.bar.disable:
            n = self.job.request.max_new_tokens
            done = self.samples * n + sum(n if s.finish_reason else len(s.tokens) for s in batch)
            self.bar.update(done - self.bar.n)

    def _stream(self, sample: Sample) -> None:
        data = sample.settled(self.job.request)
        text = self.characters.decode(data[self.bytes_shown :], final=bool(sample.finish_reason))
        print(sample.prompt if self.bytes_shown is None else "", text, sep="", end="", flush=True)
        self.bytes_shown = len(data)

    def write(self, batch: list[Sample]) -> None:
        self.unwritten = []
        self.bar.clear()
        for sample in batch:
            if self.streaming:
                self._stream(sample)
                sys.stdout.write(SEPARATOR)
            elif self.format == "jsonl":
                print(json.dumps({name: getattr(sample, name) for name in FIELDS}))
            else:
                sys.stdout.write(sample.prompt + sample.text + SEPARATOR)
        sys.stdout.flush()
        self.samples += len(batch)
        self.tokens += sum(len(sample.tokens) for sample in batch)

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure is KeyboardInterrupt:
            self.write([sample for sample in self.unwritten if sample.finish_reason])
        self.bar.close()
        if failure is None:
            seconds = time.perf_counter() - self.started
            speed = f"{self.tokens:,} tokens in {seconds:.2f} s, {self.tokens / seconds:,.1f} tokens/s"
            first = f"time to first token {self.first_token * 1e3:,.1f} ms"
            print(f"engine {self.engine}: {speed}, {first}", file=sys.stderr)
