"""From entries to the fields that their rows get on the device."""

from itertools import chain

import numpy as np

from nanogpt_inference.batching.collector import Entry
from nanogpt_inference.batching.memory import window_size
from nanogpt_inference.batching.rows import Floats, Ints
from nanogpt_inference.loading.tokenizer import Tokenizer


def window_of(entry: Entry, block_size: int, stride: int) -> list[int]:
    """The tokens that the model sees. An entry that lost its row has made some of them itself."""
    if not entry.sample.tokens:
        return entry.ids
    text = entry.ids + entry.sample.tokens
    return text[-window_size(len(text), block_size, stride) :]


def fields_of(
    entries: list[Entry], windows: list[list[int]], tokenizer: Tokenizer, vocab_size: int
) -> tuple[np.ndarray, Ints, Floats]:
    """The windows end to end, and the rows' fields."""
    requests = [entry.request for entry in entries]
    samplings = [request.sampling for request in requests]
    top_k, top_p = zip(*[sampling.limits(vocab_size) for sampling in samplings], strict=True)
    made = np.array([len(entry.sample.tokens) for entry in entries])
    length = np.array([len(window) for window in windows])
    ids = np.fromiter(chain.from_iterable(windows), np.int64)
    # The device parks a row at the first of the end tokens. The host finds any others.
    end_token = tokenizer.ends[0] if tokenizer.ends else -1

    ints = Ints(
        left=np.array([request.max_new_tokens for request in requests]) - made,
        pos=length - 1,
        last=ids[length.cumsum() - 1],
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
