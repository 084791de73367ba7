"""Decide a job's sizes: how many rows it gets, and how many prefixes are cached at once."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nanogpt_inference.backends import memory
from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.backends.padding import SCRATCH_BYTES
from nanogpt_inference.backends.policy import PREFILL_TOKENS
from nanogpt_inference.batching.request import Request
from nanogpt_inference.model import GPTConfig
from nanogpt_inference.prefix.cache import Demand
from nanogpt_inference.prefix.finding import Prefix, Worth, shared_prefixes

if TYPE_CHECKING:
    from nanogpt_inference.api import LanguageModel

# A longer prefix is read at every step, with its parent's part, so it must save as much as that.
WORTH = Worth(least_length=32, parent_cost=1)


class Capacity(NamedTuple):
    """Of a `ModelRunner`."""

    rows: int
    tokens: int  # in a row's window
    slots: int  # in a row's own cache
    prefixes: int
    prefix_slots: int
    top_logprobs: int


class JobPlan(NamedTuple):
    batch_size: int
    window: int  # the most tokens that the model sees
    longest_own: int  # the most tokens that a row has after its prefix
    capacity: Capacity
    caches_prompt: bool  # its one row's cache serves the next such job too

    @property
    def spare_row(self) -> bool:
        """One more row keeps a prompt's cache for its later samples."""
        return self.capacity.rows > self.batch_size

    def without_prefixes(self) -> "JobPlan":
        capacity = self.capacity._replace(slots=self.capacity.tokens, prefixes=0, prefix_slots=0)
        return self._replace(longest_own=capacity.tokens, capacity=capacity)

    def with_rows(self, rows: int, spare: bool) -> "JobPlan":
        return self._replace(batch_size=rows, capacity=self.capacity._replace(rows=rows + spare))


def plan_job(
    gpt: "LanguageModel",
    prompts: Sequence[array],
    lengths: np.ndarray,
    request: Request,
    window: int,
) -> tuple[JobPlan, list[Prefix | None]]:
    """The plan, and each prompt's prefix. `lengths` are those of the finished texts."""
    backend = gpt.backend
    config = gpt.net.config
    block_size = config.block_size
    copies = request.num_samples
    samples = copies * len(prompts)
    work = copies * int(lengths.sum())
    prefixes = shared_prefixes(prompts, copies, WORTH, work, backend.policy.least_saving)
    demand = Demand(backend, prefixes, block_size)
    prefix_len = np.array([prefix.length if prefix else 0 for prefix in prefixes])
    slides = lengths > window + 1  # such a row leaves its prefix, and holds its whole window
    longest_own = int(np.where(slides, window, lengths - prefix_len).max())

    def prefixes_for(rows: int) -> int:
        return demand.needed(texts_at_once=math.ceil(rows / copies))

    def bytes_for(rows: int) -> float:
        spare = copies > 1 and rows < samples
        own = bytes_of_rows(backend, config, rows + spare, longest_own)
        return own + prefixes_for(rows) * demand.bytes

    # Take the rows that were asked for, or else as many as fit.
    rows = asked = min(request.batch_size or backend.policy.batch_size, samples)
    if not demand.slots and _fits_the_present_cache(gpt, samples, longest_own):
        free = bytes_for(asked)  # asking the device for its free memory would delay the first token
    else:
        free = usable_bytes(gpt)
    if bytes_for(asked) > free:
        rows = bisect_right(range(1, asked), free, key=bytes_for)
    if rows == 0:
        raise memory.DoesNotFit("not even one sample fits in memory: lower `max_new_tokens`")
    if request.batch_size and rows < asked:
        problem = f"{asked} samples do not fit in memory"
        raise memory.DoesNotFit(f"{problem}: lower `batch_size` to {rows}")
    if not request.batch_size and rows > copies:
        rows -= rows % copies  # so that a prompt's samples begin together

    # What memory is left goes to more prefixes, since a slow sample keeps its own for long.
    span = min(rows + 1, 4 * rows // copies + 1)
    caches_prompt = bool(request.cache_prompt and samples == 1 and backend.cache_spec.layers)
    room = window if caches_prompt else 0  # for the prompt to grow into
    capacity = Capacity(
        rows=rows,
        tokens=backend.policy.slots_for(max(room, min(window, int(lengths.max()))), block_size),
        slots=backend.policy.slots_for(max(room, longest_own), block_size),
        prefixes=demand.with_spare(prefixes_for(rows), span, free - bytes_for(rows)),
        prefix_slots=demand.slots,
        top_logprobs=request.top_logprobs,
    )
    return JobPlan(rows, window, longest_own, capacity, caches_prompt), prefixes


def _fits_the_present_cache(gpt: "LanguageModel", rows: int, slots: int) -> bool:
    if gpt.runner is None:
        return False
    return rows <= gpt.runner.capacity.rows and slots <= gpt.runner.capacity.slots


def usable_bytes(gpt: "LanguageModel") -> float:
    """For a new cache, which would replace the present one."""
    present = gpt.runner.caches if gpt.runner else []
    return 0.9 * memory.free_memory(gpt.backend.device) + sum(cache.nbytes for cache in present)


def bytes_of_rows(backend: Backend, config: GPTConfig, rows: int, length: int) -> int:
    """A cautious estimate for rows of `length` slots, with their prefill and their sampling."""
    tokens = rows * backend.policy.slots_for(length, config.block_size)
    slot_bytes = backend.cache_spec.token_bytes + 8  # with its token's id
    activations = 16 * config.n_embd * backend.dtype.itemsize  # of a token, in one block
    largest_pass = 2 * (PREFILL_TOKENS * activations + SCRATCH_BYTES)
    prefill = min(tokens * (activations + slot_bytes), largest_pass)
    sampling = rows * 32 * config.vocab_size  # the sampler copies the logits
    return tokens * slot_bytes + prefill + sampling
