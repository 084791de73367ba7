"""The table of slots on the device: their rows and cache, and the steps that run on them.

An engine's parts may carry faster forms as attributes, as the fused engine's do: `prefill.packed`,
`sampler.per_row` and `decode.compile_together`. Any other engine runs through its three plain functions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.batching import draws, memory, passes
from nanogpt_inference.batching.rows import Rows, spread
from nanogpt_inference.model import GPT, Batch, Decoder, Sampling

# One graph for each.
PACKED_SIZES = (64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288)
Wait = Callable[[], list[np.ndarray]]


class Mode(NamedTuple):
    """What all rows of a job have in common, and so what a graph may freeze."""

    sampling: Sampling | None  # if it is the same for all
    ranks: int  # how many of the best logits top-k and top-p need
    penalty: bool
    logprobs: bool


class Table:
    def __init__(self, decoder: Decoder, slots: int, capacity: int) -> None:
        self.model, self.engine, self.device = decoder.model, decoder.engine, decoder.device
        self.slots, self.capacity, c = slots, capacity, decoder.model.config
        self.packed = getattr(self.engine.prefill, "packed", None)
        self.per_row = getattr(self.engine.sampler, "per_row", None)
        self.fused = bool(self.packed and self.per_row) and hasattr(
            self.engine.decode, "compile_together"
        )
        self.rows = Rows(slots, capacity, self.device)
        shape = (c.n_layer * self.engine.cache, 2, slots, c.n_head, capacity, c.n_embd // c.n_head)
        self.kv = self.model.lm_head.weight.new_zeros(shape)
        self.reach = np.zeros(slots, np.int64)  # how far each slot's cache has been written
        # Of packed tokens.
        self.places = self.rows.tokens.new_zeros(2, max(memory.PREFILL_TOKENS, capacity))
        self.scratch_tokens = memory.scratch_tokens(self.model)
        self.shifted: GPT | None = None
        self.user: object = None  # the scheduler whose rows these are

    def reset(self, user: object, mode: Mode, length: int) -> None:
        """Start afresh, for texts of up to `length` tokens."""
        # Attention picks its tiles by the cache that it is shown, so that should not depend on earlier jobs.
        self.user, self.whole_width = (
            user,
            min(self.capacity, 256) if length <= 256 else self.capacity,
        )
        self.rows.whole.zero_()
        if mode.penalty:
            self.shifted = draws.with_shift_column(self.model, self.shifted)

    def fill(self, decoder: Decoder, slots: np.ndarray, lengths: np.ndarray) -> None:
        """Cache the first `lengths` tokens of these slots. A window's last is left to the decode step."""
        self._wipe(slots)
        slots, lengths = slots[lengths > 0], lengths[lengths > 0]
        if self.packed:
            for pack in passes.packs(lengths, memory.PREFILL_TOKENS):
                places = np.stack(spread(slots[pack], lengths[pack]))
                sizes = [size for size in PACKED_SIZES if size >= places.shape[1]]
                size = min([*sizes, self.places.size(1)]) if self.engine.graphs else places.shape[1]
                padding = np.tile([[-1], [0]], size - places.shape[1])
                self.places[:, :size] = self.rows.put(np.concatenate([places, padding], axis=1))
                self._run(decoder, self._fill_packed, size)
            return

        def run(group: np.ndarray, width: int) -> Tensor:
            at, pos = self.rows.put(np.stack([slots[group], lengths[group] - 1]))
            kv = self.kv.new_empty(
                len(self.kv), 2, len(group), self.kv.size(3), width, self.kv.size(5)
            )
            logits = self.engine.prefill(self.model, self.rows.tokens[at, :width], pos, list(kv))
            padding = torch.arange(width, device=self.device) > pos[:, None]
            self.kv[:, :, at, :, :width] = kv.masked_fill_(padding[:, None, :, None], 0)
            return logits

        passes.in_groups(lengths, self.scratch_tokens, self.device, run)

    def _fill_packed(self, size: int) -> None:
        slot, pos = self.places[:, :size]
        self.packed(self.model, self.rows.tokens[slot, pos], slot, pos, list(self.kv))  # type: ignore[misc]

    def copy(self, sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> None:
        """Copy the start of some slots' caches to others."""
        self._wipe(targets)
        # Wider elements copy faster.
        kv = self.kv.view(torch.int64) if self.kv.size(5) % 4 == 0 else self.kv
        sources, targets, lengths = sources[lengths > 0], targets[lengths > 0], lengths[lengths > 0]
        for group in passes.groups(lengths, self.scratch_tokens, self.device):
            source, target = self.rows.put(np.stack([sources[group], targets[group]]))
            width = int(lengths[group[0]])
            kv[:, :, target, :, :width] = kv[:, :, source, :, :width]
            self.reach[targets[group]] = width

    def _wipe(self, slots: np.ndarray) -> None:
        """Masked attention reads past a row's end, where an earlier owner may have left a NaN."""
        if not self.fused and (reach := self.reach[slots].max(initial=0)):
            self.kv[:, :, :, :, :reach].index_fill_(2, self.rows.put(slots), 0)
        self.reach[slots] = 0

    def decode(self, decoder: Decoder, n: int, width: int, mode: Mode) -> None:
        """One step for the first `n` slots, of which the longest window has `width` tokens."""
        width = self.whole_width if self.engine.whole_cache else decoder.bucket(width, 64, 8)
        self._run(decoder, self._decode_rows, n, min(width, self.capacity), self._frozen(mode))

    def _decode_rows(self, n: int, width: int, mode: Mode) -> None:
        rows, decode = self.rows.first(n), self.engine.decode
        cache = list(self.kv[:, :, :n, :, :width])
        self._sample(decode(self._model(mode), rows.last, rows.pos, cache), rows, mode)

    def recompute_full(self, decoder: Decoder, n: int, mode: Mode) -> None:
        """One step with no cache, when every window is full and slides by one token."""
        self._run(decoder, self._recompute_rows, n, self._frozen(mode))

    def _recompute_rows(self, n: int, mode: Mode) -> None:
        rows, block = self.rows.first(n), self.model.config.block_size
        rows.slide(block, 1)
        parts = []
        for pack in passes.packs(np.full(n, block), memory.PREFILL_TOKENS):
            idx = rows.tokens[pack, :block]
            parts.append(self.engine.prefill(self._model(mode), idx, rows.pos[pack], None))
        self._sample(torch.cat(parts), rows, mode)

    def recompute(self, n: int, slots: np.ndarray, lengths: np.ndarray, mode: Mode) -> None:
        """One step of an engine that has no cache. Of the first `n` slots, only `slots` are live."""
        rows, model = self.rows.first(n), self._model(mode)
        logits = self.kv.new_zeros(n, model.config.vocab_size)

        def run(group: np.ndarray, width: int) -> Tensor:
            at = rows.put(slots[group])
            logits[at] = part = self.engine.prefill(
                model, rows.tokens[at, :width], rows.pos[at], None
            )
            return part

        passes.in_groups(lengths, memory.PREFILL_TOKENS, self.device, run)
        with passes.uncaptured(self.device):
            self._sample(logits, rows, mode)

    def _sample(self, logits: Tensor, rows: Rows, mode: Mode) -> None:
        x, c, sampler = logits, self.model.config, self.engine.sampler
        if mode.penalty:
            logits, shift = logits[:, : c.vocab_size].to(torch.float32, copy=True), logits[:, -1:]
            logits[:, c.n_tokens or c.vocab_size :] = -torch.inf
            x = draws.penalised(logits, shift, rows)
        if mode.logprobs:
            logprobs, at = logits.log_softmax(1, torch.float32), rows.cursor[:, None].clone()

        if self.per_row:
            self.per_row(x, rows)
        elif mode.sampling:
            sampler(x, mode.sampling, rows)
            rows.seed += 1
        else:  # a sampler takes one setting for all rows, so it gets logits that need none
            x = draws.filtered(x, rows, mode.ranks)
            draws.keep_only_the_best_of_greedy_rows(x, rows)
            sampler(x, Sampling(), rows)
            rows.seed += 1

        if mode.logprobs:
            rows.logprobs.scatter_(1, at, logprobs.gather(1, rows.made.gather(1, at).clamp(min=0)))

    def _frozen(self, mode: Mode) -> Mode:
        """A sampler that reads its settings from the rows needs no new graph for new settings."""
        return mode._replace(sampling=None, ranks=0) if self.per_row else mode

    def _model(self, mode: Mode) -> GPT:
        return self.shifted if mode.penalty and self.shifted else self.model

    def _run(self, decoder: Decoder, step: Callable[..., None], *args: Any) -> None:
        if (
            self.fused
            and self.device.type == "cuda"
            and (step.__name__, *args) not in decoder.graphs
        ):
            with passes.uncaptured(self.device):
                self.engine.decode.compile_together(lambda: step(*args))  # type: ignore[attr-defined]
        decoder.run(step, *args)

    def read_later(self, n: int, steps: int, mode: Mode) -> Wait:
        """Queue a copy of the new tokens (n, steps) and any log-probabilities. Call the result to wait."""
        cuda, wanted = (
            self.device.type == "cuda",
            [self.rows.made, self.rows.logprobs][: 1 + mode.logprobs],
        )
        copies = [tensor[:n].to("cpu", non_blocking=cuda, copy=True) for tensor in wanted]
        copied = torch.cuda.current_stream(self.device).record_event() if cuda else None
        self.rows.cursor.zero_()

        def wait() -> list[np.ndarray]:
            if copied is not None:
                copied.synchronize()
            return [copy.numpy()[:, :steps] for copy in copies]

        return wait


# A decoder's table lasts as long as its batch: `Decoder.release` drops that together with the graphs.
_tables: WeakKeyDictionary[Batch, Table] = WeakKeyDictionary()


def table_of(decoder: Decoder, slots: int, length: int) -> Table:
    """The decoder's table, if it has room for `slots` texts of `length` tokens, or else a new one."""
    capacity = memory.capacity_for(decoder.model, length)
    if not _fits(_tables.get(decoder.batch), slots, capacity):
        decoder.release()
        torch.cuda.empty_cache()  # or small tensors would settle in the old cache's place, and pin all of it
        with torch.inference_mode(False):
            _tables[decoder.batch] = Table(decoder, slots, capacity)
        decoder.cache = list(_tables[decoder.batch].kv)
    return _tables[decoder.batch]


def _fits(table: Table | None, slots: int, capacity: int) -> bool:
    return table is not None and table.slots >= slots and table.capacity >= capacity
