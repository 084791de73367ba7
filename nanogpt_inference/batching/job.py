"""From prompts to finished samples, in order."""

import hashlib
import threading
import warnings
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from weakref import WeakKeyDictionary

import torch

from nanogpt_inference import cpu
from nanogpt_inference.batching.collector import Entry
from nanogpt_inference.batching.encoding import MAX_PROMPT_CHARACTERS as MAX_PROMPT_CHARACTERS
from nanogpt_inference.batching.encoding import encode_prompts, named
from nanogpt_inference.batching.memory import rows_that_fit
from nanogpt_inference.batching.request import Request, Sample
from nanogpt_inference.batching.scheduler import Scheduler
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import GPT, Decoder

SLOTS = defaultdict(lambda: 64, cuda=1024)  # by default; more add memory, but little throughput
# For each decoder, the lock at which its jobs take turns.
_turns: WeakKeyDictionary = WeakKeyDictionary()


class Job:
    """A request over prompts, checked in full when it is made. Iterate to get samples in order.

    `prompts` may be a mapping, whose keys then name the prompts in messages. `own` gives some prompts, by
    index, a request of their own: it sets their length, sampling, stops, penalty and seed.
    """

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        prompts: Sequence[str] | Mapping[str, str],
        request: Request,
        own: Mapping[int, Request] | None = None,
    ) -> None:
        prompts, c = named(prompts), decoder.model.config
        self.decoder, self.tokenizer, self.request, self.own = (
            decoder,
            tokenizer,
            request,
            own or {},
        )
        self.names, self.prompts = list(prompts), list(prompts.values())
        self.total = len(prompts) * request.num_samples
        if request.stride > c.block_size:
            raise ValueError(f"`stride` must be at most the model's block_size, {c.block_size}")
        self.ids, cropped = encode_prompts(tokenizer, prompts), []
        for i, ids in enumerate(self.ids):
            if len(ids) > c.block_size:
                self.ids[i] = ids[-c.block_size :]
                cropped.append(self.names[i])
        check_ids(decoder.model, tokenizer, self.names, self.ids)
        if cropped:
            which = cropped[0] + (f" and {len(cropped) - 1} more" if cropped[1:] else "")
            warnings.warn(
                f"{which}: over {c.block_size} tokens, so only the end is used", stacklevel=2
            )
        self.length = max(
            len(ids) + self.request_of(i).max_new_tokens for i, ids in enumerate(self.ids)
        )
        self.batch_size = self._plan()
        self.seed: int | None = None  # of the latest run
        self.row_steps = 0  # of all runs: the steps taken, times the rows in each
        self._origins: list[tuple[bytes, int]] = []  # each prompt's hash, and its earlier samples
        self._repeats: Counter[bytes] = Counter()
        self._last_first = 0

    def request_of(self, prompt_index: int) -> Request:
        return self.own.get(prompt_index, self.request)

    def _plan(self) -> int:
        fits, request = rows_that_fit(self.decoder, self.length), self.request
        if request.num_samples > 1 and 1 < fits < self.total:
            fits -= 1  # for the spare slot
        size = request.batch_size or min(fits, SLOTS[self.decoder.device.type])
        if not request.batch_size and size > request.num_samples:
            size -= size % request.num_samples  # so that a prompt's samples start together
        size = min(size, self.total)
        if fits < 1:
            raise ValueError("not even one sample fits in memory: lower `max_new_tokens`")
        if size > fits:
            raise ValueError(f"{size} samples do not fit in memory: lower `batch_size` to {fits}")
        return size

    def __iter__(self) -> Iterator[Sample]:
        for batch in self.batches(range(self.total)):
            yield from batch

    def batches(
        self, numbers: Iterable[int], watch: Callable[[Sequence[Sample]], None] | None = None
    ) -> Iterator[list[Sample]]:
        """The samples with these rising numbers, as they become ready.

        After each chunk, `watch` sees those that are begun and not yet handed out. The first is up to date.
        """
        self._start(anew=True)
        scheduler = self._scheduler(map(self._entry, numbers), self.batch_size, self.total)
        while scheduler.upcoming or scheduler.waiting:
            with self._my_turn():
                while not (ready := scheduler.ready()):
                    self._advance(scheduler, show_all=False)
                    if watch:
                        watch(scheduler.waiting)
            yield ready

    def run(self, first: int, watch: Callable[[list[Sample]], None] | None = None) -> list[Sample]:
        """The `batch_size` samples from number `first` on. `watch` sees them all, each time they grow."""
        samples: list[Sample] = []
        with self._my_turn():
            for samples in self.growing(first):
                if watch:
                    watch(samples)
        return samples

    def growing(self, first: int = 0) -> Iterator[list[Sample]]:
        """What `run` shows to its `watch`."""
        self._start(anew=first <= self._last_first)  # going on to the next batch is the same run
        self._last_first = first
        entries = [
            self._entry(number) for number in range(first, min(first + self.batch_size, self.total))
        ]
        scheduler = self._scheduler(iter(entries), len(entries), len(entries))
        samples = [entry.sample for entry in entries]
        while scheduler.upcoming or scheduler.waiting:
            with self._my_turn():
                self._advance(scheduler, show_all=True)
            scheduler.ready()
            yield samples

    def _scheduler(self, entries: Iterator[Entry], slots: int, total: int) -> Scheduler:
        requests, spare = (
            [self.request, *self.own.values()],
            self.request.num_samples > 1 and total > slots,
        )
        return Scheduler(self.decoder, self.tokenizer, entries, requests, slots, self.length, spare)

    def _my_turn(self) -> AbstractContextManager:
        return _turns.setdefault(self.decoder, threading.RLock())

    def _advance(self, scheduler: Scheduler, show_all: bool) -> None:
        if sample := scheduler.overflowed():
            raise overflow(self.decoder.model, self.names[sample.prompt_index])
        before = scheduler.row_steps
        scheduler.turn(show_all)
        self.row_steps += scheduler.row_steps - before
        if self.decoder.device.type == "cpu":
            steps_left = self._cached_steps - scheduler.row_steps / self.batch_size
            cpu.pack_as_it_pays(self.decoder.model, steps_left)

    @cached_property
    def _cached_steps(self) -> float:
        """The most decode steps that the job can take, less what its prefills lose with packed weights."""
        if not self.decoder.engine.cache or self.length > self.decoder.model.config.block_size + 1:
            return 0  # whole windows, run again and again, outweigh any such steps
        tokens = sum(self.request_of(i).max_new_tokens for i in range(len(self.ids)))
        return tokens * self.request.num_samples / self.batch_size - sum(map(len, self.ids)) / 64

    def _start(self, anew: bool) -> None:
        if self.seed is None or (anew and self.request.seed is None):
            drawn = self.request.seed is None
            self.seed = int(torch.randint(2**62, (), device="cpu")) if drawn else self.request.seed
            self._origins, self._repeats = [], Counter()

    def _entry(self, number: int) -> Entry:
        """A sample's key comes from the seed, its prompt's tokens, and its number among their samples."""
        index, n = divmod(number, self.request.num_samples)
        while len(self._origins) <= index:  # hashed only now, while the device is busy
            i = len(self._origins)
            seed = self.seed if self.request_of(i).seed is None else self.request_of(i).seed
            source = f"{seed} ".encode() + array("i", self.ids[i]).tobytes()
            origin = hashlib.blake2b(source, digest_size=16).digest()
            self._origins.append((origin, self._repeats[origin]))
            self._repeats[origin] += self.request.num_samples
        origin, earlier = self._origins[index]
        key = hashlib.blake2b(origin + b"%d" % (earlier + n), digest_size=8).digest()
        sample = Sample(
            index, n, self.prompts[index], logprobs=[] if self.request.logprobs else None
        )
        return Entry(
            sample, self.request_of(index), self.ids[index], int.from_bytes(key, "little") >> 2
        )


def check_ids(
    model: GPT, tokenizer: Tokenizer, names: Sequence[str], texts: Sequence[list[int]]
) -> None:
    n_tokens = model.config.n_tokens or model.config.vocab_size
    if len(tokenizer.pieces) > n_tokens:  # or else no id can be out of range
        for name, ids in zip(names, texts, strict=True):
            if ids and max(ids) >= n_tokens:
                raise ValueError(
                    f"{name} has the token id {max(ids)}, and the model only {n_tokens} ids"
                )


def overflow(model: GPT, name: str) -> FloatingPointError:
    dtype = model.lm_head.weight.dtype
    remedy = "set `dtype` to bfloat16 or float32" if dtype == torch.half else "check the weights"
    return FloatingPointError(f"{name}: the logits are NaN or infinite in {dtype}: {remedy}")
