"""From chunks of tokens to samples. It works on arrays, and on a single row only when that may have ended."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nanogpt_inference.batching.request import Request, Sample
from nanogpt_inference.batching.rows import CHUNK
from nanogpt_inference.loading.tokenizer import Tokenizer

HOLD = 256  # tokens that a seat gathers before its sample gets them


@dataclass(slots=True)
class Entry:
    """A sample, with what is needed to make it."""

    sample: Sample
    request: Request
    ids: list[int]  # of the prompt
    key: int  # of its first token's random numbers


class Collector:
    """A row has a seat here until its last token is read, which can be after its slot has a new owner."""

    def __init__(
        self, seats: int, tokenizer: Tokenizer, requests: Iterable[Request], logprobs: bool
    ) -> None:
        self.tokenizer, self.entries, self.free = tokenizer, dict[int, Entry](), list(range(seats))
        self.held = [
            np.zeros((seats, HOLD + CHUNK), kind) for kind in (np.int32, np.float32)[: 1 + logprobs]
        ]
        self.count = np.zeros(seats, np.int64)  # of what is held
        self.awaited = np.zeros(seats, np.int64)  # tokens until the row's limit
        self.seats: dict[int, int] = {}  # by the id() of their samples
        self.overflowed: set[int] = set()  # likewise
        self.may_end = _may_end(tokenizer, requests)

    def seat(self, entries: list[Entry], left: np.ndarray) -> np.ndarray:
        seats = [self.free.pop() for _ in entries]
        self.entries.update(zip(seats, entries, strict=True))
        self.seats.update(zip([id(entry.sample) for entry in entries], seats, strict=True))
        self.count[seats], self.awaited[seats] = 0, left
        return np.array(seats)

    def absorb(self, seats: np.ndarray, chunk: list[np.ndarray], shown: Sample | None) -> list[int]:
        """Take in a chunk, whose rows belong to `seats` (or -1), and return the seats that have ended.

        The sample `shown`, or every sample if that is None, is brought up to date.
        """
        seats, chunk = seats[seats >= 0], [part[seats >= 0] for part in chunk]
        steps = chunk[0].shape[1]
        for held, part in zip(self.held, chunk, strict=True):
            held[seats[:, None], self.count[seats, None] + np.arange(steps)] = part
        kept = np.minimum(self.awaited[seats], steps)
        self.count[seats] += kept
        self.awaited[seats] -= kept
        due = (
            self.may_end[chunk[0]].any(1) | (self.awaited[seats] == 0) | (self.count[seats] >= HOLD)
        )
        due |= True if shown is None else seats == self.seats.get(id(shown), -1)
        return [seat for seat in seats[due].tolist() if self.settle(seat)]

    def settle(self, seat: int) -> bool:
        """Hand a seat's tokens to its sample. If that ends it, the seat is free again."""
        entry = self.entries[seat]
        ids, *logprobs = [held[seat, : self.count[seat]].tolist() for held in self.held]
        self.count[seat] = 0
        broken = -1 in ids
        entry.sample.extend(
            ids[: ids.index(-1)] if broken else ids, self.tokenizer, entry.request, *logprobs
        )
        if broken and not entry.sample.finish_reason:
            self.overflowed.add(id(entry.sample))
        elif not entry.sample.finish_reason:
            return False
        self.unseat(seat)
        return True

    def unseat(self, seat: int) -> Entry:
        entry = self.entries.pop(seat)
        del self.seats[id(entry.sample)]
        self.free.append(seat)
        return entry


def _may_end(tokenizer: Tokenizer, requests: Iterable[Request]) -> np.ndarray:
    """For each id, and lastly for -1: can a sample end there? A few needless yeses do no harm.

    A token completes a stop string only if it holds the last two bytes, or begins with the last one.
    """
    may_end = np.zeros(len(tokenizer.pieces) + 1, bool)
    may_end[[*tokenizer.ends, -1]] = True
    if stops := {stop[-2:] for request in requests for stop in request.stops}:
        pairs = np.zeros((257, 256), bool)  # 256 stands before a token's first byte
        for stop in stops:
            pairs[[stop[0], 256] if len(stop) == 2 else slice(None), stop[-1]] = True
        data = np.frombuffer(b"".join(tokenizer.pieces), np.uint8)
        owner = np.arange(len(tokenizer.pieces)).repeat(
            np.fromiter(map(len, tokenizer.pieces), np.int64)
        )
        before = np.where(np.diff(owner, prepend=-1) > 0, 256, np.roll(data, 1).astype(np.int64))
        may_end[owner[pairs[before, data]]] = True
    return may_end
