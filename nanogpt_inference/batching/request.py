"""What is asked of each prompt, and the sample that comes of it."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Sampling, check

MAX_NEW_TOKENS = 1_000_000
MAX_BATCH_SIZE = 16_384


@dataclass(frozen=True)
class Request:
    """What to make of each prompt. `sample.py --help` explains the fields."""

    num_samples: int = 1
    max_new_tokens: int = 500
    sampling: Sampling = field(default_factory=Sampling)
    stop: str | Sequence[str] = ""
    stop_at_eot: bool = True
    stride: int = 1
    batch_size: int | None = None
    seed: int | None = None  # None: drawn from torch's generator when the job starts
    repetition_penalty: float = 1.0
    logprobs: bool = False

    def __post_init__(self) -> None:
        check("num_samples", self.num_samples, 1)
        check("max_new_tokens", self.max_new_tokens, 0, MAX_NEW_TOKENS)
        check("stride", self.stride, 1)
        if self.batch_size is not None:
            check("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        if self.seed is not None:
            check("seed", self.seed, -(2**63), 2**63 - 1)
        check("repetition_penalty", self.repetition_penalty, 1e-6, 1e6, whole=False)
        if not hasattr(self.sampling, "limits"):
            raise ValueError(f"sampling must be a Sampling, not {self.sampling!r}")
        for name in ("stop_at_eot", "logprobs"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"`{name}` must be True or False, not {getattr(self, name)!r}")
        if isinstance(self.stop, list):  # so that a request can be hashed
            object.__setattr__(self, "stop", tuple(self.stop))
        for stop in self._stop_strings():
            check_text("`stop`", stop)

    def _stop_strings(self) -> tuple:
        return self.stop if isinstance(self.stop, tuple) else (self.stop,)

    @cached_property
    def stops(self) -> tuple[bytes, ...]:
        return tuple(stop.encode() for stop in self._stop_strings() if stop)


def check_text(name: str, text: Any) -> None:
    if not isinstance(text, str):
        raise ValueError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode: write it as UTF-8") from None


@dataclass(repr=False)
class Sample:
    prompt_index: int
    sample_index: int
    prompt: str
    tokens: list[int] = field(default_factory=list)  # the last may run into the stop string
    data: bytes = b""  # the continuation; while it grows, it may end inside a character
    finish_reason: str | None = None
    logprobs: list[float] | None = None  # one for each of `tokens`, if they were asked for

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    @property
    def place(self) -> tuple[int, int]:
        """In the job's order."""
        return self.prompt_index, self.sample_index

    def __repr__(self) -> str:
        prompt, text = shortened(self.prompt), shortened(self.text)
        return f"Sample(prompt={prompt}, text={text}, finish_reason={self.finish_reason!r})"

    def extend(
        self, ids: list[int], tokenizer: Tokenizer, request: Request, logprobs: Sequence[float] = ()
    ) -> None:
        """Add tokens, and end the sample if they call for it. Any chunks give the same result."""
        end_tokens = tokenizer.ends if request.stop_at_eot else ()
        for end_token in end_tokens:
            if end_token in ids:
                ids = ids[: ids.index(end_token)]
                self.finish_reason = "stop"
        searched = len(self.data)
        self.tokens += ids
        self.data += tokenizer.to_bytes(ids)
        if request.stops:
            self._cut_at_a_stop_string(request.stops, searched, tokenizer)
        if not self.finish_reason and len(self.tokens) == request.max_new_tokens:
            self.finish_reason = "length"
        if self.logprobs is not None:
            self.logprobs += logprobs
            del self.logprobs[len(self.tokens) :]

    def _cut_at_a_stop_string(
        self, stops: tuple[bytes, ...], searched: int, tokenizer: Tokenizer
    ) -> None:
        """The first `searched` bytes hold no whole one. The one that is complete first counts."""
        found = []
        for stop in stops:
            start = self.data.find(stop, max(0, searched - len(stop)))
            if start >= 0:
                found.append((start + len(stop), start))
        if not found:
            return
        _, cut = min(found)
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


def shortened(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
