"""From prompts to finished samples: tokenising, batches that fit in memory, and stopping."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nanogpt_inference.batching.memory import rows_that_fit
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder, Sampling

MAX_NEW_TOKENS = 1_000_000
MAX_PROMPT_CHARACTERS = 1_000_000
MAX_BATCH_SIZE = 16_384
SURROGATES = "[\ud800-\udfff]"  # what Python makes of bytes that are not text


@dataclass(frozen=True)
class Request:
    """What to make of each prompt. `sample.py --help` explains the fields."""

    num_samples: int = 1
    max_new_tokens: int = 500
    sampling: Sampling = field(default_factory=Sampling)
    stop: str = ""
    stop_at_eot: bool = True
    stride: int = 1
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("num_samples", "stride", "batch_size"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValueError(f"--{name} must be at least 1, not {getattr(self, name)}")
        if not 0 <= self.max_new_tokens <= MAX_NEW_TOKENS:
            raise ValueError(f"--max_new_tokens must be from 0 to {MAX_NEW_TOKENS:,}")
        if re.search(SURROGATES, self.stop):
            raise ValueError("--stop is not valid Unicode: write it as UTF-8")
        if (self.batch_size or 0) > MAX_BATCH_SIZE:
            raise ValueError(f"--batch_size must be at most {MAX_BATCH_SIZE:,}")


@dataclass
class Sample:
    prompt_index: int
    sample_index: int
    prompt: str
    tokens: list[int] = field(default_factory=list)  # the last may run into the stop string
    data: bytes = b""  # the continuation; while it grows, it may end inside a character
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    def extend(self, ids: list[int], tokenizer: Tokenizer, request: Request) -> None:
        if request.stop_at_eot and tokenizer.eot in ids:
            ids, self.finish_reason = ids[: ids.index(tokenizer.eot)], "stop"
        stop, searched = request.stop.encode(), len(self.data)
        self.tokens += ids
        self.data += tokenizer.to_bytes(ids)
        if stop and (cut := self.data.find(stop, max(0, searched - len(stop)))) >= 0:
            end = len(self.data)
            while self.tokens and (end := end - len(tokenizer.pieces[self.tokens[-1]])) >= cut:
                self.tokens.pop()
            self.data, self.finish_reason = self.data[:cut], "stop"
        elif not self.finish_reason and len(self.tokens) == request.max_new_tokens:
            self.finish_reason = "length"

    def settled(self, request: Request) -> bytes:
        """The data that is here to stay: without an ending that could become the stop string."""
        stop = b"" if self.finish_reason else request.stop.encode()
        held = next(n for n in range(len(stop), -1, -1) if self.data.endswith(stop[:n]))
        return self.data[: len(self.data) - held]


class Job:
    """A request over prompts, checked in full when it is made. Iterate to get samples in order.

    `prompts` may be a mapping, whose keys then name the prompts in messages.
    """

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        prompts: Sequence[str] | Mapping[str, str],
        request: Request,
    ) -> None:
        if isinstance(prompts, str) or not prompts:
            raise ValueError("prompts must be a list of one or more strings")
        if not isinstance(prompts, Mapping):
            prompts = {f"prompt {i}": prompt for i, prompt in enumerate(prompts)}
        self.decoder, self.tokenizer, self.request = decoder, tokenizer, request
        self.prompts = list(prompts.values())
        self.total = len(prompts) * request.num_samples
        block = decoder.model.config.block_size
        if request.stride > block:
            raise ValueError(f"--stride must be at most the model's block_size, {block}")
        self.ids, cropped = [], []
        for name, prompt in prompts.items():
            ids = self._encode(name, prompt)
            self.ids.append(ids[-block:])
            cropped += [name] * (len(ids) > block)
        if cropped:
            which = cropped[0] + (f" and {len(cropped) - 1} more" if cropped[1:] else "")
            warnings.warn(f"{which}: over {block} tokens, so only the end is used", stacklevel=2)
        self.length = max(map(len, self.ids)) + request.max_new_tokens
        self.batch_size = self._plan()

    def _encode(self, name: str, prompt: str) -> list[int]:
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"{name} is over {MAX_PROMPT_CHARACTERS:,} characters: shorten it")
        if re.search(SURROGATES, prompt):
            raise ValueError(f"{name} is not valid Unicode: write it as UTF-8")
        try:
            ids = self.tokenizer.encode(prompt)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if ids:
            return ids
        if self.tokenizer.eot is None:
            raise ValueError(f"{name} is empty, and this model has no end-of-text: give it text")
        return [self.tokenizer.eot]

    def _plan(self) -> int:
        """The batch size. Past the default's cap, more rows add memory but little throughput."""
        fits, request = rows_that_fit(self.decoder, self.length), self.request
        size = request.batch_size or min(fits, 512 if self.decoder.device.type == "cuda" else 64)
        if not request.batch_size and size > request.num_samples:
            size -= size % request.num_samples  # so that a prompt's samples share one prefill
        size = min(size, self.total)
        if fits < 1:
            raise ValueError("not even one sample fits in memory: lower --max_new_tokens")
        if size > fits:
            raise ValueError(f"{size} samples do not fit in memory: lower --batch_size to {fits}")
        return size

    def __iter__(self) -> Iterator[Sample]:
        for first in range(0, self.total, self.batch_size):
            yield from self.run(first)

    def run(self, first: int, watch: Callable[[list[Sample]], None] | None = None) -> list[Sample]:
        """The batch that starts at sample number `first`. `watch` sees it each time it grows."""
        numbers = range(first, min(first + self.batch_size, self.total))
        places = [divmod(number, self.request.num_samples) for number in numbers]
        samples = [Sample(p, s, self.prompts[p]) for p, s in places]
        # When one window slides, all rows beside it are recomputed too. So those rows run apart.
        room = self.decoder.model.config.block_size - self.request.max_new_tokens + 1
        short = [s for s in samples if len(self.ids[s.prompt_index]) <= room]
        long = [s for s in samples if len(self.ids[s.prompt_index]) > room]
        for group in filter(None, (short, long)):
            # Graphs are reused if every batch is padded to one shape; a few long rows are not worth it.
            padded = self.decoder.engine.graphs and (group is short or not short)
            for _ in self._generate(group, self.batch_size if padded else len(group)):
                if watch:
                    watch(samples)
        for sample in samples:
            sample.finish_reason = sample.finish_reason or "length"  # if no tokens were asked for
        return samples

    def _generate(self, samples: list[Sample], n_rows: int) -> Iterator[None]:
        """Extend the samples chunk by chunk, until all have ended."""
        request, rows = self.request, [self.ids[sample.prompt_index] for sample in samples]
        rows += rows[-1:] * (n_rows - len(rows))
        self.decoder.reserve(n_rows, self.length)
        for chunk in self.decoder.stream(rows, request.max_new_tokens, request.sampling, request.stride):
            for sample, ids in zip(samples, chunk.tolist(), strict=False):
                if not sample.finish_reason:
                    sample.extend(ids, self.tokenizer, request)
            yield
            if all(sample.finish_reason for sample in samples):
                return
