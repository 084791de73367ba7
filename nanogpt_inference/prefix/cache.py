"""The prefix cache: how large it should be, which prefixes are in it, and which must make room."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.backends.kv_cache import for_copying
from nanogpt_inference.backends.packed import Packed, Prefixes, packed, packs
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.prefix.finding import Prefix, distinct

NO_PREFIX = -1  # in place of a row
NEVER = 2**62


class Demand:
    """How many rows of the prefix cache a job can use. Each prefix takes one."""

    def __init__(
        self, backend: Backend, prefixes: Sequence[Prefix | None], block_size: int
    ) -> None:
        """`prefixes` has each text's."""
        every = distinct(prefixes)
        longest = max((prefix.length for prefix in every), default=0)
        self.depth = max((prefix.depth for prefix in every), default=0)
        self.first_users = np.sort([prefix.users[0] for prefix in every])
        self.last_users = np.sort([prefix.users[-1] for prefix in every])
        self.slots = backend.policy.slots_for(longest, block_size)
        self.bytes = self.slots * (backend.cache_spec.token_bytes + 8)  # of a row, with its ids
        self.most_spare_bytes = backend.policy.prefix_bytes

    def needed(self, texts_at_once: int) -> int:
        """So that no text has to wait. A new prefix also needs its ancestors, for a moment."""
        return min(self._in_use(texts_at_once), texts_at_once + self.depth - 1)

    def with_spare(self, needed: int, span: int, spare_bytes: float) -> int:
        """More rows keep a prefix until later texts come back to it. Add those that fit."""
        if needed == 0:
            return 0
        fit = int(min(spare_bytes, self.most_spare_bytes) // self.bytes)
        return max(needed, min(needed + fit, self._in_use(span)))

    def _in_use(self, span: int) -> int:
        """The most at one time, if each stays from its first user until `span` after its last."""
        begun = np.arange(1, len(self.first_users) + 1)
        ended = (self.last_users + span).searchsorted(self.first_users, "right")
        return int((begun - ended).max(initial=0))


class PrefixCache:
    """Each prefix has one row of a cache, for as long as there is room.

    To use it: `unlock`, then `lock` each prefix that is wanted, then run what `passes` gives.
    """

    def __init__(self, backend: Backend, size: int, slots: int) -> None:
        self.device = backend.device
        self.cache = backend.cache_spec.zeros(size, slots, self.device)
        self.tokens = torch.zeros(size, slots, dtype=torch.long, device=self.device)
        self.size = size
        self.clear()

    def clear(self) -> None:
        self.row_of: dict[Prefix, int] = {}
        self.prefix_in: dict[int, Prefix] = {}
        self.next_user = np.full(self.size, NEVER)  # of each row's prefix
        self.locked = np.zeros(self.size, bool)  # these rows may not make room
        self.unfilled: list[Prefix] = []

    def unlock(self, but: np.ndarray | None = None) -> None:
        self.locked[:] = False
        if but is not None:
            self.locked[but] = True

    def lock(self, prefix: Prefix, user: int) -> int | None:
        """Keep it for the text with this index. Returns its row, or None if none is free."""
        missing = []
        for older in prefix.lineage():
            if older in self.row_of:
                self.locked[self.row_of[older]] = True
                break
            missing.append(older)
        if missing and len(missing) > self.size - self.locked.sum():
            return None
        for new in reversed(missing):
            row = self._make_room(user)
            self.row_of[new] = row
            self.prefix_in[row] = new
            self.next_user[row] = user
            self.locked[row] = True
            self.unfilled.append(new)
        return self.row_of[prefix]

    def _make_room(self, user: int) -> int:
        """Free the row whose prefix is needed last. The job's order tells us which that is."""
        for row in np.flatnonzero(self.next_user < user).tolist():
            users = self.prefix_in[row].users
            place = bisect_left(users, user)
            self.next_user[row] = users[place] if place < len(users) else NEVER
        row = int(np.where(self.locked, -1, self.next_user).argmax())
        if row in self.prefix_in:
            del self.row_of[self.prefix_in[row]]
        return row

    def passes(self, budget: int) -> Iterator[tuple[list[Prefix], Packed]]:
        """The tokens that fill `cache` for the new prefixes. Run each pass before taking the next.

        A prefix gets a copy of its parent's keys and values, so only what it adds must run.
        """
        generations = defaultdict(list)
        for prefix in self.unfilled:
            generations[prefix.depth].append(prefix)
        self.unfilled = []
        for depth in sorted(generations):
            prefixes = generations[depth]
            self._copy_parents(prefixes)
            rows = np.array([self.row_of[prefix] for prefix in prefixes])
            parents = np.array([self.row_of[s.parent] if s.parent else 0 for s in prefixes])
            inherited = np.array([prefix.inherited for prefix in prefixes])
            added = np.array([prefix.length for prefix in prefixes]) - inherited
            after = Prefixes(self.cache, parents, inherited)
            for pack in packs(added, budget):
                self._store_tokens(prefixes[pack], rows[pack])
                ids = np.concatenate([p.text[p.inherited : p.length] for p in prefixes[pack]])
                tokens = packed(ids, rows[pack], added[pack], self.device, after.of(pack))
                yield prefixes[pack], tokens._replace(slot=tokens.pos)  # after the parent's copy

    def _copy_parents(self, prefixes: list[Prefix]) -> None:
        children = defaultdict(list)
        for prefix in prefixes:
            if prefix.parent:
                children[prefix.parent].append(self.row_of[prefix])
        for parent, rows in children.items():
            cache = for_copying(self.cache)[:, :, :, :, : parent.length]
            source = cache[:, :, self.row_of[parent], None].clone()
            cache[:, :, put(np.array(rows), self.device)] = source

    def _store_tokens(self, prefixes: list[Prefix], rows: np.ndarray) -> None:
        width = max(prefix.length for prefix in prefixes)
        table = np.zeros((len(prefixes), width), np.int64)
        for line, prefix in zip(table, prefixes, strict=True):
            line[: prefix.length] = prefix.text[: prefix.length]
        self.tokens[put(rows, self.device), :width] = put(table, self.device)
