"""Build a fork from the file that the user named. This is the only place where we run one."""

import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from nanogpt_inference.checks import cause_of
from nanogpt_inference.loading.probing import logits_of
from nanogpt_inference.loading.syntax import digest_of
from nanogpt_inference.loading.weights import load_exactly


@dataclass
class Code:
    """A file that has run, under a module name of its own."""

    file: Path
    name: str
    digests: list[str]  # of it, and of the files beside it that it imported

    def __reduce__(self) -> tuple:
        """In another process the file must run again, for pickle to find its classes."""
        return _imported_again, (self.file, self.name, self.digests)


def _imported_again(file: Path, name: str, digests: list[str]) -> Code:
    if name not in sys.modules:
        with _as_its_script(file) as digests:
            _run(file, name)
    return Code(file, name, digests)


def build(file: Path, arguments: Mapping[str, Any], state: Mapping[str, Any]) -> nn.Module:
    """Its `GPT(GPTConfig(**arguments))`, with these weights. Its `Code` is in `fork_code`."""
    file = file / "model.py" if file.is_dir() else file
    if not file.is_file():
        raise ValueError(f"there is no file {file}: `model` names the one with a fork's GPT")
    name = f"nanogpt_fork_{uuid.uuid4().hex}"
    with _as_its_script(file.resolve()) as digests:
        code = _run(file.resolve(), name)
        module = code.GPT(code.GPTConfig(**arguments))
        with suppress(ValueError):  # its `forward` may import too; a failure is reported later
            logits_of(module, torch.zeros(1, 2, dtype=torch.long))
    load_exactly(module, state, str(file))
    module.fork_code = Code(file.resolve(), name, [*digests, repr(sorted(arguments.items()))])
    return module


def _run(file: Path, name: str) -> Any:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(__file__=str(file), __path__=[str(file.parent)], __package__=name)
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _as_its_script(file: Path) -> Iterator[list[str]]:
    """Let it import what lies beside it, as under its train.py. Yields the digests of all that."""
    folder = file.parent
    roots = [folder, *(folder.parents[:1] if (folder / "__init__.py").exists() else [])]
    beside = {path.stem for path in folder.glob("*.py")}
    beside |= {path.parent.name for path in folder.glob("*/__init__.py")}
    # Another fork, or the user's program, may have modules of those names.
    others = {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in beside}
    before, path = set(sys.modules), sys.path
    digests: list[str] = []
    sys.path = [*map(str, roots), *path]
    try:
        with redirect_stdout(sys.stderr), torch.random.fork_rng([]):
            yield digests
        digests += sorted(_digests_of(sys.modules.keys() - before, within=roots[-1]))
    except (Exception, SystemExit) as error:  # it is their code
        problem = f"{file} does not build a GPT from a GPTConfig ({cause_of(error)})"
        raise ValueError(f"{problem}: mend it, or give another `model`") from error
    finally:
        sys.path = path
        sys.modules.update(others)


def _digests_of(modules: set[str], within: Path) -> Iterator[str]:
    for name in modules:
        file = Path(vars(sys.modules[name]).get("__file__") or "")
        is_its_own = file.is_relative_to(within) and "site-packages" not in file.parts
        if is_its_own and file.suffix == ".py":
            yield digest_of(file.read_bytes())
