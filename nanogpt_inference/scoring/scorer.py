"""Run a group's windows through a back end, in passes of many at once."""

import functools
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from torch import Tensor

from nanogpt_inference.backends import memory, policy
from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.backends.logprobs import Logprobs, Targets, joined
from nanogpt_inference.backends.packed import Packed, Prefixes, packed, packs, ranges
from nanogpt_inference.backends.transfers import fetch_later, put_together
from nanogpt_inference.common import generating
from nanogpt_inference.model import GPTConfig
from nanogpt_inference.prefix.cache import NO_PREFIX, Demand, PrefixCache
from nanogpt_inference.prefix.finding import Prefix, Worth, shared_prefixes
from nanogpt_inference.scoring.options import ScoringOptions
from nanogpt_inference.scoring.requests import Group
from nanogpt_inference.scoring.windows import Windows, windows_of

Wait = Callable[[], Logprobs]


class Scorer:
    def __init__(self, backend: Backend, config: GPTConfig, options: ScoringOptions) -> None:
        self.backend = backend
        self.config = config
        self.device = self.backend.device
        self.options = options

        self.free_bytes = memory.free_memory(self.device)
        self.pass_tokens = self._pass_tokens()
        self.worth = self._worth()
        self.prefix_cache = PrefixCache(self.backend, 0, 0)

    def _pass_tokens(self) -> int:
        """As many as have room for their activations, and for any logits."""
        room = min(self.backend.policy.pass_bytes, self.free_bytes / 4)
        token_bytes = 16 * self.config.n_embd * self.backend.dtype.itemsize
        if self.options.top_logprobs or not self.backend.policy.fuses_head:
            token_bytes = max(token_bytes, 4 * self.config.vocab_size)
        return min(int(room // token_bytes), policy.SCORING_TOKENS)

    def passes(self, group: Group) -> Iterator[tuple[int, Wait]]:
        """Queue one pass at a time. Yield how many results it has, and how to wait for them.

        Those results, end to end, are the group's scored tokens.
        """
        prefixes = self._shared_prefixes(group)
        prefix_len = np.array([prefix.length if prefix else 0 for prefix in prefixes])
        windows = windows_of(group, prefix_len, self.options.window, self.options.overlap)
        scores_prefixes = bool((windows.scored > windows.length).any())
        in_prefix: dict[Prefix, Wait] = {}  # the results for what each adds to its parent
        self._make_room_for(prefixes)

        for pack in packs(windows.length, self.pass_tokens):
            rest = windows.of(pack)
            while len(rest.text):
                with generating(self.device):
                    rows = self._lock_prefixes(rest.text, prefixes, prefix_len)
                    some, rest = rest.of(slice(len(rows))), rest.of(slice(len(rows), None))
                    in_prefix |= self._fill_prefixes(scores_prefixes)
                    after = Prefixes(self.prefix_cache.cache, rows, prefix_len[some.text])
                    wait = self._run_windows(group.ids, some, after)
                wait = functools.partial(_with_prefixes, wait, some, prefixes, in_prefix)
                yield int(some.scored.sum()), wait

    # ---- Prefixes ----

    def _worth(self) -> Worth:
        """A prefix saves running its tokens again. It costs a copy of its parent, and host time.

        Where the device is fast, short texts are not even searched: that too takes the host time.
        """
        c = self.config
        token_flops = 2 * (12 * c.n_layer * c.n_embd + 2 * c.vocab_size) * c.n_embd
        cost = int(self.backend.policy.prefix_flops / token_flops)
        return Worth(least_length=max(8, cost // 16), parent_cost=0.1, own_cost=cost)

    def _shared_prefixes(self, group: Group) -> list[Prefix | None]:
        """For each text. Only one that fits in a window can have one."""
        is_whole = group.given == 1  # so that its prefix is scored too
        shareable = np.where(is_whole, group.lengths - 1, group.given)
        shareable[shareable <= self.worth.least_length] = 0
        shareable[group.lengths > self.options.window + 1] = 0
        least_saving = self.backend.policy.least_saving
        return shared_prefixes(group.texts(shareable), 1, self.worth, len(group.ids), least_saving)

    def _make_room_for(self, prefixes: list[Prefix | None]) -> None:
        demand = Demand(self.backend, prefixes, self.config.block_size)
        rows = demand.with_spare(demand.depth, self.backend.policy.batch_size, self.free_bytes / 2)
        if rows > self.prefix_cache.size or demand.slots > self.prefix_cache.tokens.size(1):
            del self.prefix_cache  # first, or both would need memory
            with generating(self.device):
                self.prefix_cache = PrefixCache(self.backend, rows, demand.slots)
        self.prefix_cache.clear()

    def _lock_prefixes(
        self, texts: np.ndarray, prefixes: list, prefix_len: np.ndarray
    ) -> np.ndarray:
        """The rows of these texts' prefixes, up to the first for which there is no room."""
        self.prefix_cache.unlock()
        rows = np.full(len(texts), NO_PREFIX)
        row_of: dict[Prefix, int | None] = {}
        sharing = np.flatnonzero(prefix_len[texts])
        for i, text in zip(sharing.tolist(), texts[sharing].tolist(), strict=True):
            prefix = prefixes[text]
            if prefix not in row_of:
                row_of[prefix] = self.prefix_cache.lock(prefix, text)
            if row_of[prefix] is None:
                return rows[:i]
            rows[i] = row_of[prefix]
        return rows

    def _fill_prefixes(self, scored: bool) -> dict[Prefix, Wait]:
        """Run those that are new in the cache. If they are `scored`, return their results."""
        cache = self.prefix_cache.cache
        results: dict[Prefix, Wait] = {}
        for prefixes, tokens in self.prefix_cache.passes(self.pass_tokens):
            if not scored:
                self.backend.extend(tokens, cache, wanted=None)
                continue
            targets = np.concatenate([p.text[p.inherited + 1 : p.length + 1] for p in prefixes])
            wait = self._score(tokens, cache, np.arange(len(targets)), targets)
            bounds = pairwise([0, *tokens.lengths.cumsum()])
            for prefix, (first, end) in zip(prefixes, bounds, strict=True):
                results[prefix] = functools.partial(_part, wait, slice(first, end))
        return results

    # ---- Windows ----

    def _run_windows(self, ids: np.ndarray, windows: Windows, prefixes: Prefixes) -> Wait:
        """The results for the tokens that they score after their prefixes.

        The texts [a b c d] and [e f g], which score their last two tokens and their last one:

            inputs    a b c e f
            wanted      1 2   4
            targets     c d   g
        """
        scored = np.minimum(windows.scored, windows.length)
        order = prefixes.row.argsort(kind="stable")  # so that tiles share a prefix
        lengths = windows.length[order]
        inputs = ranges(windows.first[order], lengths)  # places in `ids`
        wanted = ranges(lengths.cumsum() - scored[order], scored[order])  # places in `inputs`
        rows = np.arange(len(order))
        tokens = packed(ids[inputs], rows, lengths, self.device, prefixes.of(order))
        wait = self._score(tokens, None, wanted, targets=ids[inputs[wanted] + 1])
        window_of_result = order.repeat(scored[order])
        return functools.partial(_part, wait, window_of_result.argsort(kind="stable"))

    def _score(
        self, tokens: Packed, cache: Tensor | None, wanted: np.ndarray, targets: np.ndarray
    ) -> Wait:
        numbers, ids = put_together([wanted, targets], self.device)
        scored = Targets(numbers, ids, self.options.top_logprobs, self.options.entropy)
        wait = fetch_later(self.backend.score(tokens, cache, scored))
        return lambda: Logprobs(*wait())


def _part(wait: Wait, some: slice | np.ndarray) -> Logprobs:
    return wait().of(some)


def _with_prefixes(
    wait: Wait, windows: Windows, prefixes: list, in_prefix: dict[Prefix, Wait]
) -> Logprobs:
    """Before each window's own results, put those that lie in its prefix."""
    own = wait()
    own_counts = np.minimum(windows.scored, windows.length)
    firsts = own_counts.cumsum() - own_counts
    parts = []
    done = 0
    for i in np.flatnonzero(windows.scored > windows.length).tolist():
        parts.append(own.of(slice(done, firsts[i])))
        parts += [in_prefix[prefix]() for prefix in prefixes[windows.text[i]].lineage()][::-1]
        done = firsts[i]
    return joined([*parts, own.of(slice(done, None))])
