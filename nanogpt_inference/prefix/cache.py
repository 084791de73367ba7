"""The cache of shared starts: which are in it, and which must make room."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends import memory
from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.backends.operands import Packed
from nanogpt_inference.backends.packed import StartsOf, packed, packs, widened
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.prefix.finding import Start

NEVER = 2**62


class HeldStarts:
    """Each start has one row of a cache, for as long as there is room.

    To use it: `unpin`, then `hold` each start that is wanted, then run what `passes` gives.
    """

    def __init__(self, backend: Backend, size: int, capacity: int) -> None:
        self.device = backend.device
        self.cache = backend.cache_form.zeros(size, capacity, self.device)
        self.tokens = torch.zeros(size, capacity, dtype=torch.long, device=self.device)
        self.size = size
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self.row_of: dict[Start, int] = {}
        self.start_in: dict[int, Start] = {}
        self.next_user = np.full(self.size, NEVER)  # of each row's start
        self.pinned = np.zeros(self.size, bool)  # these rows may not make room
        self.unfilled: list[Start] = []

    def unpin(self, but: np.ndarray | None = None) -> None:
        self.pinned[:] = False
        if but is not None:
            self.pinned[but] = True

    def hold(self, start: Start, user: int) -> int | None:
        """Pin the start for the text with this index. Returns its row, or None if none is free."""
        missing = []
        for older in start.lineage():
            if older in self.row_of:
                self.pinned[self.row_of[older]] = True
                break
            missing.append(older)
        if missing and len(missing) > self.size - self.pinned.sum():
            return None
        for new in reversed(missing):
            row = self._make_room(user)
            self.row_of[new] = row
            self.start_in[row] = new
            self.next_user[row] = user
            self.pinned[row] = True
            self.unfilled.append(new)
        return self.row_of[start]

    def _make_room(self, user: int) -> int:
        """Free the row whose start is needed last. The job's order tells us which that is."""
        for row in np.flatnonzero(self.next_user < user).tolist():
            users = self.start_in[row].users
            place = bisect_left(users, user)
            self.next_user[row] = users[place] if place < len(users) else NEVER
        row = int(np.where(self.pinned, -1, self.next_user).argmax())
        if row in self.start_in:
            del self.row_of[self.start_in[row]]
        return row

    def passes(self) -> Iterator[tuple[list[Start], Packed]]:
        """The tokens that fill `cache` for the new starts. Run each pass before taking the next.

        A start gets a copy of its parent's keys and values, so only what it adds must run.
        """
        generations = defaultdict(list)
        for start in self.unfilled:
            generations[start.depth].append(start)
        self.unfilled = []
        for depth in sorted(generations):
            starts = generations[depth]
            self._copy_parents(starts)
            rows = np.array([self.row_of[start] for start in starts])
            parents = np.array([self.row_of[s.parent] if s.parent else 0 for s in starts])
            inherited = np.array([start.inherited for start in starts])
            added = np.array([start.length for start in starts]) - inherited
            after = StartsOf(self.cache, parents, inherited)
            for pack in packs(added, memory.PREFILL_TOKENS):
                self._store_tokens(starts[pack], rows[pack])
                tokens = packed(self._ids, rows[pack], added[pack], self.device, after.of(pack))
                if tokens.sharing:  # these rows hold their parents too
                    tokens = tokens._replace(sharing=tokens.sharing._replace(slot=tokens.pos))
                yield starts[pack], tokens

    def _ids(self, row: Tensor, pos: Tensor) -> Tensor:
        return self.tokens[row, pos]

    def _copy_parents(self, starts: list[Start]) -> None:
        children = defaultdict(list)
        for start in starts:
            if start.parent:
                children[start.parent].append(self.row_of[start])
        for parent, rows in children.items():
            cache = widened(self.cache)[:, :, :, :, : parent.length]
            source = cache[:, :, self.row_of[parent], None].clone()
            cache[:, :, put(np.array(rows), self.device)] = source

    def _store_tokens(self, starts: list[Start], rows: np.ndarray) -> None:
        width = max(start.length for start in starts)
        table = np.zeros((len(starts), width), np.int64)
        for line, start in zip(table, starts, strict=True):
            line[: start.length] = start.text[: start.length]
        self.tokens[put(rows, self.device), :width] = put(table, self.device)
