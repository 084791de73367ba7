"""What a model is like at one call. The next call compares, to learn what is stale."""

import operator
from itertools import chain
from typing import Any, NamedTuple

from torch.nn import functional as F
from torch.nn.modules import module as torch_modules

from nanogpt_inference.engines import plain_model
from nanogpt_inference.loading.live import unwrapped
from nanogpt_inference.model import GPT


class Snapshot(NamedTuple):
    layout: list  # its modules, and where its weights lie; a graph freezes these
    values: list  # which hooks it has, and how often each weight was edited; a cache freezes these
    change: str | None  # other than a hook: the first thing that is not plain
    hook: str | None  # where the first is


class Look:
    """One look at a model. That takes longer than a token on a GPU, so we seldom look again.

    Python keeps a model's parts, settings and code in dicts. While those hold the same objects,
    and the weights are as they were, the `snapshot` is still true.
    """

    def __init__(self, model: GPT) -> None:
        self.model = model
        self.modules = [module for _, module in model.named_modules(remove_duplicate=False)]
        self.weights = [p for _, p in model.named_parameters(remove_duplicate=False)]
        hooks = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
        hooks += self._of_each_module("_forward_hooks", "_forward_pre_hooks")

        classes = {base for module in self.modules for base in type(module).__mro__}
        configs = {id(c): c for module in self.modules if (c := vars(module).get("config"))}
        owners = [*self.modules, *classes, *configs.values(), F, torch_modules]
        self.dicts = [getattr(owner, "__dict__", {}) for owner in owners]
        self.dicts += hooks + self._of_each_module("_modules", "_parameters")
        self.views = [d.values() for d in self.dicts if d]  # which follow their dicts
        self.contents = list(chain(*self.views))
        self.facts = self._facts()

        layout = [self.modules, [p.data_ptr() for p in self.weights], repr(model.config)]
        values = [list(chain(*hooks)), self._edits()]
        hook = _first_hook(model) if any(hooks) else None
        self.snapshot = Snapshot(layout, values, plain_model.difference(model), hook)

    def holds_for(self, model: GPT) -> bool:
        if model is not self.model or self._facts() != self.facts:
            return False
        return all(map(operator.is_, chain(*self.views), self.contents))

    def _of_each_module(self, *names: str) -> list[Any]:
        return [vars(module)[name] for module in self.modules for name in names]

    def _facts(self) -> list:
        sizes = list(map(len, self.dicts))
        classes = list(map(type, self.modules))
        weights = [(p.data_ptr(), p.shape, p.dtype, p.is_contiguous()) for p in self.weights]
        return [sizes, classes, weights, self._edits(), repr(self.model.config)]

    def _edits(self) -> list[int]:
        """torch counts a tensor's edits, but not those through `.data` or in inference mode."""
        return [0 if p.is_inference() else p._version for p in self.weights]


def _first_hook(model: GPT) -> str:
    for name, module in unwrapped(model).named_modules(prefix="model"):
        if module._forward_hooks or module._forward_pre_hooks:
            return f"{name} has a hook"
    return "torch has a hook for every module"
