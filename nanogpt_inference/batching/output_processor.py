"""From chunks of tokens to samples.

The host has about 2 µs for a token. So the collector gathers tokens in arrays, and looks at a
single sample only when that may have ended, or is being shown.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nanogpt_inference.backends.rows import CHUNK
from nanogpt_inference.batching.request import Request, Sample
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.prefix.finding import Prefix

HOLD = 256  # tokens that a seat gathers before its sample gets them


@dataclass(slots=True)
class Entry:
    """A sample, with what is needed to make it."""

    sample: Sample
    request: Request
    ids: array  # of the prompt
    key: int  # decides its first token's random numbers
    prefix: Prefix | None = None


class OutputProcessor:
    """A sample has a seat here until its last token is read, which can outlast its row."""

    def __init__(self, seats: int, tokenizer: Tokenizer, requests: Sequence[Request]) -> None:
        self.tokenizer = tokenizer
        self.may_end = _may_end(tokenizer, requests)
        self.free = list(range(seats))
        self.entries: dict[int, Entry] = {}  # by seat
        self.seat_of: dict[int, int] = {}  # by the id() of a sample
        self.overflowed: set[int] = set()  # the id() of each such sample

        # For each seat: the tokens that its sample has not got yet, and any log-probabilities.
        top = requests[0].top_logprobs
        self.hold = CHUNK if top else HOLD  # top log-probabilities are too many to hold for long
        shape = (seats, self.hold + CHUNK)
        self.held = [np.zeros(shape, np.int32)]
        if requests[0].wants_logprobs:
            self.held.append(np.zeros(shape, np.float32))
        if top:
            self.held += [np.zeros((*shape, top), np.int32), np.zeros((*shape, top), np.float32)]
        self.count = np.zeros(seats, np.int64)  # of those
        self.awaited = np.zeros(seats, np.int64)  # tokens until the sample's limit

    def seat(self, entries: list[Entry], left: np.ndarray) -> np.ndarray:
        seats = [self.free.pop() for _ in entries]
        for seat, entry in zip(seats, entries, strict=True):
            self.entries[seat] = entry
            self.seat_of[id(entry.sample)] = seat
        self.count[seats] = 0
        self.awaited[seats] = left
        return np.array(seats)

    def absorb(self, seats: np.ndarray, chunk: list[np.ndarray], shown: Sample | None) -> list[int]:
        """Take in a chunk, whose rows belong to `seats` or to -1. Return the seats that have ended.

        The sample `shown`, or every sample if that is None, is brought up to date.
        """
        chunk = [part[seats >= 0] for part in chunk]
        seats = seats[seats >= 0]
        tokens = chunk[0]
        steps = tokens.shape[1]
        columns = self.count[seats, None] + np.arange(steps)
        for held, part in zip(self.held, chunk, strict=True):
            held[seats[:, None], columns] = part
        kept = np.minimum(self.awaited[seats], steps)
        self.count[seats] += kept
        self.awaited[seats] -= kept

        if shown is not None:
            due = self.may_end[tokens].any(1)
            due |= self.awaited[seats] == 0
            due |= self.count[seats] >= self.hold
            due |= seats == self.seat_of.get(id(shown), -1)
            seats = seats[due]
        return [seat for seat in seats.tolist() if self.settle(seat)]

    def settle(self, seat: int) -> bool:
        """Hand a seat's tokens to its sample. If that ends it, free the seat and return True."""
        entry = self.entries[seat]
        ids, *logprobs = [held[seat, : self.count[seat]].tolist() for held in self.held]
        self.count[seat] = 0
        broken = -1 in ids
        if broken:
            ids = ids[: ids.index(-1)]
        entry.sample.extend(ids, self.tokenizer, entry.request, *logprobs)
        if not entry.sample.finish_reason:
            if not broken:
                return False
            self.overflowed.add(id(entry.sample))
        self.unseat(seat)
        return True

    def unseat(self, seat: int) -> Entry:
        entry = self.entries.pop(seat)
        del self.seat_of[id(entry.sample)]
        self.free.append(seat)
        return entry

    def unseat_all(self) -> list[Entry]:
        """Bring every sample up to date, and return the entries of those that have not ended."""
        return [self.unseat(seat) for seat in list(self.entries) if not self.settle(seat)]

    def has_overflowed(self, sample: Sample) -> bool:
        return id(sample) in self.overflowed


def _may_end(tokenizer: Tokenizer, requests: Iterable[Request]) -> np.ndarray:
    """For each id, and lastly for -1: can a sample end there? A needless yes does no harm."""
    may_end = np.zeros(len(tokenizer.pieces) + 1, bool)
    may_end[[*tokenizer.ends, -1]] = True
    endings = {stop[-2:] for request in requests for stop in request.stops}
    if endings:
        may_end[_may_complete(tokenizer.pieces, endings)] = True
    return may_end


def _may_complete(pieces: list[bytes], endings: set[bytes]) -> np.ndarray:
    """The ids that hold the last two bytes of a stop string, or begin with its last byte."""
    nothing = 256  # stands before a token's first byte
    ends_a_stop = np.zeros((257, 256), bool)  # by the byte before, and the byte itself
    for ending in endings:
        if len(ending) == 1:
            ends_a_stop[:, ending[0]] = True
        else:
            ends_a_stop[[ending[0], nothing], ending[1]] = True

    data = np.frombuffer(b"".join(pieces), np.uint8)
    lengths = np.fromiter(map(len, pieces), np.int64)
    token_of_byte = np.arange(len(pieces)).repeat(lengths)
    is_first = np.diff(token_of_byte, prepend=-1) > 0
    before = np.where(is_first, nothing, np.roll(data, 1).astype(np.int64))
    return token_of_byte[ends_a_stop[before, data]]
