"""A sample that is being made, and the fields that its row gets on the device."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanogpt_inference.backends.rows import Floats, Ints, values_of
from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.seeds import Keys
from nanogpt_inference.common import round_up
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Sampling
from nanogpt_inference.prefix.cache import NO_PREFIX, PrefixCache
from nanogpt_inference.prefix.finding import Prefix


def window_size(length: Any, block_size: int, stride: int) -> Any:
    """How many of its last tokens a text shows the model, for an int or an array of lengths.

    With block_size 8 and stride 3, lengths 7, 8, 9, 10, 11, 12 give 7, 8, 6, 7, 8, 6.
    """
    dropped = round_up(length - block_size, stride)
    return length - (length > block_size) * dropped


@dataclass(slots=True)
class Sequence:
    prompt_index: int
    sample_index: int
    new_sample: Callable[[int, int], Sample]
    request: Request
    ids: array  # of the prompt
    keys: Keys  # the job's
    prefix: Prefix | None = None
    cropped: tuple[int, ...] = ()  # off the prompt's start, if a `logits_processor` will want them
    # Its window, as `place` divides it when it gets a row:
    prefix_row: int = NO_PREFIX
    prefix_len: int = 0
    dropped: tuple[int, ...] = ()  # the ids before the window
    own: Any = None  # the ids after the prefix
    _sample: Sample | None = None

    @property
    def sample(self) -> Sample:
        """It is made when first needed, by which time the device is busy with the prefill."""
        if self._sample is None:
            self._sample = self.new_sample(self.prompt_index, self.sample_index)
        return self._sample

    @property
    def text(self) -> array:
        """The prompt's ids, and those that were made so far."""
        return self.ids + array("i", self._sample.tokens) if self._sample else self.ids

    @property
    def key(self) -> int:
        """Of the random number generator, for its first token. Each step adds one."""
        return self.keys.key(self.prompt_index, self.sample_index)

    def start_again(self) -> None:
        """Drop what was made so far. The sample stays the same object, as others hold it."""
        vars(self.sample).update(vars(self.new_sample(self.prompt_index, self.sample_index)))

    def place(self, prefixes: PrefixCache | None, window: int, stride: int) -> bool:
        """Divide its window between its prefix and its row. False if the prefix finds no room."""
        text = self.text
        self.prefix_row, self.prefix_len = NO_PREFIX, 0
        self.dropped = self.cropped
        if len(text) > window:  # it has slid, which moved the prefix's positions
            size = window_size(len(text), window, stride)
            self.dropped += tuple(text[:-size])
            text = text[-size:]
        elif self.prefix and prefixes:
            row = prefixes.lock(self.prefix, self.prompt_index)
            if row is None:
                return False
            self.prefix_row, self.prefix_len = row, self.prefix.length
        self.own = text[self.prefix_len :]
        return True

    def has_the_window_of(self, other: "Sequence") -> bool:
        if self.own != other.own or self.prefix_len != other.prefix_len:
            return False
        return self.prefix_len == 0 or self.prefix is other.prefix


def fields_of(
    sequences: list[Sequence], tokenizer: Tokenizer, samplings: dict[Sampling, int], parks: bool
) -> tuple[np.ndarray, Ints, Floats]:
    """Their own tokens end to end, and their rows' fields. `samplings` numbers the job's."""
    requests = [s.request for s in sequences]
    different = {id(request): request for request in requests}  # most jobs have only one
    settings = {}
    for key, request in different.items():
        # The device parks a row at the first of the end tokens. The host finds any others.
        end_tokens = request.end_tokens(tokenizer) if parks else ()
        end = next(iter(end_tokens), -1)
        settings[key] = *values_of(request.sampling), samplings[request.sampling], end
    of_rows = [settings[id(request)] for request in requests]
    temperature, top_k, top_p, sampling, ends = zip(*of_rows, strict=True)
    made = np.array([len(s.sample.tokens) for s in sequences])
    prefix_len = np.array([s.prefix_len for s in sequences])
    own_length = np.array([len(s.own) for s in sequences])
    ids = np.frombuffer(b"".join([s.own for s in sequences]), np.int32)

    ints = Ints(
        left=np.array([request.max_new_tokens for request in requests]) - made,
        pos=prefix_len + own_length - 1,
        last=ids[own_length.cumsum() - 1],
        prefix_len=prefix_len,
        prefix_row=np.array([s.prefix_row for s in sequences]),
        length=prefix_len + own_length,
        key=np.array([s.key for s in sequences]) + made,
        top_k=np.array(top_k),
        end=np.array(ends),
        cursor=np.zeros_like(made),
        sampling=np.array(sampling),
        is_new=np.ones_like(made),
    )
    return ids, ints, Floats(temperature, top_p, [r.repetition_penalty for r in requests])
