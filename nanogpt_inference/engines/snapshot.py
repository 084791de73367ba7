"""What a model is like at one call. The next call compares, to learn what is stale."""

from typing import Any, NamedTuple

from torch.nn.modules import module as torch_modules

from nanogpt_inference.engines import plain_model
from nanogpt_inference.loading.live import unwrapped
from nanogpt_inference.model import GPT


class Snapshot(NamedTuple):
    layout: list  # its modules, and where its weights lie; a graph freezes these
    values: list  # which hooks it has, and how often each weight was edited; a cache freezes these
    change: str | None  # other than a hook: the first thing that is not plain
    hook: str | None  # where the first is


def snapshot_of(model: GPT) -> Snapshot:
    hooks = [*torch_modules._global_forward_hooks, *torch_modules._global_forward_pre_hooks]
    modules: list[Any] = [model]
    weights = []
    for module in modules:  # `model.modules()` is slow enough to delay the first token
        attributes = vars(module)
        modules += [child for child in attributes["_modules"].values() if child is not None]
        weights += [p for p in attributes["_parameters"].values() if p is not None]
        hooks += attributes["_forward_hooks"]
        hooks += attributes["_forward_pre_hooks"]
    layout = [modules, [p.data_ptr() for p in weights], repr(model.config)]
    # torch counts a tensor's edits, but not those through `.data` or in inference mode.
    edits = [0 if p.is_inference() else p._version for p in weights]
    hook = _first_hook(model) if hooks else None
    return Snapshot(layout, [hooks, edits], plain_model.difference(model), hook)


def _first_hook(model: GPT) -> str:
    for name, module in unwrapped(model).named_modules(prefix="model"):
        if module._forward_hooks or module._forward_pre_hooks:
            return f"{name} has a hook"
    return "torch has a hook for every module"
