"""From entries to the fields that their rows get on the device."""

from array import array
from typing import NamedTuple

import numpy as np

from nanogpt_inference.backends.memory import window_size
from nanogpt_inference.backends.rows import Floats, Ints
from nanogpt_inference.batching.output_processor import Entry
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.prefix.cache import PrefixCache

NO_PREFIX = -1


class Arrival(NamedTuple):
    """An entry on its way to a row."""

    entry: Entry
    prefix: int  # its row among the held prefixes
    prefix_len: int  # that prefix's length
    own: array  # the rest of its window

    def has_the_window_of(self, other: "Arrival") -> bool:
        if self.own != other.own or self.prefix_len != other.prefix_len:
            return False
        return self.prefix_len == 0 or self.entry.prefix is other.entry.prefix


def arrival_of(
    entry: Entry, prefixes: PrefixCache | None, window: int, stride: int
) -> Arrival | None:
    """None if there is no room for its prefix."""
    text = entry.ids
    if entry.sample.tokens:  # it has lost a row before
        text = text + array("i", entry.sample.tokens)
    if len(text) > window:
        return Arrival(entry, NO_PREFIX, 0, text[-window_size(len(text), window, stride) :])
    if entry.prefix is None or prefixes is None:
        return Arrival(entry, NO_PREFIX, 0, text)
    row = prefixes.lock(entry.prefix, entry.sample.prompt_index)
    if row is None:
        return None
    return Arrival(entry, row, entry.prefix.length, text[entry.prefix.length :])


def fields_of(
    arrivals: list[Arrival], tokenizer: Tokenizer, vocab_size: int
) -> tuple[np.ndarray, Ints, Floats]:
    """Their own tokens end to end, and the rows' fields."""
    entries, prefixes, prefix_len, owns = zip(*arrivals, strict=True)
    requests = [entry.request for entry in entries]
    samplings = [request.sampling for request in requests]
    top_k, top_p = zip(*[sampling.limits(vocab_size) for sampling in samplings], strict=True)
    made = np.array([len(entry.sample.tokens) for entry in entries])
    own_length = np.array([len(own) for own in owns])
    length = own_length + prefix_len
    ids = np.frombuffer(b"".join(owns), np.int32)
    # The device parks a row at the first of the end tokens. The host finds any others.
    end_token = tokenizer.ends[0] if tokenizer.ends else -1

    ints = Ints(
        left=np.array([request.max_new_tokens for request in requests]) - made,
        pos=length - 1,
        last=ids[own_length.cumsum() - 1],
        prefix_len=np.array(prefix_len),
        prefix=np.array(prefixes),
        length=length,
        key=np.array([entry.key for entry in entries]) + made,
        top_k=np.array(top_k),
        end=np.where([request.stop_at_eot for request in requests], end_token, -1),
        cursor=np.zeros_like(length),
    )
    floats = Floats(
        temperature=[0 if sampling.greedy else sampling.temperature for sampling in samplings],
        top_p=top_p,
        penalty=[request.repetition_penalty for request in requests],
    )
    return ids, ints, floats
