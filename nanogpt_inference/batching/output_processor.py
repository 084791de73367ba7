"""From chunks of tokens to samples.

The host has about 2 µs for a token. So tokens gather in arrays, and a single sample is looked at
only when it may have ended, or is being shown.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from nanogpt_inference.backends.rows import CHUNK
from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.sequence import Sequence
from nanogpt_inference.json_rows import as_pairs
from nanogpt_inference.loading.tokenizer import Tokenizer

BUFFER = 256  # tokens that gather for a sample before it gets them
FREE = -1  # in place of a sequence's id


class OutputProcessor:
    """A sequence has an id here until its last token is read, which can outlast its row."""

    def __init__(self, size: int, tokenizer: Tokenizer, requests: list[Request]) -> None:
        self.size = size
        self.tokenizer = tokenizer
        self.may_end = _may_end(tokenizer, requests)
        self.free_ids = list(range(size))
        self.sequences: dict[int, Sequence] = {}  # by seq_id
        self.seq_id_of: dict[int, int] = {}  # by the id() of a sample
        self.overflowed: set[int] = set()  # the id() of each such sample

        # By seq_id: the tokens that its sample has not got yet, and any log-probabilities.
        shape = (size, BUFFER + CHUNK)
        self.buffers: list[np.ndarray] = [np.zeros(shape, np.int32)]
        if requests[0].wants_logprobs:
            self.buffers.append(np.zeros(shape, np.float32))
        if requests[0].top_logprobs:
            self.buffers.append(np.empty(shape, object))  # each token's list of pairs
        self.count = np.zeros(size, np.int64)  # of those tokens
        self.left = np.zeros(size, np.int64)  # tokens until the sample's limit

    def add(self, sequences: list[Sequence], left: np.ndarray) -> np.ndarray:
        """Returns their ids."""
        seq_ids = [self.free_ids.pop() for _ in sequences]
        for seq_id, sequence in zip(seq_ids, sequences, strict=True):
            self.sequences[seq_id] = sequence
            self.seq_id_of[id(sequence.sample)] = seq_id
        self.count[seq_ids] = 0
        self.left[seq_ids] = left
        return np.array(seq_ids)

    def absorb(self, seq_ids: np.ndarray, chunk: list[np.ndarray], shown: Sample) -> list[int]:
        """Take in a chunk, whose rows belong to these sequences. Return those that have ended.

        The sample `shown` is brought up to date.
        """
        chunk = [part[seq_ids != FREE] for part in chunk]
        seq_ids = seq_ids[seq_ids != FREE]
        tokens = chunk[0]
        steps = tokens.shape[1]
        if len(chunk) > 2:
            chunk[2:] = [_pairs_of_each_token(*chunk[2:])]
        columns = self.count[seq_ids, None] + np.arange(steps)
        for buffer, part in zip(self.buffers, chunk, strict=True):
            buffer[seq_ids[:, None], columns] = part
        kept = np.minimum(self.left[seq_ids], steps)
        self.count[seq_ids] += kept
        self.left[seq_ids] -= kept

        due = self.may_end[tokens].any(1)
        due |= self.left[seq_ids] == 0
        due |= self.count[seq_ids] >= BUFFER
        due |= seq_ids == self.seq_id_of.get(id(shown), FREE)
        return [seq_id for seq_id in seq_ids[due].tolist() if self._flush(seq_id)]

    def early_flushes(self) -> Iterator[Callable[[], bool]]:
        """Work for a host that would only wait, so that few tokens are left when a sample ends.

        None of it ends a sample. So no result and no decision depends on how much gets done.
        """
        is_due = self.count > self.left  # more tokens wait than are still to come
        for seq_id in np.flatnonzero(is_due).tolist():
            yield partial(self._flush, seq_id)

    def _flush(self, seq_id: int) -> bool:
        """Hand a sequence's tokens to its sample. If that ends it, remove it and return True."""
        sequence = self.sequences[seq_id]
        sample = sequence.sample
        count = self.count[seq_id]
        ids, *logprobs = [buffer[seq_id, :count].tolist() for buffer in self.buffers]
        self.count[seq_id] = 0
        broken = -1 in ids
        if broken:
            ids = ids[: ids.index(-1)]
        sample.extend(ids, self.tokenizer, sequence.request, *logprobs)
        if not sample.finish_reason:
            if not broken:
                return False
            self.overflowed.add(id(sample))
        self._remove(seq_id)
        return True

    def _remove(self, seq_id: int) -> Sequence:
        sequence = self.sequences.pop(seq_id)
        del self.seq_id_of[id(sequence.sample)]
        self.free_ids.append(seq_id)
        return sequence

    def remove_all(self) -> list[Sequence]:
        """Bring every sample up to date, and return the sequences that have not ended."""
        return [self._remove(seq_id) for seq_id in list(self.sequences) if not self._flush(seq_id)]

    def has_overflowed(self, sample: Sample) -> bool:
        return id(sample) in self.overflowed


def _pairs_of_each_token(top_ids: np.ndarray, top_logprobs: np.ndarray) -> np.ndarray:
    """From arrays (rows, steps, top) to one of lists (rows, steps)."""
    rows, steps, top = top_ids.shape
    pairs = as_pairs(top_ids.reshape(-1, top), top_logprobs.reshape(-1, top))
    return np.fromiter(pairs, object).reshape(rows, steps)


def _may_end(tokenizer: Tokenizer, requests: list[Request]) -> np.ndarray:
    """For each id, and lastly for -1: can a sample end there? A needless yes does no harm."""
    may_end = np.zeros(len(tokenizer.pieces) + 1, bool)
    may_end[-1] = True
    may_end[[token for request in requests for token in request.end_tokens(tokenizer)]] = True
    endings = {stop[-2:] for request in requests for stop in request.stops}
    if endings:
        may_end[_may_complete(tokenizer, endings)] = True
    return may_end


def _may_complete(tokenizer: Tokenizer, endings: set[bytes]) -> np.ndarray:
    """The ids that hold the last two bytes of a stop string, or begin with its last byte."""
    nothing = 256  # stands before a token's first byte
    ends_a_stop = np.zeros((257, 256), bool)  # by the byte before, and the byte itself
    for ending in endings:
        if len(ending) == 1:
            ends_a_stop[:, ending[0]] = True
        else:
            ends_a_stop[[ending[0], nothing], ending[1]] = True

    data = tokenizer.piece_bytes
    token_of_byte = np.arange(len(tokenizer.pieces)).repeat(tokenizer.piece_lengths)
    is_first = np.diff(token_of_byte, prepend=-1) > 0
    before = np.where(is_first, nothing, np.roll(data, 1).astype(np.int64))
    return token_of_byte[ends_a_stop[before, data]]
