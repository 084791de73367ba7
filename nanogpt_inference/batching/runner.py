"""The rows and the cache on the device, and the steps that run on them. It decides nothing."""

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends import padding, policy
from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.backends.kv_cache import for_copying
from nanogpt_inference.backends.packed import Packed, Prefixes, packed, packs
from nanogpt_inference.backends.rows import Rows
from nanogpt_inference.backends.transfers import Wait, fetch_later, put
from nanogpt_inference.batching.logits_processors import (
    LogitsProcessor,
    add_bias,
    penalise_repetition,
)
from nanogpt_inference.batching.plan import Capacity, JobPlan
from nanogpt_inference.batching.request import Request
from nanogpt_inference.common import generating, round_up
from nanogpt_inference.model import GPT, Sampling
from nanogpt_inference.prefix.cache import PrefixCache
from nanogpt_inference.prefix.finding import common_lengths

# Checking a draft's five guesses takes six rows. They share the first row's cache.
LEAST_ROWS = 6
SOME = np.array([1])  # as `Packed.cached`, where only the device knows how many


class Mode(NamedTuple):
    """What all rows of a job have in common, and so what a graph may freeze."""

    samplings: tuple[Sampling, ...]  # none if the sampler reads each row's own
    window: int
    has_prefixes: bool
    processors: tuple[LogitsProcessor, ...]
    has_function: bool  # a user's: a step then stops before the draw
    logprobs: bool
    top_logprobs: int


