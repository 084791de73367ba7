"""Import the top-level files, which lie beside this package, even where a user's files have their names."""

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
    private = f"{__package__}.{name}"
    for known in (private, name, "__main__"):
        if _is_ours(name, getattr(sys.modules.get(known), "__file__", None)):
            return sys.modules[known]
    if all(_is_ours(needed, _plain_import_finds(needed)) for needed in (name, *IMPORTS[name])):
        return importlib.import_module(name)
    spec: Any = importlib.util.spec_from_file_location(private, _file(name))
    module = sys.modules[private] = importlib.util.module_from_spec(spec)
    # For its own `import model`.
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    spec.loader.exec_module(module)
    return module


def _import(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    return load(name) if name in IMPORTS else builtins.__import__(name, *args, **kwargs)


def _plain_import_finds(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None


def _file(name: str) -> Path:
    return Path(__file__).parent.with_name(f"{name}.py")


def _is_ours(name: str, path: str | None) -> bool:
    return path is not None and Path(path).resolve() == _file(name).resolve()
