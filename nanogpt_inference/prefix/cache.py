"""The cache of shared prefixes: which are in it, and which must make room."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends import memory
from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.backends.operands import Packed
from nanogpt_inference.backends.packed import PrefixesOf, packed, packs, widened
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.prefix.finding import Prefix

NEVER = 2**62


class PrefixCache:
    """Each prefix has one row of a cache, for as long as there is room.

    To use it: `unlock`, then `lock` each prefix that is wanted, then run what `passes` gives.
    """

    def __init__(self, backend: Backend, size: int, capacity: int) -> None:
        self.device = backend.device
        self.cache = backend.cache_spec.zeros(size, capacity, self.device)
        self.tokens = torch.zeros(size, capacity, dtype=torch.long, device=self.device)
        self.size = size
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self.row_of: dict[Prefix, int] = {}
        self.start_in: dict[int, Prefix] = {}
        self.next_user = np.full(self.size, NEVER)  # of each row's prefix
        self.locked = np.zeros(self.size, bool)  # these rows may not make room
        self.unfilled: list[Prefix] = []

    def unlock(self, but: np.ndarray | None = None) -> None:
        self.locked[:] = False
        if but is not None:
            self.locked[but] = True

    def lock(self, prefix: Prefix, user: int) -> int | None:
        """Pin the prefix for the text with this index. Returns its row, or None if none is free."""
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
            self.start_in[row] = new
            self.next_user[row] = user
            self.locked[row] = True
            self.unfilled.append(new)
        return self.row_of[prefix]

    def _make_room(self, user: int) -> int:
        """Free the row whose prefix is needed last. The job's order tells us which that is."""
        for row in np.flatnonzero(self.next_user < user).tolist():
            users = self.start_in[row].users
            place = bisect_left(users, user)
            self.next_user[row] = users[place] if place < len(users) else NEVER
        row = int(np.where(self.locked, -1, self.next_user).argmax())
        if row in self.start_in:
            del self.row_of[self.start_in[row]]
        return row

    def passes(self) -> Iterator[tuple[list[Prefix], Packed]]:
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
            after = PrefixesOf(self.cache, parents, inherited)
            for pack in packs(added, memory.PREFILL_TOKENS):
                self._store_tokens(prefixes[pack], rows[pack])
                tokens = packed(self._ids, rows[pack], added[pack], self.device, after.of(pack))
                if tokens.sharing:  # these rows lock their parents too
                    tokens = tokens._replace(sharing=tokens.sharing._replace(slot=tokens.pos))
                yield prefixes[pack], tokens

    def _ids(self, row: Tensor, pos: Tensor) -> Tensor:
        return self.tokens[row, pos]

    def _copy_parents(self, prefixes: list[Prefix]) -> None:
        children = defaultdict(list)
        for prefix in prefixes:
            if prefix.parent:
                children[prefix.parent].append(self.row_of[prefix])
        for parent, rows in children.items():
            cache = widened(self.cache)[:, :, :, :, : parent.length]
            source = cache[:, :, self.row_of[parent], None].clone()
            cache[:, :, put(np.array(rows), self.device)] = source

    def _store_tokens(self, prefixes: list[Prefix], rows: np.ndarray) -> None:
        width = max(prefix.length for prefix in prefixes)
        table = np.zeros((len(prefixes), width), np.int64)
        for line, prefix in zip(table, prefixes, strict=True):
            line[: prefix.length] = prefix.text[: prefix.length]
        self.tokens[put(rows, self.device), :width] = put(table, self.device)
