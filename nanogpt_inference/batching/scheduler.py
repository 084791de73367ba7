"""Continuous batching: keep every row of the batch busy, as samples come and go.

Follow one sample through. Its `Sequence` waits until a row is free, and is then admitted: its
tokens and settings go to the device, and all but its last token are prefilled. If it shares a
prefix with other prompts, that part is prefilled only once, in the prefix cache, and the row's own
cache holds the rest. From then on it takes the same decode steps as every other row, and each step
adds a token to it on the device.

The host reads the new tokens only after a chunk of steps, and the `OutputProcessor` adds them to
the sample. At an end token, a stop string or its limit, the sample ends. Its row is then parked,
which keeps it idle at position 0, and is free for the next sequence. Samples leave in order. When
none is left waiting, the remaining rows move to the front, and the batch shrinks.

Every decision goes by counts, never by the clock, so that a job repeats exactly.
"""

from array import array
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import compress, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nanogpt_inference.backends.packed import Prefixes
from nanogpt_inference.backends.rows import CHUNK
from nanogpt_inference.backends.transfers import Wait
from nanogpt_inference.batching.output_processor import FREE, OutputProcessor
from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.batching.plan import JobPlan
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.runner import ModelRunner
from nanogpt_inference.batching.sequence import Sequence, fields_of
from nanogpt_inference.batching.user_processors import UserProcessors
from nanogpt_inference.prefix.cache import NO_PREFIX

if TYPE_CHECKING:
    from nanogpt_inference.api import LanguageModel

BUSY_CHUNK = 4  # the most steps between reads while sequences wait for a row
BACKLOG = 64  # samples that may wait for an earlier one, for each row or as if there were 64 rows
# A sample that ends gets a list of tokens, and up to two of log-probabilities.
LISTS_IN_A_STEP = 64  # that the host fills in the time of one step with many rows
MADE_AHEAD = 128  # sequences; making so many takes the host less time than a chunk takes the device


class Shape(NamedTuple):
    """Of the next chunk."""

    rows: int  # the first so many
    steps: int  # at most


class Chunk(NamedTuple):
    """Decode steps whose tokens the host has not read yet. This is no chunked prefill."""

    seq_ids: np.ndarray  # whose they are, for each row
    wait: Wait


