"""Keep every row busy: samples come and go through a table of slots.

Each turn admits prompts to the free slots, shrinks the batch if it can, queues a chunk of steps, and reads
the chunk before it. Every decision goes by counts, never by the clock, so that a job repeats exactly.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from nanogpt_inference.batching.collector import Collector, Entry
from nanogpt_inference.batching.memory import window_size
from nanogpt_inference.batching.request import Request, Sample
from nanogpt_inference.batching.rows import CHUNK
from nanogpt_inference.batching.table import Mode, Table, Wait, table_of
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder

BUSY_CHUNK = 4  # steps between reads while prompts wait for a slot
GRAPH_SIZES = (1, 8, 32, 64, 128, 256, 512, 768, 1024, 2048, 4096, 8192)  # that a batch shrinks to
BACKLOG = 64  # times the slots, and at least 4,096: samples that may wait for an earlier one to end


class Scheduler:
    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        entries: Iterator[Entry],
        requests: Sequence[Request],
        slots: int,
        length: int,
        spare: bool,
    ) -> None:
        """`requests` are those of all entries. A `spare` slot keeps a prompt for its later samples."""
        self.decoder, self.tokenizer, self.pending = decoder, tokenizer, entries
        self.slots, self.length, self.spare, self.stride = slots, length, spare, requests[0].stride
        self.block, self.vocab_size = (
            decoder.model.config.block_size,
            decoder.model.config.vocab_size,
        )
        self.mode = _mode(requests, self.vocab_size)
        self.collector = Collector(2 * slots, tokenizer, requests, self.mode.logprobs)
        self.waiting: deque[Sample] = deque()  # begun and not yet handed out, in order
        self.again: deque[Entry] = deque()  # those that lost their slot
        self.upcoming = next(entries, None)
        self.token, self.in_spare = object(), list[int]()
        # For each slot, as they will be once the queued steps have run:
        self.seat = np.full(slots, -1)  # in the collector; -1 if the slot is free
        self.size = np.zeros(slots, np.int64)  # of the window
        self.left = np.zeros(slots, np.int64)  # steps until the row's limit
        self.unread: tuple[np.ndarray, Wait] | None = None
        self.row_steps = 0

    def turn(self, show_all: bool) -> None:
        """Afterwards the first waiting sample is up to date, or with `show_all` every one."""
        with self.decoder.claim():
            table = table_of(self.decoder, self.slots + self.spare, self.length)
            if table.user is not self.token:
                self._take_over(table)
            self._admit(table)
            late, self.unread = self.unread, None
            if live := int((self.seat >= 0).sum()):
                # Else the device runs ahead.
                at_once = self.row_steps == 0 or not self.decoder.engine.graphs
                most = 1 if at_once else BUSY_CHUNK if self.upcoming or live > 128 else CHUNK
                n = self._shrink(table, live)
                steps = self._steps(table, n, most)
                self.unread = self.seat[:n].copy(), table.read_later(n, steps, self.mode)
                # The limit needs no reading: these slots are free already.
                self.seat[self.left <= 0] = -1
                if at_once:
                    late, self.unread = self.unread, None
            if late:
                self._read(table, *late, show_all)

    def _take_over(self, table: Table) -> None:
        """The table is new, or another job has used it: every row in progress must be admitted again."""
        table.reset(self.token, self.mode, self.length)
        self.in_spare = []
        self.seat[:] = -1
        if self.unread:
            self.collector.absorb(self.unread[0], self.unread[1](), None)
        for seat in list(self.collector.entries):
            if not self.collector.settle(seat):
                self.again.append(self.collector.unseat(seat))
        self.unread = None

    def _next_entries(self) -> Iterator[Entry]:
        while self.again:
            yield self.again.popleft()
        while self.upcoming and len(self.waiting) < max(BACKLOG * self.slots, 64 * BACKLOG):
            entry, self.upcoming = self.upcoming, next(self.pending, None)
            self.waiting.append(entry.sample)
            if entry.request.max_new_tokens:
                yield entry
            else:
                entry.sample.finish_reason = "length"

    def _admit(self, table: Table) -> None:
        free = np.flatnonzero(self.seat < 0)
        if not (entries := list(islice(self._next_entries(), len(free)))):
            return
        slots, windows, whole, real = free[: len(entries)], [], [], []
        for entry in entries:
            request, made, window = entry.request, entry.sample.tokens, entry.ids
            if made:
                window = (window + made)[
                    -window_size(len(window) + len(made), self.block, self.stride) :
                ]
            k, p = request.sampling.limits(self.vocab_size)
            end = self.tokenizer.ends[0] if request.stop_at_eot and self.tokenizer.ends else -1
            windows.append(window)
            whole.append((request.max_new_tokens - len(made), entry.key + len(made), k, end))
            real.append(
                (
                    0 if request.sampling.greedy else request.sampling.temperature,
                    p,
                    request.repetition_penalty,
                )
            )
        lengths, fields = np.fromiter(map(len, windows), np.int64), np.array(whole, np.int64).T
        table.rows.admit(
            slots,
            lengths,
            np.fromiter(chain.from_iterable(windows), np.int64),
            fields,
            np.array(real, np.float32).T,
        )
        self.seat[slots] = self.collector.seat(entries, fields[0])
        self.size[slots], self.left[slots] = lengths, fields[0]
        if self.decoder.engine.cache:
            self._prefill_once_each(table, slots, windows, lengths - 1)

    def _prefill_once_each(
        self, table: Table, slots: np.ndarray, windows: list[list[int]], lengths: np.ndarray
    ) -> None:
        """Of equal windows in a row, only the first runs. The others copy its cache, or the spare slot's."""
        sources, source, before = slots.copy(), self.slots, self.in_spare
        for i, window in enumerate(windows):
            source = source if window == before else slots[i]
            sources[i], before = source, window
        own = sources == slots
        table.fill(self.decoder, slots[own], lengths[own])
        table.copy(sources[~own], slots[~own], lengths[~own])
        if self.spare and self.upcoming and self.upcoming.ids == before and source != self.slots:
            table.copy(sources[-1:], np.array([self.slots]), lengths[-1:])
            self.in_spare = before

    def _shrink(self, table: Table, live: int) -> int:
        """The size of the batch. Rows beyond it move into its free slots."""
        engine, n = self.decoder.engine, live
        if engine.whole_cache and not table.packed:  # torch.compile would start again for each size
            n = self.slots
        elif engine.graphs:  # each size costs a capture, which a small job would not win back
            n = min(
                [self.slots] + [size for size in GRAPH_SIZES if size >= live and self.slots > 16]
            )
        sources = n + np.flatnonzero(self.seat[n:] >= 0)
        if len(sources):
            targets = np.flatnonzero(self.seat < 0)[: len(sources)]
            table.rows.move(sources, targets)
            if engine.cache:
                table.copy(sources, targets, self.size[sources] - 1)
            for array in (self.seat, self.size, self.left):
                array[targets] = array[sources]
            self.seat[sources] = -1
        return n

    def _steps(self, table: Table, n: int, most: int) -> int:
        """Queue up to `most` steps, and return how many."""
        decoder, steps = self.decoder, 0
        while steps < most and len(live := np.flatnonzero((self.seat >= 0) & (self.left > 0))):
            full, run = live[self.size[live] > self.block], 1
            self.size[full] -= self.stride
            if decoder.engine.cache and self.stride == 1 and len(full) == len(live) > 0.8 * n:
                # These rows will never read the cache again.
                table.recompute_full(decoder, n, self.mode)
            else:
                if len(full):  # every position has moved, so the window is admitted again
                    table.rows.slide(self.block, self.stride)
                if len(full) and decoder.engine.cache:
                    table.fill(decoder, full, self.size[full] - 1)
                widest = int(self.size[live].max())
                if decoder.engine.cache:
                    run = min(most - steps, self.block + 1 - widest, int(self.left[live].max()))
                    table.reach[live] = np.maximum(table.reach[live], self.size[live] + run)
                    for step in range(run):
                        table.decode(decoder, n, widest + step, self.mode)
                else:
                    table.recompute(n, live, self.size[live], self.mode)
            steps += run
            self.size[live] += np.minimum(self.left[live], run)
            self.left[live] -= run
        self.row_steps += n * steps
        return steps

    def _read(self, table: Table, seats: np.ndarray, wait: Wait, show_all: bool) -> None:
        if not self.waiting:  # the chunk's rows all ended in the one before it
            return
        if ended := self.collector.absorb(seats, wait(), None if show_all else self.waiting[0]):
            slots = np.flatnonzero(np.isin(self.seat, ended))
            if len(slots):
                table.rows.park(slots)
            self.seat[slots] = -1
            if self.unread:  # or the seats' next owners would get these rows' tokens
                self.unread[0][np.isin(self.unread[0], ended)] = -1

    def ready(self) -> list[Sample]:
        """The samples that can leave, now that all before them have."""
        samples = []
        while self.waiting and self.waiting[0].finish_reason:
            samples.append(self.waiting.popleft())
        return samples

    def overflowed(self) -> Sample | None:
        """The next sample to leave, if its logits were not finite."""
        return (
            self.waiting[0]
            if self.waiting and id(self.waiting[0]) in self.collector.overflowed
            else None
        )


def _mode(requests: Sequence[Request], vocab_size: int) -> Mode:
    samplings = {request.sampling for request in requests}
    limits = [sampling.limits(vocab_size) for sampling in samplings if not sampling.greedy]
    return Mode(
        sampling=requests[0].sampling if len(samplings) == 1 else None,
        ranks=max([k for k, p in limits if k < vocab_size or p < 1], default=0),
        penalty=any(request.repetition_penalty != 1 for request in requests),
        logprobs=bool(requests[0].logprobs),
    )
