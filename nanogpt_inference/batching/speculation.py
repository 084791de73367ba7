"""Speculative decoding: several tokens for each reading of the weights, and the very same text.

A small draft model guesses the next few tokens. The target model then runs all of them in one pass,
which costs little more than one token does, and draws its own token at every position:

    guesses        the  cat  sat
    target draws   the  cat  ran  on       "the cat ran" is kept, and "on" followed a wrong guess

A token's random numbers belong to its position, so each kept token is the one that the target
would have drawn alone. The draft draws with the same numbers, which makes it agree more often.
A wrong guess needs no undoing: its slot of the cache is written again.

This serves one row. Where it cannot go on, it hands the sample to the scheduler.
"""

import warnings
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nanogpt_inference.backends.choice import FusedEngine
from nanogpt_inference.backends.transfers import fetch_later
from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.batching.plan import Capacity, Plan
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.runner import ModelRunner, runner_of
from nanogpt_inference.batching.scheduler import Scheduler
from nanogpt_inference.batching.sequence import Sequence, fields_of
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder, Engine

# The guesses in a round: 5 if at least 0.85 of those so far were kept, and so on.
GUESSES = {0.85: 5, 0.55: 3, 0.3: 2}
# We count as if 16 of 24 earlier guesses had been kept, so that a few wrong ones change little.
PRIOR = (16, 24)


@dataclass
class Draft:
    """A job's draft model, and how it has fared."""

    decoder: Decoder
    kept: int = 0
    checked: int = 0  # guesses after a wrong one do not count
    has_stood_down: bool = False

    @property
    def guesses(self) -> int:
        """In the next round. 0 if it is seldom right."""
        share = (self.kept + PRIOR[0]) / (self.checked + PRIOR[1])
        return next((n for least, n in GUESSES.items() if share >= least), 0)

    def stand_down(self, reason: str) -> None:
        if not self.has_stood_down:
            warnings.warn(f"going on without `draft`: {reason}", stacklevel=2)
        self.has_stood_down = True


