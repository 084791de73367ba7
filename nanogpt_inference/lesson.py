"""Import our top-level files, even where a user has files of the same names.

Every nanoGPT user has a model.py and a sample.py. If `import model` would find theirs, ours is
loaded under a private name instead, and its own `import model` is sent there too.
"""

import builtins
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

IMPORTS = {  # each file, and those that it imports
    "model": (),
    "configurator": (),
    "sample": ("model", "configurator"),
    "bench": ("model", "configurator", "sample"),
}


def load(name: str) -> ModuleType:
    """Our `name`.py: the very module that `import name` gives, if that is the same file."""
    private_name = f"{__package__}.{name}"
    for loaded in (private_name, name, "__main__"):
        if _is_ours(name, getattr(sys.modules.get(loaded), "__file__", None)):
            return sys.modules[loaded]
    if all(_is_ours(needed, _import_would_find(needed)) for needed in (name, *IMPORTS[name])):
        return importlib.import_module(name)

    spec: Any = importlib.util.spec_from_file_location(private_name, _our_file(name))
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_ours}
    sys.modules[private_name] = module
    spec.loader.exec_module(module)
    return module


def _import_ours(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    return load(name) if name in IMPORTS else builtins.__import__(name, *args, **kwargs)


def _import_would_find(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None


def _our_file(name: str) -> Path:
    return Path(__file__).parent.with_name(f"{name}.py")


def _is_ours(name: str, path: str | None) -> bool:
    return path is not None and Path(path).resolve() == _our_file(name).resolve()
