"""Released names, and where they live in the package.

Importing this module makes the old top-level names importable: the one hook that the project installs.
The wheel does so at start-up, through released.pth.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

MODULES = {
    "bench_floor": "benchmark.floor",
    "bench_profile": "benchmark.profile",
    "bench_report": "benchmark.report",
    "bench_runners": "benchmark.runners",
    "command": "terminal.command",
    "fused": "kernels",
    "fused_sampler": "kernels.sampler",
    "memory": "batching.memory",
    "output": "terminal.output",
    "prompts": "terminal.prompts",
    "ranks": "batching.ranks",
    "tokenizer": "loading.tokenizer",
}
NAMES = {
    ("model", "adopt"): "loading.weights",
    ("model", "Linear"): "cpu",
    ("model", "PREFILL_TOKENS"): "batching.memory",
    ("model", "pretrained_file"): "loading.hub",
    ("model", "read_json"): "loading.hub",
    ("model", "saved_gelu"): "loading.weights",
    ("model", "window_size"): "batching.memory",
    ("sample", "given_prompts"): "terminal.session",
    ("sample", "read_line"): "terminal.session",
}


def moved_out_of(module: str, name: str) -> Any:
    if (module, name) not in NAMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(import_module(f"{__package__}.{NAMES[module, name]}"), name)


class OldModules:
    """Finds a name of MODULES, unless some other finder has code under that name."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        for finder in sys.meta_path:
            spec = None if finder is self else finder.find_spec(name, path, target)
            # Python takes any folder for a package, also a prompts/ or output/ that holds only data.
            if spec and (
                spec.origin or any(map(_holds_code, spec.submodule_search_locations or []))
            ):
                return spec
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"{__package__}.{MODULES[module.__name__]}")


def _holds_code(folder: str) -> bool:
    return any(Path(folder).rglob("*.py"))


# In place of the one from start-up, if there is one: two would ask each other for ever.
sys.meta_path[:] = [
    OldModules(),
    *(other for other in sys.meta_path if type(other).__module__ != __name__),
]