class Speculation:
    """A job uses it as it uses a `Scheduler`."""

    def __init__(
        self,
        target: Decoder,
        draft: Draft,
        tokenizer: Tokenizer,
        sequences: Iterator[Sequence],
        requests: list[Request],
        plan: Plan,
    ) -> None:
        self.target = target
        self.draft = draft
        self.tokenizer = tokenizer
        self.requests = requests
        self.plan = plan.with_rows(1, spare=False).without_prefixes()
        self.window = min(plan.window, draft.decoder.model.config.block_size)

        self.sequences = sequences
        self.sequence = next(sequences, None)
        self.running: deque[Sample] = deque()
        self.scheduler: Scheduler | None = None  # if the present sample was handed over
        self.mark = object()  # shows that a runner is still ours
        self.prefilled: Sequence | None = None
        self.draft_is_behind = False  # it has not run its last guess, which was kept
        self.row_steps = 0
        self.setup_seconds = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.sequence or self.running)

    def turn(self, show_all: bool) -> None:
        sequence = self.sequence
        assert sequence
        if not self.running or self.running[-1] is not sequence.sample:
            self.running.append(sequence.sample)
        if not self.scheduler:
            self._speculate(sequence)
        if scheduler := self.scheduler:
            scheduler.turn(show_all)
        if sequence.sample.finish_reason:
            self.sequence = next(self.sequences, None)
            if scheduler:
                self.row_steps += scheduler.row_steps
                self.setup_seconds += scheduler.setup_seconds
                self.scheduler = None

    def ready(self) -> list[Sample]:
        return [self.running.popleft()] if self.running and self.running[0].finish_reason else []

    def overflowed(self) -> Sample | None:
        return self.scheduler.overflowed() if self.scheduler else None

    def _speculate(self, sequence: Sequence) -> None:
        """Take a round, or else hand the sample over."""
        made = sequence.sample.tokens
        left = sequence.request.max_new_tokens - len(made)
        room = self.window - len(sequence.ids) - len(made)
        obstacle = self._obstacle(room)
        if obstacle:
            self.draft.stand_down(obstacle)
        if obstacle or left == 0:
            return self._hand_over(sequence)

        with self.target.claim(check_model=False), self.draft.decoder.lock:
            sequence.place(None, self.window, stride=1)
            runners = [self._runner(d, sequence) for d in (self.target, self.draft.decoder)]
            self.prefilled = sequence
            self._round(sequence, min(self.draft.guesses, left - 1, room), *runners)
            for runner in runners:
                if self.plan.caches_prompt:
                    runner.cached_ids = (sequence.ids + array("i", made))[:-2]
                self.setup_seconds += runner.backend.setup_seconds
                runner.backend.setup_seconds = 0.0

    def _hand_over(self, sequence: Sequence) -> None:
        alone = iter([sequence])
        self.scheduler = Scheduler(self.target, self.tokenizer, alone, self.requests, self.plan)

    def _obstacle(self, room: int) -> str | None:
        if not _is_fused(self.target.engine):
            return "it needs the fused engine"
        if room < 0:
            return f"the text is past a window of {self.window} tokens"
        if not self.draft.guesses:
            return f"only {self.draft.kept} of its {self.draft.checked} guesses were right"
        return None

    def _round(self, sequence: Sequence, k: int, target: ModelRunner, draft: ModelRunner) -> None:
        """Guess k tokens, check them, and add from 1 to k + 1 tokens to the sample."""
        n = len(sequence.own)
        self._give_rows(draft, sequence, 1)
        for i in range(k):
            if i == 0 and self.draft_is_behind:
                draft.extend(tokens=2, n=1)
            else:
                draft.decode(1, n + i)
        guesses = draft.rows.tokens[0, n : n + k]

        self._give_rows(target, sequence, k + 1)  # row i is the text with i guesses
        target.rows.tokens[: k + 1, n : n + k] = guesses
        target.extend(tokens=k + 1, n=k + 1)

        wait = target.read_later(k + 1, steps=1)
        (guessed,) = fetch_later([guesses])()
        drawn, *logprobs = [part[:, 0] for part in wait()]
        kept = 0
        while kept < k and drawn[kept] == guessed[kept]:
            kept += 1
        self.draft.kept += kept
        self.draft.checked += min(kept + 1, k)
        self.draft_is_behind = kept == k
        if drawn[kept] < 0:  # the logits overflowed, which the scheduler will report
            return self._hand_over(sequence)
        ids, *lists = [part[: kept + 1].tolist() for part in (drawn, *logprobs)]
        sequence.sample.extend(ids, self.tokenizer, sequence.request, *lists)
        self.row_steps += len(ids)

    def _give_rows(self, runner: ModelRunner, sequence: Sequence, n: int) -> None:
        """The text, in n rows. Each is one position, and so one key, further on."""
        vocab_size = runner.model.config.vocab_size
        ids, ints, floats = fields_of([sequence] * n, self.tokenizer, vocab_size, parks=False)
        on = np.arange(n)
        ints = ints._replace(pos=ints.pos + on, key=ints.key + on, left=ints.left + 1)
        runner.rows.admit(on, ids, ints, floats)

    def _runner(self, decoder: Decoder, sequence: Sequence) -> ModelRunner:
        """With all but the sequence's last token in its cache."""
        is_target = decoder is self.target
        tokens = min(self.plan.capacity.tokens, decoder.model.config.block_size)
        rows = max(GUESSES.values()) + 1 if is_target else 1
        top = self.plan.capacity.top_logprobs if is_target else 0
        capacity = Capacity(rows, tokens, tokens, prefixes=0, prefix_slots=0, top_logprobs=top)
        runner = runner_of(decoder, capacity)
        is_ours = runner.owner is self.mark
        if not is_ours:
            requests = self.requests
            if not is_target:
                requests = [replace(r, logprobs=False, top_logprobs=0) for r in requests]
            plan = self.plan._replace(window=self.window, longest_own=tokens, capacity=capacity)
            runner.reset(decoder, self.mark, requests, plan)
        if not is_ours or sequence is not self.prefilled:
            if is_ours and self.prefilled:  # samples of one prompt, or with one prefix, share that
                runner.cached_ids = self.prefilled.ids[:-1]
            runner.prefill_the_rest(sequence.own)
            if not is_target:
                self.draft_is_behind = False
        runner.cached_ids = array("i")
        return runner


def _is_fused(engine: Engine) -> bool:
    if not isinstance(engine, FusedEngine) or engine.stands_in_for:
        return False
    return engine.has_its_own_passes and not engine.is_users("sampler")
