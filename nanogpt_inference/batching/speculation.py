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
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.rows import CHUNK, Rows
from nanogpt_inference.backends.transfers import fetch_later
from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.batching.plan import Capacity, JobPlan
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.runner import LEAST_ROWS, ModelRunner
from nanogpt_inference.batching.scheduler import Scheduler
from nanogpt_inference.batching.sequence import Sequence, fields_of
from nanogpt_inference.json_rows import as_pairs

if TYPE_CHECKING:
    from nanogpt_inference.api import LanguageModel

# The guesses in a round: 5 if at least 0.8 of those so far were kept, and so on.
GUESSES = {0.8: 5, 0.6: 3, 0.45: 2}
# We count as if 16 of 24 earlier guesses had been kept, so that a few wrong ones change little.
PRIOR = (16, 24)


@dataclass
class Draft:
    """A job's draft model, and how it has fared."""

    gpt: "LanguageModel"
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
        target: "LanguageModel",
        draft: Draft,
        sequences: Iterator[Sequence],
        requests: list[Request],
        plan: JobPlan,
        is_shown: bool,
    ) -> None:
        self.target = target
        self.draft = draft
        self.tokenizer = target.tokenizer
        self.is_shown = is_shown
        self.requests = requests
        self.plan = plan.with_rows(1, spare=False).without_prefixes()
        self.window = min(plan.window, draft.gpt.net.config.block_size)

        self.sequences = sequences
        self.sequence = next(sequences, None)
        self.running: deque[Sample] = deque()
        self.scheduler: Scheduler | None = None  # if the present sample was handed over
        self.mark = object()  # shows that a runner is still ours
        self.prefilled: Sequence | None = None
        self.kept_row = 0  # the target's row that has the sample so far
        self.draft_is_behind = False  # it has not run its last guess, which was kept
        self.row_steps = 0

    @property
    def busy(self) -> bool:
        return bool(self.sequence or self.running)

    def step(self) -> None:
        sequence = self.sequence
        assert sequence
        if not self.running or self.running[-1] is not sequence.sample:
            self.running.append(sequence.sample)
        if not self.scheduler:
            self._speculate(sequence)
        if scheduler := self.scheduler:
            scheduler.step()
        if sequence.sample.finish_reason:
            self.sequence = next(self.sequences, None)
            if scheduler:
                self.row_steps += scheduler.row_steps
                self.scheduler = None

    def ready(self) -> list[Sample]:
        return [self.running.popleft()] if self.running and self.running[0].finish_reason else []

    def overflowed(self) -> Sample | None:
        return self.scheduler.overflowed() if self.scheduler else None

    def _speculate(self, sequence: Sequence) -> None:
        """Take a few rounds, or else hand the sample over."""
        obstacle = self._obstacle(sequence)
        if obstacle:
            self.draft.stand_down(obstacle)
        if obstacle or sequence.request.max_new_tokens == 0:
            return self._hand_over(sequence)

        target, draft = runners = self._runners(sequence)
        sample = sequence.sample
        usual = min(CHUNK, target.backend.policy.steps_between_reads(1))
        enough = len(sample.tokens) + (usual if sample.tokens else 1)  # show a token soon
        while len(sample.tokens) < enough and not self._obstacle(sequence):
            self._round(sequence, target, draft)
            if sample.finish_reason or self.scheduler:
                break
        if self.plan.caches_prompt:
            for runner in runners:  # the newest token has not run, and the draft may be one behind
                runner.cached_ids = sequence.text[:-2]

    def _round(self, sequence: Sequence, target: ModelRunner, draft: ModelRunner) -> None:
        """Guess k tokens, check them, and add from 1 to k + 1 tokens to the sample."""
        made = len(sequence.sample.tokens)
        n = len(sequence.ids) + made
        left = sequence.request.max_new_tokens - made
        room = self.window - n
        k = min(self.draft.guesses, left - 1, room)  # the target adds one token of its own
        guesses = self._guess(draft, target.rows, n, k)
        self._check(target, n, guesses)

        wait = target.read_later(k + 1, steps=1)
        (guessed,) = fetch_later([guesses])()
        drawn, *logprobs = [part[:, 0].tolist() for part in wait()]
        kept = 0
        while kept < k and drawn[kept] == guessed[kept]:
            kept += 1
        self.draft.kept += kept
        self.draft.checked += min(kept + 1, k)
        self.draft_is_behind = kept == k
        self.kept_row = kept
        if drawn[kept] < 0:  # the logits overflowed, which the scheduler will report
            return self._hand_over(sequence)
        ids, *lists = [part[: kept + 1] for part in (drawn, *logprobs)]
        if sequence.sample.top_logprobs is not None:
            logprobs, top_ids, top_logprobs = lists
            lists = [logprobs, as_pairs(top_ids, top_logprobs)]
        sequence.sample.extend(ids, self.tokenizer, sequence.request, *lists)
        self.row_steps += len(ids)

    def _guess(self, draft: ModelRunner, rows: Rows, n: int, k: int) -> Tensor:
        """The draft takes the text of n tokens from the target's `rows`, and adds k."""
        draft.rows.tokens[0, :n] = rows.tokens[self.kept_row, :n]
        draft.rows.ints[:, 0] = rows.ints[:, self.kept_row]
        for i in range(k):
            if i == 0 and self.draft_is_behind:
                draft.extend(tokens=2, n=1)
            else:
                draft.decode(1, n + i)
        return draft.rows.tokens[0, n : n + k]

    def _check(self, target: ModelRunner, n: int, guesses: Tensor) -> None:
        """Draw the target's token after none of the guesses, after one of them, and so on.

        Every row gets the text and all guesses. Row i stands i positions further on than row 0,
        so it sees the first i guesses, and draws with that position's key.
        """
        rows = target.rows
        size = len(guesses) + 1
        rows.tokens[:size, : n + size - 1] = torch.cat([rows.tokens[self.kept_row, :n], guesses])
        rows.ints[:, :size] = rows.ints[:, self.kept_row, None].clone()
        further = torch.arange(size, device=target.device)
        rows.pos[:size].add_(further)
        rows.key[:size].add_(further)
        target.extend(tokens=size, n=size)

    def _hand_over(self, sequence: Sequence) -> None:
        alone = iter([sequence])
        self.scheduler = Scheduler(self.target, alone, self.requests, self.plan, self.is_shown)

    def _obstacle(self, sequence: Sequence) -> str | None:
        if not self.target.backend.is_fused:
            return "it needs the fused engine"
        if self.target.backend.device != self.draft.gpt.backend.device:
            return "the model has moved to another device"
        if len(sequence.ids) + len(sequence.sample.tokens) > self.window:
            return f"the text is past a window of {self.window} tokens"
        if not self.draft.guesses:
            return f"only {self.draft.kept} of its {self.draft.checked} guesses were right"
        return None

    def _runners(self, sequence: Sequence) -> tuple[ModelRunner, ModelRunner]:
        """The target's and the draft's, with all but the sequence's last token in their caches."""
        capacity = self.plan.capacity
        tokens = min(capacity.tokens, self.draft.gpt.net.config.block_size)
        drafts = Capacity(1, tokens, tokens, prefixes=0, prefix_slots=0, top_logprobs=0)
        runners = self.target.runner_for(capacity), self.draft.gpt.runner_for(drafts)
        if sequence is not self.prefilled or any(r.owner is not self.mark for r in runners):
            sequence.place(None, self.window, stride=1)
            tokens_only = [replace(r, logprobs=False, top_logprobs=0) for r in self.requests]
            self._admit(sequence, runners[0], self.requests)
            self._admit(sequence, runners[1], tokens_only)
            self.prefilled = sequence
            self.kept_row = 0
            self.draft_is_behind = False
        for runner in runners:
            runner.cached_ids = array("i")  # until this step has ended well
        return runners

    def _admit(self, sequence: Sequence, runner: ModelRunner, requests: list[Request]) -> None:
        if runner.owner is not self.mark:
            runner.reset(self.mark, requests, self.plan)
        elif self.prefilled:  # samples of one prompt, or with one prefix, share that
            runner.cached_ids = self.prefilled.ids[:-1]
        runner.prefill_the_rest(sequence.own)
        in_each_row = [sequence] * LEAST_ROWS  # so that all have its settings
        samplings = runner.sampling_numbers
        ids, ints, floats = fields_of(in_each_row, self.tokenizer, samplings, parks=False)
        ints = ints._replace(left=ints.left + 1)  # a row that parked itself would lose the text
        runner.rows.admit(np.arange(LEAST_ROWS), ids, ints, floats)
