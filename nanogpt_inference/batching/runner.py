"""The table of rows on the device: their fields, their cache, and the steps that run on them."""

import operator
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends import memory, padding
from nanogpt_inference.backends import sampling as draws
from nanogpt_inference.backends.choice import FusedEngine, backend_for
from nanogpt_inference.backends.interface import Filters
from nanogpt_inference.backends.packed import PrefixesOf, packed, packs, widened
from nanogpt_inference.backends.rows import Rows
from nanogpt_inference.backends.transfers import fetch_later, put
from nanogpt_inference.batching.plan import Plan, Room
from nanogpt_inference.batching.request import Request
from nanogpt_inference.model import GPT, Decoder
from nanogpt_inference.prefix.cache import PrefixCache

Wait = Callable[[], list[np.ndarray]]


class Mode(NamedTuple):
    """What all rows of a job have in common, and so what a graph may freeze."""

    filters: Filters
    window: int
    sharing: bool
    penalty: bool
    bias: bool
    logprobs: bool
    top_logprobs: int


class ModelRunner:
    def __init__(self, decoder: Decoder, room: Room) -> None:
        self.model = decoder.model
        self.room = room
        self.backend = backend_for(decoder)
        self.device = self.backend.device
        self.rows = Rows(room.rows, room.tokens, self.device, room.top_logprobs)
        self.cache = self.backend.cache_spec.zeros(room.rows, room.slots, self.device)
        self.prefixes = PrefixCache(self.backend, room.prefixes, room.prefix_slots)
        self.bias = self.rows.floats.new_zeros(self.model.config.vocab_size)
        self.written = np.zeros(room.rows, np.int64)  # how many slots of each row have been used
        self.view_size = (0, 0)
        self.view = self.rows, self.cache  # the part that the latest step used
        self.user: object = None  # marks the scheduler whose rows these are
        # With a repetition penalty, steps run on a view of the model that has more logits.
        self.shifted_model: GPT | None = None
        self.shifted_backend = self.backend
        self.prepared: set[tuple[int, Mode]] = set()

    def reset(
        self, decoder: Decoder, user: object, requests: Sequence[Request], plan: Plan
    ) -> None:
        """Start afresh, for a job with these requests."""
        self.user = user
        self.plan = plan
        self.prefixes.clear()
        self.view_size = (0, 0)
        self.rows.ints.zero_()
        self.mode = Mode(
            filters=self.backend.filters({request.sampling for request in requests}),
            window=plan.window,
            sharing=plan.room.prefixes > 0,
            penalty=any(request.repetition_penalty != 1 for request in requests),
            bias=bool(requests[0].logit_bias),
            logprobs=requests[0].wants_logprobs,
            top_logprobs=requests[0].top_logprobs,
        )
        if self.mode.bias:
            ids, biases = zip(*requests[0].logit_bias, strict=True)
            self.bias.zero_()
            self.bias[put(np.array(ids), self.device)] = put(
                np.array(biases, np.float32), self.device
            )
        if self.mode.penalty:
            engine = decoder.engine
            for_kernels = isinstance(engine, FusedEngine) and not engine.stands_in_for
            self.shifted_model = draws.with_shift_column(
                self.model, self.shifted_model, for_kernels
            )
            self.shifted_backend = backend_for(decoder, self.shifted_model)
        self.stepper = self.shifted_backend if self.mode.penalty else self.backend
        self._prepare()

    def _prepare(self) -> None:
        """Let the back end compile while the job runs. Once is enough for jobs that are alike."""
        width = self._width(self.plan.longest_own)
        kind_of_job = (width, self.mode)
        if kind_of_job not in self.prepared:
            self.prepared.add(kind_of_job)
            step = partial(self._decode_rows, width=width, mode=self.mode)
            prefixes = self.prefixes.cache if self.mode.sharing else None
            self.stepper.prepare(step, self.plan.batch_size, self.cache, prefixes)

    # ---- The cache ----

    def fill_starts(self) -> None:
        """Cache the prefixes that were newly held."""
        for _, tokens in self.prefixes.passes():
            self.backend.extend(tokens, self.prefixes.cache, wanted=None)

    def begin_with_starts(self, rows: np.ndarray, prefixes: np.ndarray, width: int) -> None:
        """Give these rows their prefixes' tokens, which sliding and the penalty need."""
        target, source = put(np.stack([rows, prefixes]), self.device)
        self.rows.tokens[target, :width] = self.prefixes.tokens[source, :width]

    def fill(self, rows: np.ndarray, lengths: np.ndarray, after: PrefixesOf | None = None) -> None:
        """Cache the first `lengths` tokens that these rows have after their prefixes."""
        self._forget(rows)
        texts = np.flatnonzero(lengths > 0)
        if after:
            texts = texts[after.rows[texts].argsort(kind="stable")]  # so that tiles share a prefix
        for pack in packs(lengths[texts], memory.PREFILL_TOKENS):
            some = texts[pack]
            prefixes = after.of(some) if after else None
            tokens = packed(self._ids, rows[some], lengths[some], self.device, prefixes)
            self.backend.extend(tokens, self.cache, wanted=None)

    def _ids(self, row: Tensor, pos: Tensor) -> Tensor:
        return self.rows.tokens[row, pos]

    def sort_by(self, prefixes: np.ndarray, lengths: np.ndarray) -> None:
        """Tell the device in which order to take the first rows: by prefix, the longest first."""
        self.rows.order[: len(prefixes)] = put(np.lexsort((-lengths, prefixes)), self.device)

    def copy(self, sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> None:
        """Copy the first `lengths` slots of some rows to others."""
        self._forget(targets)
        cache = widened(self.cache)
        pairs = np.stack([sources, targets])[:, lengths > 0]
        lengths = lengths[lengths > 0]
        for group in padding.groups(lengths, padding.scratch_tokens(self.model), self.device):
            source, target = put(pairs[:, group], self.device)
            width = int(lengths[group[0]])
            cache[:, :, target, :, :width] = cache[:, :, source, :, :width]
            self.written[pairs[1, group]] = width

    def _forget(self, rows: np.ndarray) -> None:
        if width := self.written[rows].max(initial=0):
            self.backend.forget(self.cache[:, :, :, :, :width], rows)
        self.written[rows] = 0

    # ---- Steps, each of which adds a token to the first `n` rows ----

    def decode(self, n: int, longest: int) -> None:
        self.stepper.run(self._decode_rows, n, self._width(longest), self.mode)

    def _width(self, longest: int) -> int:
        return min(self.backend.width_for(longest, self.plan.longest_own), self.room.slots)

    def _decode_rows(self, n: int, width: int, mode: Mode) -> None:
        if self.view_size != (n, width):  # a CPU would feel the time of making these at each step
            self.view_size = (n, width)
            self.view = self.rows.first(n), self.cache[:, :, :n, :, :width]
        rows, cache = self.view
        prefixes = self.prefixes.cache if mode.sharing else None
        self._sample(self.stepper.decode(rows, cache, prefixes), rows, mode)

    def slide_and_recompute(self, n: int) -> None:
        """A step with no cache, for when every window is full and slides by one token."""
        self.stepper.run(self._recompute_rows, n, self.mode)

    def _recompute_rows(self, n: int, mode: Mode) -> None:
        rows = self.rows.first(n)
        rows.slide(mode.window, 1)
        parts = []
        for pack in packs(np.full(n, mode.window), memory.PREFILL_TOKENS):
            parts.append(self.stepper.recompute(rows.tokens[pack, : mode.window], rows.pos[pack]))
        self._sample(torch.cat(parts), rows, mode)

    def _sample(self, logits: Tensor, rows: Rows, mode: Mode) -> None:
        if mode.penalty:
            config = self.model.config
            if logits.size(1) != config.vocab_size + draws.SHIFT_COLUMNS:
                raise ValueError("`repetition_penalty` needs logits from the given model's lm_head")
            shift = logits[:, -2:].sum(1, keepdim=True).float()
            logits = logits[:, : config.vocab_size].to(torch.float32, copy=True)
            logits[:, config.unpadded_vocab_size :] = -torch.inf
        adjusted = logits + self.bias if mode.bias else logits
        if mode.penalty:
            adjusted = draws.penalised(adjusted, shift, rows)
        if not mode.logprobs:
            return self.backend.sample(adjusted, rows, mode.filters)

        logprobs = logits.log_softmax(1, torch.float32)  # first, since a sampler may change them
        column = rows.cursor[:, None].clone()
        self.backend.sample(adjusted, rows, mode.filters)
        token = rows.made.gather(1, column).clamp(min=0)
        rows.logprobs.scatter_(1, column, logprobs.gather(1, token))
        if k := mode.top_logprobs:
            top = logprobs.topk(k)
            places = column[:, :, None].expand(-1, 1, k)
            rows.top_ids.scatter_(1, places, top.indices[:, None])
            rows.top_logprobs.scatter_(1, places, top.values[:, None])

    def read_later(self, n: int, steps: int) -> Wait:
        """Queue a copy of the new tokens (n, steps), and of what else `Sample.extend` is to get."""
        wanted = [self.rows.made[:n]]
        if self.mode.logprobs:
            wanted.append(self.rows.logprobs[:n])
        if k := self.mode.top_logprobs:
            wanted += [self.rows.top_ids[:n, :steps, :k], self.rows.top_logprobs[:n, :steps, :k]]
        wait = fetch_later(wanted)
        self.rows.cursor.zero_()
        return lambda: [array[:, :steps] for array in wait()]


def runner_of(decoder: Decoder, room: Room) -> ModelRunner:
    """The decoder's table, if it has this much room, or else a new one."""
    if decoder.table and all(map(operator.ge, decoder.table.room, room)):
        return decoder.table
    began_at = time.perf_counter()
    decoder.release()
    torch.cuda.empty_cache()  # or small tensors would settle in the old cache's place, and pin it
    with torch.inference_mode(False):
        decoder.table = ModelRunner(decoder, room)
    decoder.cache = list(decoder.table.cache)
    decoder.setup_seconds += time.perf_counter() - began_at
    return decoder.table
