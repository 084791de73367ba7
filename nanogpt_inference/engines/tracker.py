"""Follow a model from call to call: what has changed, and which engine it needs now."""

from collections.abc import Sequence
from typing import NamedTuple

from nanogpt_inference.engines import agreement
from nanogpt_inference.engines.choice import (
    NO_CACHE,
    Choice,
    Findings,
    LoadOptions,
    for_machine,
    for_model,
    would_be_wrong,
)
from nanogpt_inference.engines.snapshot import Look, Snapshot
from nanogpt_inference.engines.tracer import Tracer
from nanogpt_inference.fork import Fork
from nanogpt_inference.model import GPT


class Changes(NamedTuple):
    moved: bool  # its modules or its weights are others, or lie elsewhere
    edited: bool  # in any way


class Tracker:
    fastest: Choice  # on its machine

    def __init__(self, options: LoadOptions) -> None:
        self.options = options
        self.seen = Snapshot(layout=[], values=[], change=None, hook=None)
        self._last_look: Look | None = None
        self.version = 0
        self.cache_fault: str | None = None  # as far as we know
        self.tracer = Tracer()

    def look_at(self, model: GPT) -> Changes:
        now = self._snapshot(model)
        changes = Changes(moved=now.layout != self.seen.layout, edited=now != self.seen)
        if changes.moved:
            self.fastest = for_machine(model, self.options)
            self.tracer = Tracer()
        if changes.edited:
            self.seen = now
            self.version += 1
            self.tracer.earlier.clear()
            self.cache_fault = NO_CACHE if isinstance(model, Fork) else None
        return changes

    def _snapshot(self, model: GPT) -> Snapshot:
        if not (self._last_look and self._last_look.holds_for(model)):
            self._last_look = Look(model)
        return self._last_look.snapshot

    def has_changed(self, model: GPT) -> bool:
        return self._snapshot(model) != self.seen

    def accept(self, model: GPT) -> None:
        """After a change of our own, which leaves its results as they are."""
        self.seen = self._snapshot(model)

    def invalidate_weights(self) -> None:
        """They may have been edited in a way that torch does not count."""
        self.seen = self.seen._replace(values=[])

    def is_untried(self, model: GPT, since: int | None) -> bool:
        """For a job that last ran on that version."""
        return since != self.version or self.tracer.may_be_stale(model)

    def try_the_cache(self, model: GPT, length: int, end_tokens: Sequence[int]) -> None:
        """The model's own, unless that has failed since its last change. And then a trace's."""
        choice = self.choice()
        if choice.name != "traced" and choice.engine and choice.engine.cache:
            self.cache_fault = agreement.cache_fault(model, length, end_tokens)
        is_named = self.options.engine == "traced"
        if is_named or (self.cache_fault and self.options.engine == "auto" and not self.seen.hook):
            trace = self.tracer.trace
            self.tracer.follow(model, length, end_tokens)
            if trace and self.tracer.trace is not trace:  # so its Python has changed
                self.version += 1
        if is_named and self.tracer.fault:
            raise would_be_wrong("traced", self.tracer.fault)

    def choice(self) -> Choice:
        found = Findings(self.cache_fault, self.tracer.fault, self.tracer.trace)
        return for_model(self.fastest, self.options, self.seen, found)
