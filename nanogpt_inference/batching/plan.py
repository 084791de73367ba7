"""Decide a job's sizes: how many rows it gets, and how many shared prefixes it holds."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nanogpt_inference.backends import memory
from nanogpt_inference.backends.choice import backend_for
from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.batching.request import Request
from nanogpt_inference.model import Decoder
from nanogpt_inference.prefix.finding import (
    Prefix,
    Worth,
    distinct,
    find_prefixes,
    most_at_once,
    saving,
)

# A longer prefix is read at every step, with its parent's part, so it must save as much as that.
WORTH = Worth(least_length=32, parent_cost=1)
LEAST_SHARE = 0.02  # of a job's tokens that sharing must save


class Room(NamedTuple):
    """What a table has room for."""

    rows: int
    tokens: int  # in a row's window
    slots: int  # in a row's own cache
    prefixes: int
    prefix_slots: int
    top_logprobs: int


class Plan(NamedTuple):
    batch_size: int
    window: int  # the most tokens that the model sees
    longest_own: int  # the most tokens that a row has after its prefix
    room: Room

    @property
    def spare_row(self) -> bool:
        """One more row keeps a prompt's cache for its later samples."""
        return self.room.rows > self.batch_size

    def without_sharing(self) -> "Plan":
        room = self.room._replace(slots=self.room.tokens, prefixes=0, prefix_slots=0)
        return self._replace(longest_own=room.tokens, room=room)

    def with_rows(self, rows: int, spare: bool) -> "Plan":
        return self._replace(batch_size=rows, room=self.room._replace(rows=rows + spare))


def shared_prefixes(
    backend: Backend, texts: Sequence[array], copies: int, worth: Worth, work: int
) -> list[Prefix | None]:
    """For each text, its prefix. None has one unless the job, of `work` tokens, gains enough."""
    least = max(backend.traits.least_saving, LEAST_SHARE * work)
    if least < work:
        prefixes = find_prefixes(texts, copies, worth)
        if saving(prefixes, copies) >= least:
            return prefixes
    return [None] * len(texts)


def depth_of(prefixes: set[Prefix]) -> int:
    """How many rows it takes to make the most deeply nested prefix."""
    return max((prefix.depth for prefix in prefixes), default=0)


def _largest(most: int, holds: Callable[[int], bool]) -> int:
    """The largest number up to `most` for which this holds, or 0."""
    if holds(most):
        return most
    return bisect_left(range(1, most), True, key=lambda n: not holds(n))


def plan_job(
    decoder: Decoder, prompts: Sequence[array], lengths: np.ndarray, request: Request, window: int
) -> tuple[Plan, list[Prefix | None]]:
    """The plan, and each prompt's prefix. `lengths` are those of the finished texts."""
    model = decoder.model
    backend = backend_for(decoder)
    copies = request.num_samples
    samples = copies * len(prompts)
    prefixes = shared_prefixes(backend, prompts, copies, WORTH, work=copies * int(lengths.sum()))
    every_prefix = distinct(prefixes)
    prefix_len = np.array([prefix.length if prefix else 0 for prefix in prefixes])
    slides = lengths > window + 1  # such a row leaves its prefix, and holds its whole window
    longest_own = int(np.where(slides, window, lengths - prefix_len).max())

    prefix_slots = memory.capacity_for(model, backend, int(prefix_len.max()))
    prefix_bytes = prefix_slots * memory.slot_bytes(backend)
    free = memory.usable_bytes(decoder)

    def starts_needed(rows: int) -> int:
        """So that no row has to wait for room for its prefix."""
        prompts_at_once = math.ceil(rows / copies)
        most = prompts_at_once + depth_of(every_prefix) - 1
        return min(most_at_once(every_prefix, prompts_at_once), most)

    def fits(rows: int, held: int) -> bool:
        spare = copies > 1 and 1 < rows < samples
        return rows + spare <= memory.rows_that_fit(
            decoder, longest_own, free - held * prefix_bytes
        )

    asked = min(request.batch_size or backend.traits.batch_size, samples)
    rows = _largest(asked, lambda rows: fits(rows, starts_needed(rows)))
    if rows == 0:
        raise ValueError("not even one sample fits in memory: lower `max_new_tokens`")
    if request.batch_size and rows < asked:
        raise ValueError(f"{asked} samples do not fit in memory: lower `batch_size` to {rows}")
    if not request.batch_size and rows > copies:
        rows -= rows % copies  # so that a prompt's samples begin together

    # More prefixes help when a slow sample keeps its own, or when later prompts come back to one.
    held = starts_needed(rows)
    if every_prefix:
        useful = most_at_once(every_prefix, min(rows + 1, 4 * rows // copies + 1))
        extra = min(useful - held, backend.traits.prefix_bytes // prefix_bytes)
        held += _largest(extra, lambda extra: fits(rows, held + extra))

    room = Room(
        rows=rows,
        tokens=memory.capacity_for(model, backend, min(window, int(lengths.max()))),
        slots=memory.capacity_for(model, backend, longest_own),
        prefixes=held,
        prefix_slots=prefix_slots,
        top_logprobs=request.top_logprobs,
    )
    return Plan(rows, window, longest_own, room), prefixes