class ModelRunner:
    """It outlives a job, and so do the graphs that point at its tensors."""

    @torch.inference_mode(False)  # or its tensors could not be updated outside that mode
    def __init__(self, model: GPT, backend: Backend, capacity: Capacity) -> None:
        self.model = model
        self.backend = backend
        self.capacity = capacity
        self.device = self.backend.device
        rows = max(capacity.rows, LEAST_ROWS)
        self.rows = Rows(rows, capacity.tokens, self.device, capacity.top_logprobs)
        self.cache = self.backend.cache_spec.zeros(capacity.rows, capacity.slots, self.device)
        self.prefixes = PrefixCache(self.backend, capacity.prefixes, capacity.prefix_slots)
        self.caches = [self.cache, self.prefixes.cache]
        self.written = np.zeros(capacity.rows, np.int64)  # how many slots of each row were used
        self.order = np.arange(0)  # of the rows, as the device has it
        self.bias = self.rows.floats.new_zeros(round_up(model.config.vocab_size, 64))
        self.add_bias = partial(add_bias, self.bias)
        self.between_graphs: Any = None  # the model's logits, and the scores for a user's function
        self.prepared: set[tuple[int, Mode]] = set()
        self.cached_ids = array("i")  # of the first row's cache, for `cache_prompt`
        self.owner: object = None  # marks the scheduler whose rows these are

    def reset(self, owner: object, requests: list[Request], plan: JobPlan) -> None:
        """Start afresh, for a job with these requests."""
        self.owner = owner
        self.plan = plan
        self.prefixes.clear()
        if not plan.caches_prompt:
            self.cached_ids = array("i")
        self.view: Any = None  # of the rows and the cache, as the latest step used them
        self.rows.ints.zero_()
        self.rows.prefix_cache = self.prefixes.cache if plan.capacity.prefixes else None
        self.rows.samplings = samplings = tuple(dict.fromkeys(r.sampling for r in requests))
        self.sampling_numbers = {sampling: number for number, sampling in enumerate(samplings)}
        self.mode = Mode(
            samplings=() if self.backend.policy.reads_row_settings else samplings,
            window=plan.window,
            has_prefixes=plan.capacity.prefixes > 0,
            processors=tuple(self._logits_processors(requests)),
            has_function=bool(requests[0].logits_processor),
            logprobs=requests[0].wants_logprobs,
            top_logprobs=requests[0].top_logprobs,
        )
        # A shift changes no probability. But a penalty or a user's function would see it.
        self.rows.may_shift = not (self.mode.processors or self.mode.has_function)
        if self.mode.has_function and self.between_graphs is None:
            with torch.inference_mode(False):
                V = self.model.config.unpadded_vocab_size
                self.between_graphs = self.bias.new_zeros(2, self.capacity.rows, V)
        self._compile_ahead()

    def drop_cached_tokens(self) -> None:
        """After new weights. A job that goes on then prefills its samples again."""
        self.owner = None
        self.cached_ids = array("i")

    def _logits_processors(self, requests: list[Request]) -> list[LogitsProcessor]:
        processors: list[LogitsProcessor] = []
        if requests[0].logit_bias:
            ids, biases = zip(*requests[0].logit_bias, strict=True)
            values = put(np.array(biases, np.float32), self.device)
            self.bias.zero_()
            self.bias[put(np.array(ids), self.device)] = values
            processors.append(self.add_bias)
        if any(request.repetition_penalty != 1 for request in requests):
            processors.append(penalise_repetition)
        return processors

    def _compile_ahead(self) -> None:
        """Let the back end compile while the job runs. Once is enough for jobs that are alike."""
        width = self._width(self.plan.longest_own)
        if (width, self.mode) not in self.prepared:
            self.prepared.add((width, self.mode))
            step = partial(self._decode_rows, width=width, mode=self.mode)
            self.backend.prepare(step, self.rows[: self.plan.batch_size], self.cache)

    # ---- The cache ----

    def load_prefixes(self, rows: np.ndarray, prefix_rows: np.ndarray, width: int) -> None:
        """Prefill the prefixes that are new. Give these rows the ids of theirs, to slide with."""
        for _, tokens in self.prefixes.passes(policy.PREFILL_TOKENS):
            self.backend.extend(tokens, self.prefixes.cache, wanted=None)
        target, source = put(np.stack([rows, prefix_rows]), self.device)
        self.rows.tokens[target, :width] = self.prefixes.tokens[source, :width]

    def prefill(
        self,
        rows: np.ndarray,
        lengths: np.ndarray,
        prefixes: Prefixes | None = None,
        texts: list[array] | None = None,
    ) -> None:
        """Cache the first `lengths` tokens that these rows have after their prefixes.

        The tokens are all but the last of `texts`, or else those that the rows have on the device.
        """
        self._forget(rows)
        order = np.flatnonzero(lengths)
        if prefixes:
            order = order[prefixes.row[order].argsort(kind="stable")]  # so that tiles share one
        for pack in packs(lengths[order], policy.PREFILL_TOKENS):
            some = order[pack]
            ids = np.zeros(lengths[some].sum(), np.int32)
            if texts:
                whole = np.frombuffer(b"".join([texts[i] for i in some.tolist()]), np.int32)
                ids = np.delete(whole, (lengths[some] + 1).cumsum() - 1)
            after = prefixes.of(some) if prefixes else None
            tokens = packed(ids, rows[some], lengths[some], self.device, after)
            if not texts:
                tokens = tokens._replace(ids=self.rows.tokens[tokens.row, tokens.pos])
            self.backend.extend(tokens, self.cache, wanted=None)

    def prefill_the_rest(self, text: array) -> None:
        """As `prefill` for the first row, but keep what it has cached of this text."""
        (kept,) = common_lengths([self.cached_ids, text[:-1]])
        self.cached_ids = array("i")
        if len(text) - 1 - kept > self.backend.policy.most_added:
            kept = 0
        row, rest = np.array([0]), np.array(text[kept:-1], np.int32)
        self.backend.forget(self.cache[:, :, :, :, kept : self.written[0]], row)
        if len(rest):
            tokens = packed(rest, row, np.array([len(rest)]), self.device, cached=np.array([kept]))
            self.backend.extend(tokens, self.cache, wanted=None)

    def copy(self, sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> None:
        """Copy the first `lengths` slots of some rows to others."""
        self._forget(targets)
        cache = for_copying(self.cache)
        pairs = np.stack([sources, targets])[:, lengths > 0]
        lengths = lengths[lengths > 0]
        for group in padding.groups(lengths, padding.scratch_tokens(self.model), self.device):
            source, target = put(pairs[:, group], self.device)
            width = int(lengths[group[0]])
            cache[:, :, target, :, :width] = cache[:, :, source, :, :width]
            self.written[pairs[1, group]] = width

    def _forget(self, rows: np.ndarray) -> None:
        if width := self.written[rows].max(initial=0):
            self.backend.forget(self.cache[:, :, :, :, :width], rows)
        self.written[rows] = 0

    # ---- Steps, each of which adds a token to the first `n` rows ----

    def sort_rows(self, prefix_rows: np.ndarray, lengths: np.ndarray) -> None:
        """Tell the device in which order to take the first rows: by prefix, the longest first."""
        order = np.lexsort((-lengths, prefix_rows))
        if not np.array_equal(order, self.order):
            self.rows.order[: len(order)] = put(order, self.device)
            self.order = order

    def decode(self, n: int, longest: int) -> None:
        self._run(self._decode_rows, n, self._width(longest), self.mode)

    def slide_and_recompute(self, n: int) -> None:
        """A step with no cache, for when every window is full and slides by one token."""
        self._run(self._recompute_rows, n, self.mode)

    def extend(self, tokens: int, n: int) -> None:
        """A step in which the rows are one text, at n positions in a row. Its last `tokens` run."""
        self._run(self._extend_rows, tokens, n, self._width(self.plan.window), self.mode)

    def _run(self, step: Callable[..., None], *args: Any) -> None:
        if len(self.mode.samplings) < 2:
            return self.backend.run(step, *args)
        with generating(self.device):  # the groups change from step to step, so no graph will do
            step(*args)

    def _width(self, longest: int) -> int:
        width = self.backend.policy.width_for(longest, self.plan.longest_own)
        return min(width, self.capacity.slots)

    def _decode_rows(self, n: int, width: int, mode: Mode) -> None:
        if not self.view or self.view[0] != (n, width):  # a CPU would feel making it at each step
            self.view = (n, width), self.rows[:n], self.cache[:, :, :n, :, :width]
        _, rows, cache = self.view
        self._sample(self.backend.decode(rows, cache), rows, mode)

    def _extend_rows(self, tokens: int, n: int, width: int, mode: Mode) -> None:
        rows = self.rows[:n]
        pos = rows.pos[-1] + torch.arange(1 - tokens, 1, device=self.device)
        text = Packed(
            ids=rows.tokens[0, pos],
            pos=pos,
            row=0 * pos,  # all go in row 0 of the cache
            slot=pos,
            prefixes=None,
            lengths=np.array([tokens]),
            cached=SOME,
            may_shift=rows.may_shift,
        )
        wanted = torch.arange(tokens - n, tokens, device=self.device)
        logits = self.backend.extend(text, self.cache[:, :, :, :, :width], wanted)
        assert logits is not None
        self._sample(logits, rows, mode)

    def _recompute_rows(self, n: int, mode: Mode) -> None:
        rows = self.rows[:n]
        rows.slide(mode.window, 1)
        windows = rows.tokens[:, : mode.window]
        some = packs(np.full(n, mode.window), padding.pass_tokens(self.model))
        parts = [self.backend.recompute(windows[pack]) for pack in some]
        self._sample(torch.cat(parts), rows, mode)

    def _sample(self, logits: Tensor, rows: Rows, mode: Mode) -> None:
        scores = logits.float() if mode.processors else logits
        for process in mode.processors:
            scores = process(scores, rows)
        if mode.has_function:
            V = self.between_graphs.size(2)
            self.between_graphs[0, : len(logits)] = logits[:, :V]
            self.between_graphs[1, : len(logits)] = scores[:, :V]
        else:
            self._draw(logits, scores, rows, mode)

    def finish_step(self, call_users: Callable[[Tensor, Tensor], None], n: int) -> None:
        """Let a user's functions change the scores, given the rows' windows, and then draw."""
        call_users(self.between_graphs[1], self.rows.tokens)
        self._run(self._draw_rows, n, self.mode)

    def _draw_rows(self, n: int, mode: Mode) -> None:
        logits, scores = self.between_graphs[:, :n]
        self._draw(logits, scores, self.rows[:n], mode)

    def had_finite_logits(self, row: int) -> bool:
        """In the latest step, before a user's function."""
        return bool(self.between_graphs[0, row].amax().isfinite())

    def _draw(self, logits: Tensor, scores: Tensor, rows: Rows, mode: Mode) -> None:
        """From the `scores`. Log-probabilities come from the model's own `logits`."""
        column = rows.cursor[:, None].clone() if mode.logprobs else None  # sampling moves it on
        self.backend.sample(scores, rows)
        if column is not None:
            self._note_logprobs(logits, rows, column, mode.top_logprobs)

    def _note_logprobs(self, logits: Tensor, rows: Rows, column: Tensor, top: int) -> None:
        """Of the tokens in this column of `made`."""
        found = self.backend.logprobs(logits, rows.made.gather(1, column)[:, 0], top)
        rows.logprobs.scatter_(1, column, found.logprobs[:, None])
        if top:
            places = column[:, :, None].expand(-1, 1, top)
            rows.top_ids.scatter_(1, places, found.top_ids[:, None])
            rows.top_logprobs.scatter_(1, places, found.top_logprobs[:, None])

    def read_later(self, n: int, steps: int) -> Wait:
        """Queue a copy of the new tokens (n, steps), and of any log-probabilities."""
        wanted = [self.rows.made[:n]]
        if self.mode.logprobs:
            wanted.append(self.rows.logprobs[:n])
        if k := self.mode.top_logprobs:
            wanted += [self.rows.top_ids[:n, :steps, :k], self.rows.top_logprobs[:n, :steps, :k]]
        wait = fetch_later(wanted)
        self.rows.cursor.zero_()
        return lambda chores=(): [array[:, :steps] for array in wait(chores)]
