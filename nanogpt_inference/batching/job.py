"""From prompts to finished samples, in order."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from nanogpt_inference.backends.memory import check_results_fit
from nanogpt_inference.batching import seeds
from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.batching.plan import plan_job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.scheduler import Scheduler
from nanogpt_inference.batching.sequence import Sequence
from nanogpt_inference.batching.speculation import Draft, Speculation
from nanogpt_inference.batching.user_processors import UserProcessors
from nanogpt_inference.checks import check, check_top, overflow, window_for
from nanogpt_inference.loading.encoding import encode_prompts
from nanogpt_inference.loading.texts import Text, as_given, check_ids, check_lengths, named, some_of

if TYPE_CHECKING:
    from nanogpt_inference.api import LanguageModel


class Job:
    """A request over prompts, checked in full when it is made. Iterate to get samples in order.

    `prompts` may be a mapping, whose keys then name the prompts in messages. `own` gives some
    prompts, by index, a request of their own, for their length, sampling, stops, penalty and seed.
    """

    def __init__(
        self,
        gpt: "LanguageModel",
        prompts: Collection[Text] | Mapping[str, Text],
        request: Request,
        own: Mapping[int, Request] | None = None,
    ) -> None:
        self.gpt = gpt
        self.tokenizer = tokenizer = gpt.tokenizer
        given = as_given(tokenizer, named(prompts))
        check_lengths(given)
        self.request = request
        self.own = own or {}
        self.draft = Draft(gpt.draft) if gpt.draft else None
        self.window = window_for(gpt.net.config, request.window)
        self._check_request()
        self.names = list(given)
        self.prompts = list(given.values())
        self.total = len(given) * request.num_samples  # samples
        self.tokens = encode_prompts(tokenizer, given)  # of each prompt
        self._cropped: dict[int, tuple[int, ...]] = {}  # by prompt index
        self._crop()
        check_ids(gpt.net, tokenizer, self.names, self.tokens)
        self._new = np.array([self.request_of(i).max_new_tokens for i in range(len(given))])
        self._lengths = self._new + [len(tokens) for tokens in self.tokens]  # of finished texts

        self.version: int | None = None  # of the model, when the job last looked
        self.running: Collection[Sample] = ()  # begun and not handed out; the first is up to date
        self.row_steps = 0  # the steps taken, times the rows in each
        self.setup_seconds = 0.0  # for compiling, capture and allocating

    def request_of(self, prompt_index: int) -> Request:
        return self.own.get(prompt_index, self.request)

    def place_of(self, number: int) -> tuple[int, int]:
        """A sample's prompt index and sample index."""
        return divmod(number, self.request.num_samples)

    def _crop(self) -> None:
        cropped = [i for i, tokens in enumerate(self.tokens) if len(tokens) > self.window]
        for i in cropped:
            if self.request.logits_processor:
                self._cropped[i] = tuple(self.tokens[i][: -self.window])
            self.tokens[i] = self.tokens[i][-self.window :]
        if cropped:
            which = some_of([self.names[i] for i in cropped])
            message = f"{which}: over {self.window} tokens, so only the end is used"
            if self.request.window is None and self.window > 1:
                # Some models, such as distilgpt2, predict end-of-text at their last few positions.
                message += f" (if samples are empty, try `window`={self.window - 1} or a bit less)"
            warnings.warn(message, stacklevel=5)

    def _check_request(self) -> None:
        """As far as that depends on the model."""
        config = self.gpt.net.config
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
        last_with_text = min(known, len(self.tokenizer.pieces)) - 1
        for own in (request, *self.own.values()):
            for token in own.stop_token_ids:
                check("an id in `stop_token_ids`", token, 0, last_with_text)
        if request.stops and not any(self.tokenizer.pieces):
            raise ValueError("`stop` needs a tokenizer: load the model with `tokenizer`")

    def follow_model(self) -> None:
        """At the start, and whenever the caller has had a chance to change the model."""
        self.gpt.follow_model(int(self._lengths.max()), self.version)
        self.version = self.gpt.version

    def plan(self) -> None:
        """Find the shared prefixes and the batch size, for the engine that the model needs now."""
        self.follow_model()
        self._plan, self._prefixes = plan_job(
            self.gpt, self.tokens, self._lengths, self.request, self.window
        )
        self.batch_size = self._plan.batch_size
        self.check_room(self.batch_size)
        if self.request.cache_prompt and not self._plan.caches_prompt:
            needs = "one prompt, one sample and an engine with a cache"
            warnings.warn(f"`cache_prompt` does nothing here: it needs {needs}", stacklevel=3)
        if self.request.stride == 1 and self._lengths.max() > self.window + 1:
            self._mention_stride_if_it_pays(self._lengths, self._new)

    def check_room(self, samples: int) -> None:
        """For the results of so many at once. Only their top tokens can fill the memory."""
        if self.request.top_logprobs:
            check_results_fit(
                "the samples", samples * int(self._new.max()), self.request.top_logprobs
            )

    def _mention_stride_if_it_pays(self, lengths: np.ndarray, new: np.ndarray) -> None:
        """Past the window, every new token runs all of it."""
        backend = self.gpt.backend
        slid = np.maximum(0, lengths - 1 - self.window)
        # Both are counted in prefilled tokens, and a cached step costs about as much as 8.
        sliding = int(slid.sum()) * self.window
        other = (lengths - new + 8 * (new - slid)).sum()
        if not backend.cache_spec.layers or sliding < 3 * other:
            return
        weights = sum(p.numel() for p in self.gpt.net.parameters())
        token_seconds = 2 * weights / backend.policy.flops
        step_seconds = token_seconds * self.window * self.batch_size
        job_seconds = token_seconds * sliding * self.request.num_samples
        if step_seconds > 1e-3 and job_seconds > 0.2:  # or else nobody would notice the gain
            stride = max(2, self.window // 4)
            warnings.warn(
                f"past {self.window} positions, each token runs the whole window: "
                f"`stride`={stride} is several times faster, but the model then sees as few as "
                f"{self.window - stride + 1} tokens",
                stacklevel=4,
            )

    def __iter__(self) -> Iterator[Sample]:
        for batch in self.batches(range(self.total)):
            yield from batch

    def batches(self, numbers: Iterable[int], is_shown: bool = False) -> Iterator[list[Sample]]:
        """After each chunk of steps: those samples with these rising numbers that are ready.

        `is_shown` says that the caller shows a sample as it grows.
        """
        if self.version is None:
            self.plan()
        self._keys = self._new_keys()
        scheduler = self._scheduler(map(self._sequence, numbers), is_shown)
        self.running = scheduler.running
        while scheduler.busy:
            self._step(scheduler)
            yield scheduler.ready()

    def in_turns(self, batches: Iterator[list[Sample]]) -> Iterator[list[Sample]]:
        """Its batches, between which the caller and other threads may use or change the model."""
        handed_out = 0
        while handed_out < self.total:
            with self.gpt.lock:
                self.follow_model()
                batch = next(batches)
            handed_out += len(batch)
            yield batch

    def _new_keys(self) -> seeds.Keys:
        """A request with no seed takes one from torch for each run, unless it draws nothing."""
        seed = self.request.seed
        if seed is None:
            is_greedy = all(r.sampling.greedy for r in (self.request, *self.own.values()))
            seed = 0 if is_greedy else seeds.seed_from_torch()
        own_seeds = {i: own.seed for i, own in self.own.items() if own.seed is not None}
        return seeds.Keys(
            self.tokens, lambda index: own_seeds.get(index, seed), self.request.num_samples
        )

    def _sequence(self, number: int) -> Sequence:
        prompt_index, sample_index = self.place_of(number)
        request = self.request_of(prompt_index)
        ids = self.tokens[prompt_index]
        prefix = self._prefixes[prompt_index]
        cropped = self._cropped.get(prompt_index, ())
        return Sequence(
            prompt_index, sample_index, self._sample, request, ids, self._keys, prefix, cropped
        )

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

    def _scheduler(self, sequences: Iterator[Sequence], is_shown: bool) -> Scheduler | Speculation:
        spare = self.request.num_samples > 1 and self.total > self.batch_size
        plan = self._plan.with_rows(self.batch_size, spare)
        requests = [self.request, *self.own.values()]
        if self.draft and self.batch_size > 1:
            self.draft.stand_down("it serves one row, so one sample or `batch_size`=1")
        elif self.draft and self.request.logits_processor:
            self.draft.stand_down("it cannot serve `logits_processor`")
        elif self.draft:
            return Speculation(self.gpt, self.draft, sequences, requests, plan, is_shown)
        return Scheduler(self.gpt, sequences, requests, plan, is_shown, self._user_processors())

    def _user_processors(self) -> UserProcessors | None:
        if not self.request.logits_processor:
            return None
        lengths = [len(self._cropped.get(i, ())) + len(ids) for i, ids in enumerate(self.tokens)]
        return UserProcessors(self.request.logits_processor, lengths, self.request.num_samples)

    def _step(self, scheduler: Scheduler | Speculation) -> None:
        if sample := scheduler.overflowed():
            name = self.names[sample.prompt_index]
            if isinstance(scheduler, Scheduler) and id(sample) in scheduler.left_no_token:
                problem = "`logits_processor` left no token, or gave NaN or +inf"
                raise ValueError(f"{name}: {problem}: leave at least one finite score")
            raise overflow(self.gpt.net, name)
        row_steps, setup_seconds = scheduler.row_steps, self.gpt.setup_seconds
        with self.gpt.running():
            scheduler.step()
        self.row_steps += scheduler.row_steps - row_steps
        self.setup_seconds += self.gpt.setup_seconds - setup_seconds
