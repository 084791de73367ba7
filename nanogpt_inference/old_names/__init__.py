"""All that exists only for programs and files from earlier releases.

The files in the folders stand for modules that have moved. `batching/`, `kernels/` and `package/`
are found through those packages' `__path__`. `top_level/` has 0.1.0's modules: the wheel installs
them at its top level, and in a clone, importing this package puts that folder last on `sys.path`.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

# For each module: the names that it once had, and the package's module that has them now.
NAMES = {
    "model": {
        "adopt": "loading.weights",
        "Linear": "backends.linear",
        "PREFILL_TOKENS": "backends.policy",
        "pretrained_file": "loading.hub",
        "read_json": "loading.hub",
        "saved_gelu": "old_names._dropped",
        "window_size": "batching.sequence",
    },
    "sample": {"given_prompts": "old_names._dropped", "read_line": "terminal.session"},
    "request": {"Sample": "batching.outputs"},
    "kernels": dict.fromkeys(
        "__all__ NARROW Hardware add_norm attend decode embed hardware matmul matvec obstacle "
        "prefill product".split(),
        "old_names._fused",
    ),
}


def moved_out_of(module: str, name: str) -> Any:
    """A module's `__getattr__`, once `module` is filled in."""
    if name not in NAMES[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(import_module(f"nanogpt_inference.{NAMES[module][name]}"), name)


def alias(old: str, new: str) -> None:
    """Make `import old` give the package's module `new`."""
    sys.modules[old] = import_module(f"nanogpt_inference.{new}")


def open_old_pickles(gpt_class: Any, norm_class: Any) -> None:
    """Give model.py's classes the attributes that earlier models and programs expect."""
    gpt_class.int8 = None

    def complete_norm(norm: Any, state: dict[str, Any]) -> None:
        """In 0.1.0, LayerNorm was not torch's."""
        super(norm_class, norm).__setstate__(state)
        if "normalized_shape" not in state:
            vars(norm).update(normalized_shape=tuple(norm.weight.shape), elementwise_affine=True)

    norm_class.__setstate__ = complete_norm


def old_modules_of(package: str) -> str:
    return str(_HERE / package)


_HERE = Path(__file__).resolve().parent
_INSTALLED = (_HERE.parent.parent / "bench_floor.py").exists()
if not _INSTALLED and old_modules_of("top_level") not in sys.path:
    sys.path.append(old_modules_of("top_level"))
