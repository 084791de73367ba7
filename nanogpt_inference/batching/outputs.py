"""A sample, and its text as it grows."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nanogpt_inference.batching.request import Request
from nanogpt_inference.json_rows import as_row, shortened
from nanogpt_inference.loading.tokenizer import Tokenizer

FIELDS = ("prompt_index", "sample_index", "prompt", "text", "tokens", "finish_reason")


@dataclass(repr=False)
class Sample:
    prompt_index: int
    sample_index: int
    prompt: str
    tokens: list[int] = field(default_factory=list)  # the last may run into the stop string
    data: bytes = b""  # the continuation; while it grows, it may end inside a character
    finish_reason: str | None = None
    logprobs: list[float] | None = None  # one for each of `tokens`, if they were asked for
    prompt_ids: list[int] | None = None  # if the prompt was given as ids
    top_logprobs: list[list[list]] | None = None  # for each of `tokens`: [id, logprob] pairs
    stop: str | int | None = None  # the stop string, or the end token's id, that ended it
    stop_logprob: float | None = None  # of that end token, with `logprobs`

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    @property
    def place(self) -> tuple[int, int]:
        """In the job's order."""
        return self.prompt_index, self.sample_index

    def as_dict(self) -> dict[str, Any]:
        """Its row of JSON Lines."""
        return as_row(self, always=FIELDS)

    def __repr__(self) -> str:
        prompt, text = shortened(self.prompt), shortened(self.text)
        return f"Sample(prompt={prompt}, text={text}, finish_reason={self.finish_reason!r})"

    def extend(
        self,
        ids: list[int],
        tokenizer: Tokenizer,
        request: Request,
        logprobs: Sequence[float] = (),
        top_logprobs: Sequence[list[list]] = (),
    ) -> None:
        """Add tokens, and end the sample if they call for it. Any chunks give the same result."""
        ends = [ids.index(token) for token in request.end_tokens(tokenizer) if token in ids]
        end = min(ends, default=len(ids))
        searched = len(self.data)
        self._add(ids[:end], tokenizer)
        if request.stops:
            self._cut_at_a_stop_string(request, searched, tokenizer)
        if ends and not self.finish_reason:
            self.finish_reason = "stop"
            self.stop = ids[end]
            self.stop_logprob = logprobs[end] if logprobs else None
            if request.include_stop:
                self._add([ids[end]], tokenizer)
        if not self.finish_reason and len(self.tokens) == request.max_new_tokens:
            self.finish_reason = "length"
        if self.logprobs is not None:
            self.logprobs += logprobs
            del self.logprobs[len(self.tokens) :]
        if self.top_logprobs is not None:
            self.top_logprobs += top_logprobs
            del self.top_logprobs[len(self.tokens) :]

    def _add(self, ids: list[int], tokenizer: Tokenizer) -> None:
        self.tokens += ids
        self.data += tokenizer.to_bytes(ids)

    def _cut_at_a_stop_string(self, request: Request, searched: int, tokenizer: Tokenizer) -> None:
        """The first `searched` bytes hold no whole one. The one that is complete first counts."""
        found = []
        for stop in request.stops:
            start = self.data.find(stop, max(0, searched - len(stop)))
            if start >= 0:
                found.append((start + len(stop), start))
        if not found:
            return
        stop_end, stop_start = min(found)
        self.stop = self.data[stop_start:stop_end].decode()
        cut = stop_end if request.include_stop else stop_start
        end = len(self.data)
        while self.tokens:  # drop the tokens that begin at the cut or after it
            end -= len(tokenizer.pieces[self.tokens[-1]])
            if end < cut:
                break
            self.tokens.pop()
        self.data = self.data[:cut]
        self.finish_reason = "stop"

    def settled(self, request: Request) -> bytes:
        """The data that is here to stay: without an ending that could become a stop string."""
        if self.finish_reason:
            return self.data
        ends = [_start_of_partial(stop, self.data) for stop in request.stops]
        return self.data[: min(ends, default=None)]


def _start_of_partial(stop: bytes, data: bytes) -> int:
    """Where the longest ending of `data` that could grow into `stop` starts, or else its end."""
    start = data.find(stop[:1], max(0, len(data) - len(stop)))
    while start >= 0:
        if stop.startswith(memoryview(data)[start:]):
            return start
        start = data.find(stop[:1], start + 1)
    return len(data)


class TextStream:
    """One sample's text in pieces, as it grows. A piece never ends inside a character."""

    def __init__(self, sample: Sample, request: Request) -> None:
        self.sample = sample
        self.request = request
        self.characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.bytes_read = 0

    def read(self) -> str:
        """What has settled since the last call."""
        new = self.sample.settled(self.request)[self.bytes_read :]
        self.bytes_read += len(new)
        return self.characters.decode(new, final=bool(self.sample.finish_reason))
