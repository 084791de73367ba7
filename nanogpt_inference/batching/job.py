"""From prompts to finished samples, in order."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from nanogpt_inference.backends.choice import backend_for
from nanogpt_inference.batching import memory, seeds
from nanogpt_inference.batching.collector import Entry
from nanogpt_inference.batching.encoding import encode_prompts, named
from nanogpt_inference.batching.request import Request, Sample
from nanogpt_inference.batching.scheduler import Scheduler
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import GPT, Decoder, dtype_of


class Job:
    """A request over prompts, checked in full when it is made. Iterate to get samples in order.

    `prompts` may be a mapping, whose keys then name the prompts in messages. `own` gives some
    prompts, by index, a request of their own, for their length, sampling, stops, penalty and seed.
    """

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        prompts: Sequence[str] | Mapping[str, str],
        request: Request,
        own: Mapping[int, Request] | None = None,
    ) -> None:
        block_size = decoder.model.config.block_size
        if request.stride > block_size:
            raise ValueError(f"`stride` must be at most the model's block_size, {block_size}")
        prompts = named(prompts)
        self.decoder = decoder
        self.tokenizer = tokenizer
        self.request = request
        self.own = own or {}
        self.names = list(prompts)
        self.prompts = list(prompts.values())
        self.total = len(prompts) * request.num_samples  # samples

        self.ids = encode_prompts(tokenizer, prompts)
        self._crop_to(block_size)
        check_ids(decoder.model, tokenizer, self.names, self.ids)
        self.length = max(
            len(ids) + self.request_of(i).max_new_tokens for i, ids in enumerate(self.ids)
        )
        self.batch_size = memory.batch_size_for(decoder, request, self.total, self.length)
        if request.stride == 1 and self.length > block_size + 1:
            self._mention_stride_if_it_pays()

        self.seed: int | None = None  # of the latest run
        self.row_steps = 0  # of all runs: the steps taken, times the rows in each
        self._latest_first = 0  # the first sample of the latest call of `growing`
        self._torch_seed = 0  # `torch.initial_seed()` when the latest run began

    def request_of(self, prompt_index: int) -> Request:
        return self.own.get(prompt_index, self.request)

    def _crop_to(self, block_size: int) -> None:
        cropped = [i for i, ids in enumerate(self.ids) if len(ids) > block_size]
        for i in cropped:
            self.ids[i] = self.ids[i][-block_size:]
        if cropped:
            others = f" and {len(cropped) - 1} more" if len(cropped) > 1 else ""
            which = self.names[cropped[0]] + others
            message = f"{which}: over {block_size} tokens, so only the end is used"
            warnings.warn(message, stacklevel=3)

    def _mention_stride_if_it_pays(self) -> None:
        """Past block_size, every new token runs a whole window."""
        backend = backend_for(self.decoder)
        block_size = self.decoder.model.config.block_size
        # Both are counted in prefilled tokens, and a cached step costs about as much as 8.
        sliding = other = 0
        for i, ids in enumerate(self.ids):
            new = self.request_of(i).max_new_tokens
            slid = max(0, len(ids) + new - 1 - block_size)
            sliding += slid * block_size
            other += len(ids) + 8 * (new - slid)
        if not backend.cached_layers or sliding < 3 * other:
            return
        token_seconds = 2 * self.decoder.model.get_num_params() / backend.traits.flops
        step_seconds = token_seconds * block_size * self.batch_size
        job_seconds = token_seconds * sliding * self.request.num_samples
        if step_seconds > 1e-3 and job_seconds > 0.2:  # or else nobody would notice the gain
            stride = max(2, block_size // 4)
            warnings.warn(
                f"past the model's {block_size} positions, each token runs the whole window: "
                f"`stride`={stride} is several times faster, but the model then sees as few as "
                f"{block_size - stride + 1} tokens",
                stacklevel=3,
            )

    def __iter__(self) -> Iterator[Sample]:
        for batch in self.batches(range(self.total)):
            yield from batch

    def batches(
        self, numbers: Iterable[int], watch: Callable[[Sequence[Sample]], None] | None = None
    ) -> Iterator[list[Sample]]:
        """The samples with these rising numbers, as they become ready.

        After each chunk, `watch` sees those that are begun and not yet handed out. The first of
        them is up to date.
        """
        self._begin(new_run=True)
        scheduler = self._scheduler(map(self._entry, numbers), self.batch_size, self.total)
        while scheduler.busy:
            with self.decoder.lock:  # so that another thread's job does not displace every chunk
                while not (ready := scheduler.ready()):
                    self._advance(scheduler, show_all=False)
                    if watch:
                        watch(scheduler.waiting)
            yield ready

    def run(self, first: int, watch: Callable[[list[Sample]], None] | None = None) -> list[Sample]:
        """The `batch_size` samples from number `first` on. `watch` sees them as they grow."""
        samples: list[Sample] = []
        with self.decoder.lock:
            for samples in self.growing(first):
                if watch:
                    watch(samples)
        return samples

    def growing(self, first: int = 0) -> Iterator[list[Sample]]:
        """What `run` shows to its `watch`."""
        going_on = first > self._latest_first and not seeds.torch_was_seeded_since(self._torch_seed)
        self._begin(new_run=not going_on)
        self._latest_first = first
        numbers = range(first, min(first + self.batch_size, self.total))
        entries = [self._entry(number) for number in numbers]
        samples = [entry.sample for entry in entries]
        scheduler = self._scheduler(iter(entries), len(entries), len(entries))
        while scheduler.busy:
            self._advance(scheduler, show_all=True)
            scheduler.ready()
            yield samples

    def _begin(self, new_run: bool) -> None:
        """A request with no seed takes one from torch for each run."""
        if self.seed is not None and (not new_run or self.request.seed is not None):
            return
        seed = seeds.seed_from_torch() if self.request.seed is None else self.request.seed
        own_seeds = {i: own.seed for i, own in self.own.items() if own.seed is not None}
        self.seed = seed
        self._torch_seed = torch.initial_seed()
        self._keys = seeds.Keys(
            self.ids, lambda index: own_seeds.get(index, seed), self.request.num_samples
        )

    def _entry(self, number: int) -> Entry:
        prompt_index, sample_index = divmod(number, self.request.num_samples)
        logprobs: list[float] | None = [] if self.request.logprobs else None
        sample = Sample(prompt_index, sample_index, self.prompts[prompt_index], logprobs=logprobs)
        key = self._keys.key(prompt_index, sample_index)
        return Entry(sample, self.request_of(prompt_index), self.ids[prompt_index], key)

    def _scheduler(self, entries: Iterator[Entry], rows: int, samples: int) -> Scheduler:
        plan = memory.Plan(
            rows=rows,
            spare=self.request.num_samples > 1 and samples > rows,
            length=self.length,
            capacity=memory.capacity_for(
                self.decoder.model, backend_for(self.decoder), self.length
            ),
        )
        requests = [self.request, *self.own.values()]
        return Scheduler(self.decoder, self.tokenizer, entries, requests, plan)

    def _advance(self, scheduler: Scheduler, show_all: bool) -> None:
        if sample := scheduler.overflowed():
            raise overflow(self.decoder.model, self.names[sample.prompt_index])
        before = scheduler.row_steps
        scheduler.turn(show_all)
        self.row_steps += scheduler.row_steps - before


def check_ids(
    model: GPT, tokenizer: Tokenizer, names: Sequence[str], texts: Sequence[list[int]]
) -> None:
    known = model.config.unpadded_vocab_size
    if len(tokenizer.pieces) <= known:  # then no id can be out of range
        return
    for name, ids in zip(names, texts, strict=True):
        if ids and max(ids) >= known:
            raise ValueError(f"{name} has the token id {max(ids)}, and the model only {known} ids")


def overflow(model: GPT, name: str) -> FloatingPointError:
    dtype = dtype_of(model)
    remedy = "set `dtype` to bfloat16 or float32" if dtype == torch.half else "check the weights"
    return FloatingPointError(f"{name}: the logits are NaN or infinite in {dtype}: {remedy}")
