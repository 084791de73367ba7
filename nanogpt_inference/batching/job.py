"""From prompts to finished samples, in order."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from nanogpt_inference.backends.choice import backend_of
from nanogpt_inference.batching import seeds
from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.batching.plan import plan_job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.scheduler import Scheduler
from nanogpt_inference.batching.sequence import Sequence
from nanogpt_inference.batching.speculation import Draft, Speculation
from nanogpt_inference.checks import check_top, overflow, window_for
from nanogpt_inference.loading.encoding import encode_prompts
from nanogpt_inference.loading.texts import Text, as_given, check_ids, check_lengths, named, some_of
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder, Engine, check


class Job:
    """A request over prompts, checked in full when it is made. Iterate to get samples in order.

    `prompts` may be a mapping, whose keys then name the prompts in messages. `own` gives some
    prompts, by index, a request of their own, for their length, sampling, stops, penalty and seed.
    """

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        prompts: Collection[Text] | Mapping[str, Text],
        request: Request,
        own: Mapping[int, Request] | None = None,
        *,
        plan: bool = True,
        draft: Decoder | None = None,
    ) -> None:
        """Without `plan`, the job has no `batch_size` until `plan()` is called, or it runs.

        `draft` is a model that guesses tokens, from `engines.load_draft`.
        """
        given = as_given(tokenizer, named(prompts))
        check_lengths(given)
        self.decoder = decoder
        self.tokenizer = tokenizer
        self.request = request
        self.own = own or {}
        self.use_draft(draft)
        self.window = window_for(decoder.model.config, request.window)
        self._check_request()
        self.names = list(given)
        self.prompts = list(given.values())
        self.total = len(given) * request.num_samples  # samples
        self.tokens = encode_prompts(tokenizer, given)  # of each prompt
        self._crop()
        check_ids(decoder.model, tokenizer, self.names, self.tokens)
        self._planned_for: Engine | None = None
        if plan:
            self.plan()

        self.seed: int | None = None  # of the latest run
        self.row_steps = 0  # of all runs: the steps taken, times the rows in each
        self.setup_seconds = 0.0  # of all runs: for compiling, capture and allocating
        self._latest_first = 0  # the first sample of the latest call of `growing`
        self._torch_seed = 0  # `torch.initial_seed()` when the latest run began

    def use_draft(self, decoder: Decoder | None) -> None:
        """A command calls this later, since it checks the prompts before it loads the draft."""
        self.draft = Draft(decoder) if decoder else None

    def request_of(self, prompt_index: int) -> Request:
        return self.own.get(prompt_index, self.request)

    def place_of(self, number: int) -> tuple[int, int]:
        """A sample's prompt index and sample index."""
        return divmod(number, self.request.num_samples)

    @property
    def ids(self) -> list[list[int]]:
        return [tokens.tolist() for tokens in self.tokens]

    def _crop(self) -> None:
        cropped = [i for i, tokens in enumerate(self.tokens) if len(tokens) > self.window]
        for i in cropped:
            self.tokens[i] = self.tokens[i][-self.window :]
        if cropped:
            which = some_of([self.names[i] for i in cropped])
            message = f"{which}: over {self.window} tokens, so only the end is used"
            if self.request.window is None and self.window > 1:
                # Some models, such as distilgpt2, predict end-of-text at their last few positions.
                message += f" (if samples are empty, try `window`={self.window - 1} or a bit less)"
            warnings.warn(message, stacklevel=3)

    def _check_request(self) -> None:
        """As far as that depends on the model."""
        config = self.decoder.model.config
        request = self.request
        if request.stride > self.window:
            limit = "`window`" if request.window else "the model's block_size"
            raise ValueError(f"`stride` must be at most {limit}, {self.window}")
        check_top(config, request.top_logprobs)
        known = config.unpadded_vocab_size
        for token, _ in request.logit_bias:
            check("a token id in `logit_bias`", token, 0, known - 1)
        if sum(bias == -math.inf for _, bias in request.logit_bias) == known:
            raise ValueError("`logit_bias` bans every token: leave one")
        for own in (request, *self.own.values()):
            for token in own.stop_token_ids:
                check(
                    "an id in `stop_token_ids`",
                    token,
                    0,
                    min(known, len(self.tokenizer.pieces)) - 1,
                )
            for name in ("logit_bias", "logits_processor"):
                if getattr(own, name) not in ((), getattr(request, name)):
                    raise ValueError(
                        f"`{name}` is the same for all prompts: set it in the job's request"
                    )
        if request.stops and not any(self.tokenizer.pieces):
            raise ValueError("`stop` needs a tokenizer: load the model with `tokenizer`")

    def plan(self) -> None:
        """Find the shared prefixes and the batch size, for the engine that the model needs now."""
        self.decoder.check_model()
        self._plan_for_the_engine()

    def _plan_for_the_engine(self) -> None:
        new = np.array([self.request_of(i).max_new_tokens for i in range(len(self.tokens))])
        lengths = new + [len(tokens) for tokens in self.tokens]  # of the finished texts
        self._plan, self._prefixes = plan_job(
            self.decoder, self.tokens, lengths, self.request, self.window
        )
        self._planned_for = self.decoder.engine
        self.batch_size = self._plan.batch_size
        self.length = int(lengths.max())
        if self.request.cache_prompt and not self._plan.caches_prompt:
            needs = "one prompt, one sample and an engine with a cache"
            warnings.warn(f"`cache_prompt` does nothing here: it needs {needs}", stacklevel=5)
        if self.request.stride == 1 and self.length > self.window + 1:
            self._mention_stride_if_it_pays(lengths, new)

    def _mention_stride_if_it_pays(self, lengths: np.ndarray, new: np.ndarray) -> None:
        """Past the window, every new token runs all of it."""
        backend = backend_of(self.decoder)
        slid = np.maximum(0, lengths - 1 - self.window)
        # Both are counted in prefilled tokens, and a cached step costs about as much as 8.
        sliding = int(slid.sum()) * self.window
        other = (lengths - new + 8 * (new - slid)).sum()
        if not backend.cache_spec.layers or sliding < 3 * other:
            return
        token_seconds = 2 * self.decoder.model.get_num_params() / backend.policy.flops
        step_seconds = token_seconds * self.window * self.batch_size
        job_seconds = token_seconds * sliding * self.request.num_samples
        if step_seconds > 1e-3 and job_seconds > 0.2:  # or else nobody would notice the gain
            stride = max(2, self.window // 4)
            warnings.warn(
                f"past {self.window} positions, each token runs the whole window: "
                f"`stride`={stride} is several times faster, but the model then sees as few as "
                f"{self.window - stride + 1} tokens",
                stacklevel=5,
            )

    def __iter__(self) -> Iterator[Sample]:
        for batch in self.batches(range(self.total)):
            yield from batch

    def batches(
        self, numbers: Iterable[int], watch: Callable[[Any], None] | None = None
    ) -> Iterator[list[Sample]]:
        """The samples with these rising numbers, as they become ready.

        After each chunk, `watch` sees those that are begun and not yet handed out. The first of
        them is up to date.
        """
        self._begin(new_run=True)
        scheduler = self._scheduler(map(self._sequence, numbers), self.batch_size, self.total)
        while scheduler.busy:
            with self.decoder.lock:  # so that another thread's job does not displace every chunk
                while not (ready := scheduler.ready()):
                    self._advance(scheduler, show_all=False)
                    if watch:
                        watch(scheduler.running)
            yield ready
            if scheduler.busy:  # the caller may have changed the model
                self.decoder.check_model()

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
        sequences = [self._sequence(number) for number in numbers]
        samples = [sequence.sample for sequence in sequences]
        scheduler = self._scheduler(iter(sequences), len(sequences), len(sequences))
        while scheduler.busy:
            self._advance(scheduler, show_all=True)
            scheduler.ready()
            yield samples
            if scheduler.busy:
                self.decoder.check_model()

    def _begin(self, new_run: bool) -> None:
        """A request with no seed takes one from torch for each run."""
        self.decoder.check_model()
        if self._planned_for is not self.decoder.engine:
            self._plan_for_the_engine()
        if self.seed is not None and (not new_run or self.request.seed is not None):
            return
        seed = seeds.seed_from_torch() if self.request.seed is None else self.request.seed
        own_seeds = {i: own.seed for i, own in self.own.items() if own.seed is not None}
        self.seed = seed
        self._torch_seed = torch.initial_seed()
        self._keys = seeds.Keys(
            self.tokens, lambda index: own_seeds.get(index, seed), self.request.num_samples
        )

    def _sequence(self, number: int) -> Sequence:
        prompt_index, sample_index = self.place_of(number)
        request = self.request_of(prompt_index)
        ids = self.tokens[prompt_index]
        prefix = self._prefixes[prompt_index]
        return Sequence(prompt_index, sample_index, self._sample, request, ids, self._keys, prefix)

    def _sample(self, prompt_index: int, sample_index: int) -> Sample:
        prompt = self.prompts[prompt_index]
        return Sample(
            prompt_index,
            sample_index,
            self.tokenizer.as_text(prompt),
            logprobs=[] if self.request.wants_logprobs else None,
            prompt_ids=None if isinstance(prompt, str) else prompt.tolist(),
            top_logprobs=[] if self.request.top_logprobs else None,
        )

    def _scheduler(
        self, sequences: Iterator[Sequence], rows: int, samples: int
    ) -> Scheduler | Speculation:
        plan = self._plan.with_rows(rows, spare=self.request.num_samples > 1 and samples > rows)
        requests = [self.request, *self.own.values()]
        if self.draft and self.batch_size > 1:
            self.draft.stand_down("it serves one row, so one sample or `batch_size`=1")
        elif self.draft and self.request.logits_processor:
            self.draft.stand_down("it cannot serve `logits_processor`")
        elif self.draft:
            return Speculation(self.decoder, self.draft, self.tokenizer, sequences, requests, plan)
        return Scheduler(self.decoder, self.tokenizer, sequences, requests, plan)

    def _advance(self, scheduler: Scheduler | Speculation, show_all: bool) -> None:
        if sample := scheduler.overflowed():
            name = self.names[sample.prompt_index]
            if isinstance(scheduler, Scheduler) and id(sample) in scheduler.left_no_token:
                problem = "`logits_processor` left no token, or gave NaN or +inf"
                raise ValueError(f"{name}: {problem}: leave at least one finite score")
            raise overflow(self.decoder.model, name)
        row_steps, setup_seconds = scheduler.row_steps, scheduler.setup_seconds
        scheduler.turn(show_all)
        self.row_steps += scheduler.row_steps - row_steps
        self.setup_seconds += scheduler.setup_seconds - setup_seconds
