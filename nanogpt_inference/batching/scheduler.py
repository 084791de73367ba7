"""Keep every row of the batch busy: samples come and go through a table of rows.

Follow one prompt through. The job makes an `Entry` for each of its samples. When a row is free, the
entry is admitted to it: its tokens and settings go to the device, and all but its last token are
prefilled. If it shares a prefix with other prompts, that part is prefilled only once, in a cache of
prefixes, and the row's own cache holds the rest. From then on it takes the same steps as every other
row, and each step adds a token to it on the device. After a chunk of steps the host reads the new
tokens, and the collector adds them to the sample. At an end token, a stop string or its limit, the
sample ends: its row is parked, and is free for the next entry. The sample then waits until all
before it have ended, and leaves in order. When no entries are left, the remaining rows move to the
front and the batch shrinks.

Every decision goes by counts, never by the clock, so that a job repeats exactly.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from nanogpt_inference.backends.packed import PrefixesOf
from nanogpt_inference.backends.rows import CHUNK
from nanogpt_inference.batching.admission import NO_PREFIX, Arrival, arrival_of, fields_of
from nanogpt_inference.batching.output_processor import Entry, OutputProcessor
from nanogpt_inference.batching.plan import Plan
from nanogpt_inference.batching.request import Request, Sample
from nanogpt_inference.batching.runner import ModelRunner, Wait, runner_of
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder

BUSY_CHUNK = 4  # the most steps between reads while prompts wait for a row
BACKLOG = 64  # samples that may wait for an earlier one, for each row or as if there were 64 rows
ENTRIES_A_TURN = 128  # made ahead; that takes the host less time than a chunk takes the device
FREE = -1  # in place of a seat


class Chunk(NamedTuple):
    """Steps whose tokens the host has not read yet."""

    seats: np.ndarray  # whose they are, for each row
    wait: Wait


class Scheduler:
    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        entries: Iterator[Entry],
        requests: Sequence[Request],
        plan: Plan,
    ) -> None:
        """`requests` are those of all entries."""
        self.decoder = decoder
        self.tokenizer = tokenizer
        self.requests = requests
        self.plan = plan
        self.planned_for = decoder.engine
        self.config = decoder.model.config
        self.stride = requests[0].stride
        self.row_steps = 0  # the steps taken, times the rows in each

        self.entries = entries
        self.upcoming = deque(islice(entries, 1))  # empty only if no entries are left
        self.delayed: deque[Entry] = deque()  # they lost their row, or wait for room for a prefix
        self.waiting: deque[Sample] = deque()  # begun and not yet handed out, in order
        self.collector = OutputProcessor(2 * plan.batch_size, tokenizer, requests)
        self.unread: Chunk | None = None
        self.mark = object()  # shows that the table is still ours
        self.in_spare_row: Arrival | None = None  # whose cache is there

        # For each row, as it will be once the queued steps have run:
        self.seat = np.full(plan.batch_size, FREE)  # in the collector
        self.length = np.zeros(plan.batch_size, np.int64)  # of its window
        self.left = np.zeros(plan.batch_size, np.int64)  # steps until its limit
        self.prefix = np.full(plan.batch_size, NO_PREFIX)  # its row among the held prefixes
        self.prefix_len = np.zeros(plan.batch_size, np.int64)  # that prefix's length

    @property
    def busy(self) -> bool:
        return bool(self.upcoming or self.waiting)

    def turn(self, show_all: bool) -> None:
        """Take one turn with the decoder: admit entries, queue a chunk of steps, and read one.

        Afterwards the first waiting sample is up to date, or with `show_all` every one.
        """
        with self.decoder.claim():
            if self.plan.room.prefixes and self.decoder.engine is not self.planned_for:
                self.plan = self.plan.without_sharing()  # which not every engine can do
                self.mark = object()
            table = runner_of(self.decoder, self.plan.room)
            if table.user is not self.mark:
                self._take_over(table)
            self._admit(table)
            # Where steps are only queued, read late: the device runs the new chunk while the host
            # reads the one before. The very first chunk is read at once.
            read_late = table.backend.runs_ahead and self.row_steps > 0
            earlier = self.unread
            self.unread = self._queue_chunk(table)
            if not read_late:
                earlier, self.unread = self.unread, None
            if earlier:
                self._read(table, earlier, show_all)
        self._make_entries_ahead()

    def ready(self) -> list[Sample]:
        """The samples that can leave, now that all before them have."""
        samples = []
        while self.waiting and self.waiting[0].finish_reason:
            samples.append(self.waiting.popleft())
        return samples

    def overflowed(self) -> Sample | None:
        """The next sample to leave, if its logits were not finite."""
        if self.waiting and self.collector.has_overflowed(self.waiting[0]):
            return self.waiting[0]
        return None

    # ---- Admitting ----

    def _take_over(self, table: ModelRunner) -> None:
        """The table is new, or another job has used it. Rows in progress are admitted again."""
        table.reset(self.decoder, self.mark, self.requests, self.plan)
        self.in_spare_row = None
        self.seat[:] = FREE
        if self.unread:
            self.collector.absorb(self.unread.seats, self.unread.wait(), shown=None)
            self.unread = None
        self.delayed.extend(self.collector.unseat_all())

    def _make_entries_ahead(self) -> None:
        """If many rows end together, the device should not wait while their successors are made."""
        missing = self.plan.batch_size - len(self.upcoming)
        self.upcoming.extend(islice(self.entries, min(missing, ENTRIES_A_TURN)))

    def _next_entries(self) -> Iterator[Entry]:
        while self.delayed:
            yield self.delayed.popleft()
        most_waiting = BACKLOG * max(self.plan.batch_size, 64)
        while self.upcoming and len(self.waiting) < most_waiting:
            entry = self.upcoming.popleft()
            if not self.upcoming:
                self.upcoming.extend(islice(self.entries, 1))
            self.waiting.append(entry.sample)
            if entry.request.max_new_tokens > 0:
                yield entry
            else:
                entry.sample.finish_reason = "length"

    def _arrivals(self, table: ModelRunner, most: int) -> list[Arrival]:
        """The next entries, as far as there are rows for them and room for their prefixes."""
        table.prefixes.unlock(but=self.prefix[(self.seat != FREE) & (self.prefix != NO_PREFIX)])
        prefixes = table.prefixes if self.plan.room.prefixes else None
        arrivals: list[Arrival] = []
        for entry in islice(self._next_entries(), most):
            arrival = arrival_of(entry, prefixes, self.plan.window, self.stride)
            if arrival is None:
                self.delayed.appendleft(entry)
                break
            arrivals.append(arrival)
        return arrivals

    def _admit(self, table: ModelRunner) -> None:
        free = np.flatnonzero(self.seat == FREE)
        arrivals = self._arrivals(table, len(free))
        if not arrivals:
            return
        rows = free[: len(arrivals)]
        ids, ints, floats = fields_of(arrivals, self.tokenizer, self.config.vocab_size)
        self.seat[rows] = self.collector.seat([arrival.entry for arrival in arrivals], ints.left)
        self.length[rows] = ints.length
        self.left[rows] = ints.left
        self.prefix[rows] = ints.prefix
        self.prefix_len[rows] = ints.prefix_len

        if len(sharing := rows[ints.prefix_len > 0]):
            table.fill_starts()
            table.begin_with_starts(sharing, self.prefix[sharing], int(ints.prefix_len.max()))
        table.rows.admit(rows, ids, ints, floats)
        self._prefill_once_each(table, rows, arrivals)

    def _prefill_once_each(
        self, table: ModelRunner, rows: np.ndarray, arrivals: list[Arrival]
    ) -> None:
        """Of equal neighbours, only the first is prefilled. The others copy its own cache.

        If the last prompt has more samples to come, the spare row keeps that for them.
        """
        spare_row = self.plan.batch_size
        source, cached = spare_row, self.in_spare_row
        sources = rows.copy()
        for i, arrival in enumerate(arrivals):
            if not (cached and arrival.has_the_window_of(cached)):
                source, cached = rows[i], arrival
            sources[i] = source

        lengths = (
            self.length[rows] - self.prefix_len[rows] - 1
        )  # the last token is left to the step
        first = sources == rows
        after = PrefixesOf(table.prefixes.cache, self.prefix[rows], self.prefix_len[rows])
        table.fill(rows[first], lengths[first], after.of(first))
        table.copy(sources[~first], rows[~first], lengths[~first])
        more_to_come = self.upcoming and self.upcoming[0].ids == arrivals[-1].entry.ids
        if self.plan.spare_row and more_to_come and source != spare_row:
            table.copy(sources[-1:], np.array([spare_row]), lengths[-1:])
            self.in_spare_row = cached

    # ---- Stepping ----

    def _queue_chunk(self, table: ModelRunner) -> Chunk | None:
        live = int((self.seat != FREE).sum())
        if live == 0:
            return None
        most = min(
            table.backend.steps_between_reads(live),
            BUSY_CHUNK if self.upcoming or self.delayed else CHUNK,
        )
        if self.row_steps == 0:
            most = 1  # to show the first token soon

        n = table.backend.batch_size_for(live, self.plan.batch_size)
        self._move_into_first(table, n)
        if table.backend.reads_order:
            own = np.where(self.seat == FREE, 0, self.length - self.prefix_len)
            table.sort_by(self.prefix[:n], own[:n])
        steps = 0
        while steps < most and len(going := np.flatnonzero((self.seat != FREE) & (self.left > 0))):
            taken = self._take_steps(table, n, going, most - steps)
            self.length[going] += np.minimum(self.left[going], taken)
            self.left[going] -= taken
            steps += taken
        self.row_steps += n * steps

        chunk = Chunk(self.seat[:n].copy(), table.read_later(n, steps))
        self.seat[self.left <= 0] = FREE  # the host knows of a limit without reading
        return chunk

    def _move_into_first(self, table: ModelRunner, n: int) -> None:
        """Rows beyond the first `n` move into free ones there."""
        sources = n + np.flatnonzero(self.seat[n:] != FREE)
        if len(sources) == 0:
            return
        targets = np.flatnonzero(self.seat == FREE)[: len(sources)]
        table.rows.move(sources, targets)
        table.copy(sources, targets, self.length[sources] - self.prefix_len[sources] - 1)
        for field in (self.seat, self.length, self.left, self.prefix, self.prefix_len):
            field[targets] = field[sources]
        self.seat[sources] = FREE

    def _take_steps(self, table: ModelRunner, n: int, going: np.ndarray, most: int) -> int:
        """Queue steps until a window must slide, or `most` are taken. Return how many."""
        window = self.plan.window
        full = going[self.length[going] > window]
        self.length[full] -= self.stride
        self.prefix[full] = NO_PREFIX
        self.prefix_len[full] = 0
        if self.stride == 1 and len(full) == len(going) and len(full) > 0.8 * n:
            table.slide_and_recompute(n)  # these rows will never read the cache again
            return 1
        if len(full):  # every position has moved, so those windows are prefilled again
            table.rows.slide(window, self.stride)
            table.fill(full, self.length[full] - 1)

        longest = int(self.length[going].max())
        steps = min(most, window + 1 - longest, int(self.left[going].max()))
        own = self.length[going] - self.prefix_len[going]
        table.written[going] = np.maximum(table.written[going], own + steps)
        for step in range(steps):
            table.decode(n, longest + step)
        return steps

    # ---- Reading ----

    def _read(self, table: ModelRunner, chunk: Chunk, show_all: bool) -> None:
        if not self.waiting:  # the chunk's rows all ended in the one before it
            return
        shown = None if show_all else self.waiting[0]
        ended = self.collector.absorb(chunk.seats, chunk.wait(), shown)
        if not ended:
            return
        rows = np.flatnonzero(np.isin(self.seat, ended))
        if len(rows):
            table.rows.park(rows)
            self.seat[rows] = FREE
        if self.unread:  # or the seats' next owners would get these rows' tokens
            self.unread.seats[np.isin(self.unread.seats, ended)] = FREE
