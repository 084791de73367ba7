"""The back end for any `Engine`, a user's own too: it calls the engine's three functions."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference import lesson
from nanogpt_inference.backends import padding
from nanogpt_inference.backends.interface import Settings
from nanogpt_inference.backends.kv_cache import cache_spec
from nanogpt_inference.backends.logprobs import Logprobs, Targets, by_log_softmax
from nanogpt_inference.backends.packed import Packed
from nanogpt_inference.backends.policy import CPU_POLICY, GPU_POLICY, PREFILL_TOKENS
from nanogpt_inference.backends.rows import Rows, values_of
from nanogpt_inference.backends.sampling import Filters, filtered
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.model import (
    GPT,
    Decoder,
    Engine,
    Sampling,
    device_of,
    generating,
    sample_by_sorting,
)

# For the sampler of each fused engine: its kernel, which reads every row's own settings.
ROW_SAMPLERS: dict[Callable, Callable[[Tensor, Rows], None]] = {}


def filters_for(engine: Engine, samplings: Collection[Sampling], vocab_size: int) -> Filters:
    """What `sample` needs in `Rows.filters`, for a job with these settings."""
    if any(engine.sampler is sampler for sampler in ROW_SAMPLERS):
        return Filters()  # so that new settings need no new graph
    if len(samplings) == 1:
        return Filters(sampling=next(iter(samplings)))
    if not _is_the_lessons(engine.sampler):
        return Filters(groups=tuple(samplings))
    limits = [sampling.limits(vocab_size) for sampling in samplings if not sampling.greedy]
    return Filters(ranks=max([k for k, p in limits if k < vocab_size or p < 1], default=0))


def _is_the_lessons(sampler: Callable) -> bool:
    return sampler is sample_by_sorting or sampler is lesson.load("sample").sample_by_rejection


class TorchBackend:
    def __init__(self, decoder: Decoder, model: GPT) -> None:
        self.decoder = weakref.proxy(decoder)  # which owns us: a cycle would hold on to the cache
        self.engine = engine = decoder.engine
        self.model = model
        self.device = device_of(model)
        self.cache_spec = cache_spec(model)
        self.setup_seconds = 0.0
        self.row_sampler = next((f for s, f in ROW_SAMPLERS.items() if s is engine.sampler), None)
        self.policy = GPU_POLICY if self.device.type == "cuda" else CPU_POLICY
        if engine.graphs:
            self.policy = self.policy.with_graphs()
        if engine.whole_cache:  # torch.compile would begin again for each shape
            self.policy = self.policy._replace(batch_sizes=())

    # ---- The model ----

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        with generating(self.device):
            if cache is not None and tokens.cached.any():
                return self._token_by_token(tokens, cache, wanted)
            if cache is not None:
                self._prefill(tokens, cache)
            return None if wanted is None else self.model.head(self._hidden(tokens)[wanted])

    def _rectangle(self, tokens: Packed, group: np.ndarray, width: int) -> Tensor:
        """The numbers (len(group), width) of some texts' tokens. Padding repeats a text's last."""
        ends = tokens.lengths.cumsum()[group, None]
        firsts = ends - tokens.lengths[group, None]
        return put(np.minimum(firsts + np.arange(width), ends - 1), self.device)

    def _prefill(self, tokens: Packed, cache: Tensor) -> None:
        layers, _, _, H, _, D = cache.shape

        def run(group: np.ndarray, width: int) -> Tensor:
            numbers = self._rectangle(tokens, group, width)
            last = tokens.pos[numbers[:, -1]]
            scratch = cache.new_empty(layers, 2, len(group), H, width, D)
            logits = self.engine.prefill(self.model, tokens.ids[numbers], last, list(scratch))
            is_padding = torch.arange(width, device=self.device) > last[:, None]
            scratch.masked_fill_(is_padding[:, None, :, None], 0)
            cache[:, :, tokens.row[numbers[:, 0]], :, :width] = scratch
            return logits

        padding.in_groups(tokens.lengths, padding.scratch_tokens(self.model), self.device, run)

    def _hidden(self, tokens: Packed) -> Tensor:
        states = self.model.transformer.wpe.weight.new_empty(
            len(tokens.ids), self.model.config.n_embd
        )

        def run(group: np.ndarray, width: int) -> Tensor:
            numbers = self._rectangle(tokens, group, width)
            x = self.model.hidden(tokens.ids[numbers])
            is_real = np.arange(width) < tokens.lengths[group, None]
            real = put(np.flatnonzero(is_real), self.device)
            states[numbers.flatten()[real]] = x.flatten(0, 1)[real]
            return x

        padding.in_groups(tokens.lengths, PREFILL_TOKENS, self.device, run)
        return states

    def _token_by_token(
        self, tokens: Packed, cache: Tensor, wanted: Tensor | None
    ) -> Tensor | None:
        """`Engine.prefill` begins at position 0, so only `Engine.decode` can add to a row."""
        logits = []
        for number, row in enumerate(tokens.row.tolist()):
            idx, pos = tokens.ids[number].view(1, 1), tokens.pos[number].view(1)
            logits.append(self.engine.decode(self.model, idx, pos, list(cache[:, :, row, None])))
        return None if wanted is None else torch.cat(logits)[wanted]

    def decode(self, rows: Rows, cache: Tensor) -> Tensor:
        return self.engine.decode(self.model, rows.last, rows.pos, list(cache))

    def recompute(self, idx: Tensor, pos: Tensor) -> Tensor:
        return self.engine.prefill(self.model, idx, pos, None)

    def forget(self, cache: Tensor, rows: np.ndarray) -> None:
        """Masked attention reads past a row's end, where an earlier owner may have left a NaN."""
        cache.index_fill_(2, put(rows, self.device), 0)

    # ---- Sampling ----

    def draw(self, logits: Tensor, keys: Tensor, settings: Settings) -> Tensor:
        """Sample into rows that nobody else has."""
        rows = Rows(len(logits), 1, self.device)
        rows.filters = Filters(ranks=logits.size(1))
        rows.left += 1
        rows.key.copy_(keys)
        for name, values in settings._asdict().items():
            getattr(rows, name).copy_(values)
        self.sample(logits, rows)
        return rows.made[:, 0]

    def sample(self, logits: Tensor, rows: Rows) -> None:
        if self.row_sampler:
            return self.row_sampler(logits, rows)
        filters = rows.filters
        if filters.sampling:
            if self._sampler_is_users:  # it may change them in place
                logits = logits.clone()
            self.engine.sample(logits, filters.sampling, rows)
        elif filters.groups:
            self._sample_in_groups(logits, rows)
        else:  # a sampler takes one setting for all rows, so it gets logits that need none
            settings = rows.temperature[:, None], rows.top_k[:, None], rows.top_p[:, None]
            self.engine.sample(filtered(logits, *settings, filters.ranks), Sampling(), rows)
        rows.seed += 1

    @cached_property
    def _sampler_is_users(self) -> bool:
        return not _is_the_lessons(self.engine.sampler)

    def _sample_in_groups(self, logits: Tensor, rows: Rows) -> None:
        """A user's sampler may change the logits, so it must see them before any filter."""
        samplings = rows.filters.groups
        known = torch.tensor([values_of(s, logits.size(1)) for s in samplings], dtype=torch.float32)
        sampling_with = dict(zip(map(tuple, known.tolist()), samplings, strict=True))
        groups = defaultdict(list)
        for row, values in enumerate(
            torch.stack([rows.temperature, rows.top_k, rows.top_p], 1).tolist()
        ):
            groups[sampling_with.get(tuple(values), samplings[0])].append(row)  # or it is unused
        token = torch.empty_like(rows.key)
        for sampling, group in groups.items():
            some = rows[group]
            some.cursor.zero_()
            self.engine.sample(logits[group], sampling, some)
            token[group] = some.made[:, 0]
        rows.append(token, logits)

    # ---- Log-probabilities ----

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int, entropy: bool = False) -> Logprobs:
        return by_log_softmax(logits, tokens, top, entropy)

    def score(self, tokens: Packed, cache: Tensor | None, targets: Targets) -> Logprobs:
        logits = self.extend(tokens, cache, targets.wanted)
        assert logits is not None
        return self.logprobs(logits, targets.ids, targets.top, targets.entropy)

    # ---- Steps ----

    def run(self, step: Callable[..., None], *args: Any) -> None:
        if not self.engine.graphs or (step.__name__, *args) in self.decoder.graphs:
            return self.decoder.run(step, *args)
        if self.device.type == "cuda":  # what is queued already is no part of getting ready
            torch.cuda.current_stream(self.device).synchronize()
        began_at = time.perf_counter()
        self.compile(lambda: step(*args))
        self.decoder.run(step, *args)
        self.setup_seconds += time.perf_counter() - began_at

    def compile(self, step: Callable[[], Any]) -> None:
        """torch's kernels are compiled already."""

    def prepare(self, step: Callable[[int], None], rows: Rows, cache: Tensor) -> None:
        """torch's kernels are compiled already."""


class UncachedBackend(TorchBackend):
    """For an engine with no cache: to decode is to run each row's whole window again."""

    def __init__(self, decoder: Decoder, model: GPT) -> None:
        super().__init__(decoder, model)
        self.cache_spec = self.cache_spec._replace(layers=0)

    def _prefill(self, tokens: Packed, cache: Tensor) -> None:
        pass

    def decode(self, rows: Rows, cache: Tensor) -> Tensor:
        logits = cache.new_zeros(len(rows.pos), self.model.config.vocab_size)
        live = rows.left.nonzero()[:, 0]
        lengths = rows.length[live].cpu().numpy()

        def run(group: np.ndarray, width: int) -> Tensor:
            these = live[put(group, self.device)]
            part = self.recompute(rows.tokens[these, :width], rows.pos[these])
            logits[these] = part
            return part

        padding.in_groups(lengths, PREFILL_TOKENS, self.device, run)
        return logits

    def run(self, step: Callable[..., None], *args: Any) -> None:
        with generating(self.device):  # its shapes change too often for a graph
            step(*args)
