"""What is asked of each prompt, and the sample that comes of it."""

import codecs
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import GPTConfig, Sampling, check

MAX_NEW_TOKENS = 1_000_000
MAX_BATCH_SIZE = 16_384
MAX_TOP_LOGPROBS = 1024
FIELDS = ("prompt_index", "sample_index", "prompt", "text", "tokens", "finish_reason")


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
    window: int | None = None  # None: the model's block_size
    top_logprobs: int = 0
    logit_bias: Any = None  # a mapping from ids to biases, which is kept as sorted pairs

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
        check("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        object.__setattr__(self, "logit_bias", _as_sorted_pairs(self.logit_bias))

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    def _stop_strings(self) -> tuple:
        return self.stop if isinstance(self.stop, tuple) else (self.stop,)

    @cached_property
    def stops(self) -> tuple[bytes, ...]:
        return tuple(stop.encode() for stop in self._stop_strings() if stop)


def _as_sorted_pairs(logit_bias: Any) -> tuple[tuple[int, float], ...]:
    if logit_bias is None:
        return ()
    if not isinstance(logit_bias, Mapping | tuple):
        raise ValueError(f"`logit_bias` must map token ids to numbers, not {logit_bias!r}")
    pairs = []
    for token, bias in dict(logit_bias).items():
        check("a token id in `logit_bias`", token, 0)
        check("a bias in `logit_bias`", bias, -math.inf, 1e30, whole=False)
        pairs.append((int(token), float(bias)))
    return tuple(sorted(pairs))


def window_for(config: GPTConfig, window: int | None) -> int:
    return config.block_size if window is None else check("`window`", window, 1, config.block_size)


def check_top(config: GPTConfig, top_logprobs: int) -> int:
    most = min(MAX_TOP_LOGPROBS, config.unpadded_vocab_size)
    return check("`top_logprobs`", top_logprobs, 0, most)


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
        top_ids: Sequence[list[int]] = (),
        top_logprobs: Sequence[list[float]] = (),
    ) -> None:
        """Add tokens, and end the sample if they call for it. Any chunks give the same result."""
        end_tokens = tokenizer.ends if request.stop_at_eot else ()
        for end_token in end_tokens:
            if end_token in ids:
                ids = ids[: ids.index(end_token)]
                self.finish_reason = "stop"
                self.stop = end_token
                self.stop_logprob = logprobs[len(ids)] if logprobs else None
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
        if self.top_logprobs is not None:
            self.top_logprobs += as_pairs(top_ids, top_logprobs)
            del self.top_logprobs[len(self.tokens) :]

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
        stop_end, cut = min(found)
        self.stop = self.data[cut:stop_end].decode()
        self.stop_logprob = None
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


def as_pairs(ids: Sequence[list[int]], logprobs: Sequence[list[float]]) -> list[list[list]]:
    """For each position: its [id, logprob] pairs."""
    positions = zip(ids, logprobs, strict=True)
    return [[list(pair) for pair in zip(*position, strict=True)] for position in positions]


def as_row(result: Any, always: Sequence[str]) -> dict[str, Any]:
    """A sample or a score: these fields, and then any others that it has. Numbers are rounded."""
    row = {name: getattr(result, name) for name in always}
    for name in (entry.name for entry in fields(result)):
        if name != "data" and getattr(result, name) is not None:
            row[name] = getattr(result, name)
    if "logprobs" in row:
        row["logprobs"] = [round(logprob, 6) for logprob in row["logprobs"]]
    if "stop_logprob" in row:
        row["stop_logprob"] = round(row["stop_logprob"], 6)
    if "top_logprobs" in row:
        row["top_logprobs"] = [
            [[token, round(logprob, 6)] for token, logprob in pairs]
            for pairs in row["top_logprobs"]
        ]
    return row


def shortened(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