class Scheduler:
    def __init__(
        self,
        gpt: "LanguageModel",
        sequences: Iterator[Sequence],
        requests: list[Request],
        plan: JobPlan,
        is_shown: bool = False,
        functions: UserProcessors | None = None,
    ) -> None:
        """`requests` are those of all sequences. Text that `is_shown` cannot be taken back."""
        self.gpt = gpt
        self.version = gpt.version  # of the model that made the tokens so far
        self.is_shown = is_shown
        self.requests = requests
        self.plan = plan
        self.stride = requests[0].stride
        self.functions = functions
        self.left_no_token: set[int] = set()  # the id() of samples, for which those functions did
        self.row_steps = 0  # the steps taken, times the rows in each

        self.sequences = sequences  # are made only when they are soon needed
        self.waiting = deque(islice(sequences, 1))  # empty only if no sequences are left
        self.preempted: deque[Sequence] = deque()  # by another job, or their prefix found no room
        self.begun: list[Sequence] = []  # in this step, and not yet among the running
        self.running: deque[Sample] = deque()  # in order, with those that ended out of turn
        self.outputs = OutputProcessor(2 * plan.batch_size, gpt.tokenizer, requests)
        self.unread: Chunk | None = None
        self.mark = object()  # shows that the runner is still ours
        self.in_spare_row: Sequence | None = None  # whose cache is there
        self.only: Sequence | None = None  # of a job that caches its prompt
        self.slides_after = 0  # once `row_steps` is past this, its window has slid

        # The host's copy of each row, as it will be once the queued steps have run:
        self.seq_id = np.full(plan.batch_size, FREE)  # as the output processor knows its sequence
        self.length = np.zeros(plan.batch_size, np.int64)  # of its window
        self.left = np.zeros(plan.batch_size, np.int64)  # steps until its limit
        self.prefix_row = np.full(plan.batch_size, NO_PREFIX)
        self.prefix_len = np.zeros(plan.batch_size, np.int64)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def step(self) -> None:
        """Add a chunk of tokens to the running samples. The first of them is then up to date."""
        runner = self._take_runner()
        had_a_chunk_queued = self.unread is not None
        shape = self._schedule(runner)
        chunk = self._run(runner, shape) if shape.rows else None
        self._postprocess(runner, chunk)
        if self.unread and not had_a_chunk_queued:  # then no tokens have been read yet
            self.step()

    def ready(self) -> list[Sample]:
        """The samples that can leave, now that all before them have."""
        samples = []
        while self.running and self.running[0].finish_reason:
            samples.append(self.running.popleft())
        return samples

    def overflowed(self) -> Sample | None:
        """The next sample to leave, if its logits were not finite."""
        if self.running and self.outputs.has_overflowed(self.running[0]):
            return self.running[0]
        return None

    def _take_runner(self) -> ModelRunner:
        """If the runner is new, or another job has used it, our sequences there are preempted."""
        if self.plan.capacity.prefixes and not self.gpt.backend.is_fused:  # it has stepped aside
            self.plan = self.plan.without_prefixes()
            self.mark = object()
        runner = self.gpt.runner_for(self.plan.capacity)
        if runner.owner is not self.mark:
            runner.reset(self.mark, self.requests, self.plan)
            self.in_spare_row = None
            self.seq_id[:] = FREE
            self.unread = None  # its tokens may come from weights that have since been changed
            self.preempted.extend(self.outputs.remove_all())
        if self.version != self.gpt.version and not self.is_shown:
            self.version = self.gpt.version
            for sequence in self.preempted:  # so that each sample comes from one model
                sequence.start_again()
        return runner

    # ---- Scheduling ----

    def _schedule(self, runner: ModelRunner) -> Shape:
        """Give the free rows to waiting sequences, and decide on the next chunk."""
        policy = runner.backend.policy
        admitted = self._admit(runner)
        self.running.extend(sequence.sample for sequence in self.begun)
        self.begun.clear()
        runner.cached_ids = array("i")  # until this step has ended well

        live = int((self.seq_id != FREE).sum())
        if live == 0:
            return Shape(rows=0, steps=0)
        n = policy.batch_size_for(live, self.plan.batch_size)
        self._shrink_to(runner, n)
        if policy.sorts_rows:
            lengths = np.where(self.seq_id[:n] == FREE, 0, self._own_length(slice(n)))
            runner.sort_rows(self.prefix_row[:n], lengths)
        return Shape(rows=n, steps=self._most_steps(policy.steps_between_reads(live), admitted))

    def _admit(self, runner: ModelRunner) -> int:
        """Returns how many."""
        free = np.flatnonzero(self.seq_id == FREE)
        sequences = self._choose(runner, len(free))
        if not sequences:
            return 0
        rows = free[: len(sequences)]
        self.prefix_row[rows] = [sequence.prefix_row for sequence in sequences]
        self.prefix_len[rows] = prefix_len = np.array([s.prefix_len for s in sequences])
        self.length[rows] = prefix_len + [len(sequence.own) for sequence in sequences]
        if len(sharing := rows[prefix_len > 0]):
            runner.load_prefixes(sharing, self.prefix_row[sharing], int(prefix_len.max()))
        if self.plan.caches_prompt:
            self.only = sequences[0]
            self.slides_after = self.row_steps + self.plan.window + 1 - len(self.only.text)
            runner.prefill_the_rest(self.only.own)
        else:
            self._prefill_once_each(runner, rows, sequences)

        # The device is busy with that, while the host gets the rows' other fields ready.
        parks = not self.plan.caches_prompt  # a parked row's steps overwrite its first slot
        ids, ints, floats = fields_of(sequences, self.gpt.tokenizer, runner.sampling_numbers, parks)
        self.seq_id[rows] = self.outputs.add(sequences, ints.left)
        self.left[rows] = ints.left
        runner.rows.admit(rows, ids, ints, floats)
        return len(sequences)

    def _choose(self, runner: ModelRunner, most: int) -> list[Sequence]:
        """The next sequences, as far as there are rows for them and room for their prefixes."""
        prefixes = runner.prefixes if self.plan.capacity.prefixes else None
        if prefixes:
            prefixes.unlock(but=self.prefix_row[(self.seq_id != FREE) & (self.prefix_len > 0)])
        chosen = []
        for sequence in islice(self._in_order(), most):
            if not sequence.place(prefixes, self.plan.window, self.stride):
                self.preempted.appendleft(sequence)
                break
            chosen.append(sequence)
        return chosen

    def _in_order(self) -> Iterator[Sequence]:
        while self.preempted:
            yield self.preempted.popleft()
        most_running = BACKLOG * max(self.plan.batch_size, 64)
        while self.waiting and len(self.running) + len(self.begun) < most_running:
            sequence = self.waiting.popleft()
            if not self.waiting:
                self.waiting.extend(islice(self.sequences, 1))
            self.begun.append(sequence)
            if sequence.request.max_new_tokens > 0:
                yield sequence
            else:
                sequence.sample.finish_reason = "length"

    def _prefill_once_each(
        self, runner: ModelRunner, rows: np.ndarray, sequences: list[Sequence]
    ) -> None:
        """Of neighbours with the same window, only the first is prefilled. The others copy it.

        If the last prompt has more samples to come, a spare row keeps its cache for them.
        """
        spare_row = self.plan.batch_size
        source, cached = spare_row, self.in_spare_row
        sources = rows.copy()
        for i, sequence in enumerate(sequences):
            if not (cached and sequence.has_the_window_of(cached)):
                source, cached = rows[i], sequence
            sources[i] = source

        lengths = self._own_length(rows) - 1  # the last token is left to the decode step
        first = sources == rows
        prefixes = Prefixes(runner.prefixes.cache, self.prefix_row[rows], self.prefix_len[rows])
        texts = [sequence.own for sequence in compress(sequences, first)]
        runner.prefill(rows[first], lengths[first], prefixes.of(first), texts)
        if not first.all():
            runner.copy(sources[~first], rows[~first], lengths[~first])
        more_to_come = self.waiting and self.waiting[0].ids == sequences[-1].ids
        if self.plan.spare_row and more_to_come and source != spare_row:
            runner.copy(sources[-1:], np.array([spare_row]), lengths[-1:])
            self.in_spare_row = cached

    def _cached_ids(self) -> array:
        """Those of the only sequence. Its newest token may not have run, and a slide moves all."""
        if not self.only or self.row_steps > self.slides_after:
            return array("i")
        return self.only.text[:-1]

    def _own_length(self, rows: np.ndarray | slice) -> np.ndarray:
        """How many tokens these rows have after their prefixes."""
        return self.length[rows] - self.prefix_len[rows]

    def _shrink_to(self, runner: ModelRunner, n: int) -> None:
        """Rows beyond the first `n` move into free ones there."""
        sources = n + np.flatnonzero(self.seq_id[n:] != FREE)
        if len(sources) == 0:
            return
        targets = np.flatnonzero(self.seq_id == FREE)[: len(sources)]
        runner.rows.move(sources, targets)
        runner.copy(sources, targets, self._own_length(sources) - 1)
        for field in (self.seq_id, self.length, self.left, self.prefix_row, self.prefix_len):
            field[targets] = field[sources]
        self.seq_id[sources] = FREE

    def _most_steps(self, between_reads: int, admitted: int) -> int:
        """In this chunk. A row that ends within it stays idle until the chunk is read."""
        usual = min(between_reads, BUSY_CHUNK if self.waiting or self.preempted else CHUNK)
        # As many have just ended as were admitted. Keep the device busy while the host ends them.
        lists = admitted * len(self.outputs.buffers)
        steps = max(usual, min(CHUNK, lists // LISTS_IN_A_STEP))
        # To show a token soon, a chunk has at most three times the steps so far, and one more.
        # So the first chunks have 1 step, then 4, then 16.
        three_times_so_far = 3 * self.row_steps // self.plan.batch_size
        return min(steps, three_times_so_far + 1)

    # ---- Running ----

    def _run(self, runner: ModelRunner, shape: Shape) -> Chunk:
        """Queue the chunk's decode steps, and a copy of their tokens to the host."""
        n, most = shape
        steps = 0
        while steps < most and len(active := self._active_rows()):
            taken = self._take_steps(runner, n, active, 1 if self.functions else most - steps)
            if self.functions:
                rows = self._sequences_in(active)
                runner.finish_step(partial(self.functions, rows=rows, lengths=self.length), n)
            self.length[active] += np.minimum(self.left[active], taken)
            self.left[active] -= taken
            steps += taken
            if self.functions and self._one_may_have_ended(runner, active, column=steps - 1):
                break
        self.row_steps += n * steps

        chunk = Chunk(self.seq_id[:n].copy(), runner.read_later(n, steps))
        self.seq_id[self.left <= 0] = FREE  # the host knows of a limit without reading
        return chunk

    def _one_may_have_ended(self, runner: ModelRunner, rows: np.ndarray, column: int) -> bool:
        """Wait for these rows' newest tokens, and look."""
        tokens = runner.rows.made[: rows[-1] + 1].cpu().numpy()[rows, column]
        if not self.outputs.may_end[tokens].any():
            return False
        for row in rows[tokens < 0]:
            if runner.had_finite_logits(row):
                self.left_no_token.add(id(self.outputs.sequences[self.seq_id[row]].sample))
        return True

    def _sequences_in(self, rows: np.ndarray) -> dict[int, Sequence]:
        return {row: self.outputs.sequences[self.seq_id[row]] for row in rows.tolist()}

    def _active_rows(self) -> np.ndarray:
        return np.flatnonzero((self.seq_id != FREE) & (self.left > 0))

    def _take_steps(self, runner: ModelRunner, n: int, active: np.ndarray, most: int) -> int:
        """Queue decode steps until a window is full, or `most` are taken. Return how many."""
        window = self.plan.window
        full = active[self.length[active] > window]
        if len(full):
            # A full window drops its oldest tokens. That moves every position, so its keys and
            # values are stale, and its prefix is of no more use.
            for row, sequence in self._sequences_in(full).items() if self.functions else ():
                sequence.dropped += tuple(runner.rows.tokens[row, : self.stride].tolist())
            self.length[full] -= self.stride
            self.prefix_row[full] = NO_PREFIX
            self.prefix_len[full] = 0
            all_slide_at_every_step = self.stride == 1 and len(full) == len(active)
            if all_slide_at_every_step and len(full) > 0.8 * n:  # then nobody would read a cache
                runner.slide_and_recompute(n)
                return 1
            runner.rows.slide(window, self.stride)
            runner.prefill(full, self.length[full] - 1)

        longest = int(self.length[active].max())
        until_full = window + 1 - longest
        until_all_end = int(self.left[active].max())
        steps = min(most, until_full, until_all_end)
        runner.written[active] = np.maximum(
            runner.written[active], self._own_length(active) + steps
        )
        for step in range(steps):
            runner.decode(n, longest + step)
        return steps

    # ---- Postprocessing ----

    def _postprocess(self, runner: ModelRunner, chunk: Chunk | None) -> None:
        # A GPU only queues the steps. So overlap: the device runs the new chunk while the host
        # reads the one before. But a user's function must never see a sample that has ended.
        if runner.backend.policy.reads_late and not self.functions:
            chunk, self.unread = self.unread, chunk
        if chunk:
            self._read(runner, chunk)
        if self.plan.caches_prompt:
            runner.cached_ids = self._cached_ids()

        # If many rows end together, the device should not wait while their successors are made.
        missing = self.plan.batch_size - len(self.waiting)
        self.waiting.extend(islice(self.sequences, min(missing, MADE_AHEAD)))

    def _read(self, runner: ModelRunner, chunk: Chunk) -> None:
        if not self.running:  # the chunk's rows all ended in the one before it
            return
        made = chunk.wait(chores=self.outputs.early_flushes())
        ended = self.outputs.absorb(chunk.seq_ids, made, self.running[0])
        if not ended:
            return
        has_ended = np.zeros(self.outputs.size + 1, bool)  # by seq_id, and lastly for FREE
        has_ended[ended] = True
        rows = np.flatnonzero(has_ended[self.seq_id])
        if len(rows):
            runner.rows.park(rows)
            self.seq_id[rows] = FREE
        if self.unread:  # or the next sequences with these ids would get those rows' tokens
            self.unread.seq_ids[has_ended[self.unread.seq_ids]] = FREE
