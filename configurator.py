"""Settings from config files and `--key=value` flags, later ones overriding earlier ones.

Our commands describe their settings with a dataclass and call `parse`. nanoGPT's scripts run this
file through `exec`, to override their globals; the last lines serve them.
"""

import ast
import builtins
import dataclasses
import difflib
import os
import sys
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_EXPECTED = {bool: "True or False", int: "a whole number", float: "a number", str: "a string"}


def setting(default: Any, meaning: str, path: bool = False) -> Any:
    """A dataclass field with its line for --help.

    In a path, we expand ~ ourselves, because a shell does not do so after an equals sign.
    """
    return dataclasses.field(default=default, metadata={"meaning": meaning, "path": path})


def parse(settings: type, argv: list[str]) -> dict[str, Any]:
    """The values that the arguments give to fields of the dataclass `settings`."""
    types = {k: typing.get_args(t) or (t,) for k, t in typing.get_type_hints(settings).items()}
    defaults, given = dataclasses.asdict(settings()), dict[str, Any]()
    flagged = set()
    for key, value in _arguments(argv, types):
        if key is not None:
            several = list[str] in types[key] and key in flagged and value != ""  # a repeated flag
            given[key] = [*_as_list(given[key]), value] if several else value
            flagged.add(key)
            continue
        if value in ("--help", "-h"):
            _print_help(settings)
            raise SystemExit(0)
        # The file can read the settings so far, as built-ins. Its globals are what it assigns.
        found: dict[str, Any] = {"__builtins__": vars(builtins) | defaults | given}
        _run_file(value, found)
        for name in found.keys() & types.keys():
            kinds = [typing.get_origin(kind) or kind for kind in types[name]]
            if type(found[name]) not in kinds and not (type(found[name]) is int and float in kinds):
                raise ValueError(f"{value}: {name} must be {_EXPECTED[kinds[0]]}")
            given[name] = found[name]
            flagged.discard(name)
        if unused := [k for k, v in found.items() if k not in types and type(v) in _EXPECTED]:
            _refuse_misspelt(value, unused, types)
            print(f"{value}: not settings, so ignored: {', '.join(unused)}", file=sys.stderr)
    paths = [field.name for field in dataclasses.fields(settings) if field.metadata.get("path")]
    return {
        key: os.path.expanduser(value) if key in paths else value for key, value in given.items()
    }


def _refuse_misspelt(path: str, names: list[str], settings: Iterable[str]) -> None:
    """A name that is almost a setting's, and that the file never reads, was meant as that."""
    tree = ast.parse(Path(path).read_bytes())
    read = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Load}
    for name in names:
        if name not in read and (close := difflib.get_close_matches(name, settings, 1, 0.85)):
            raise ValueError(f"{path}: unknown setting {name}: did you mean {close[0]}?")


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _print_help(settings: type) -> None:
    """The class may have `GROUPS`: for each heading, the names of the settings under it."""
    fields = {field.name: field for field in dataclasses.fields(settings)}
    print(f"{settings.__doc__}\n\nArguments are config files (Python) and flags.")
    for heading, names in getattr(settings, "GROUPS", {}).items():
        _print_flags(heading, [fields.pop(name) for name in names.split()])
    if fields:
        _print_flags("Flags", list(fields.values()))


def _print_flags(heading: str, fields: list[dataclasses.Field]) -> None:
    print(f"\n{heading}:")
    for field in fields:
        print(f"  {f'--{field.name}={field.default!r}':<26} {field.metadata.get('meaning', '')}")


def _arguments(argv: list[str], types: dict[str, tuple]) -> Iterator[tuple[str | None, Any]]:
    """(key, value) for each flag, and (None, argument) for a config file or --help."""
    rest = list(argv)
    while rest:
        argument = rest.pop(0)
        if argument == "--help" or not argument.startswith("--"):
            yield None, argument
            continue
        flag, equals, text = argument.partition("=")
        key = flag[2:].replace("-", "_")
        if key not in types:
            close = difflib.get_close_matches(key, types, n=1)
            known = ", ".join(name for name in types if not name.startswith("_"))
            hint = f"did you mean --{close[0]}?" if close else f"the settings are {known}"
            raise ValueError(f"unknown setting {flag}: {hint}")
        if not equals:
            if bool in types[key] and not (rest and rest[0].lower() in ("true", "false", "1", "0")):
                text = "True"
            elif rest and not rest[0].startswith("--"):
                text = rest.pop(0)
            else:
                raise ValueError(f"{flag} needs a value, as in {flag}=VALUE")
        yield key, _convert(key, text, types[key])


def _convert(key: str, text: str, kinds: tuple) -> Any:
    """The setting's type decides how text is read, so --start=123 stays a string."""
    if str in kinds:
        return text
    if type(None) in kinds and text.lower() == "none":
        return None
    try:
        if bool in kinds:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        return kinds[0](text)
    except (KeyError, ValueError):
        raise ValueError(f"--{key} must be {_EXPECTED[kinds[0]]}, not {text!r}") from None


def _run_file(path: str, scope: dict[str, Any]) -> None:
    if not Path(path).is_file():
        raise ValueError(f"there is no config file {path!r}; flags look like --key=value")
    if not path.endswith(".py") and _is_data(Path(path).read_bytes()):
        raise ValueError(
            f"{path} is no config file, which is Python that assigns settings, like top_k = 50; "
            "a file of prompts goes in --prompts=FILE"
        )
    try:
        exec(Path(path).read_bytes(), scope)
    except Exception as error:
        raise ValueError(f"config file {path} failed: {type(error).__name__}: {error}") from error


def _is_data(source: bytes) -> bool:
    """JSON and YAML often parse as Python, as bare values and annotations that set nothing."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return True
    for statement in statements:
        if not isinstance(statement, ast.Expr | ast.AnnAssign):
            return False
        assigns = isinstance(statement, ast.AnnAssign) and statement.value
        if assigns or isinstance(statement.value, ast.Call):
            return False
    return bool(statements)


def _override(scope: dict[str, Any], argv: list[str]) -> None:
    """nanoGPT's way: every plain global is a setting, typed by its current value."""
    types = {k: (type(v), type(None)) for k, v in scope.items() if type(v) in _EXPECTED}
    try:
        for key, value in _arguments(argv, types):
            if key is None:
                _run_file(value, scope)
            else:
                scope[key] = value
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


if not __name__.endswith("configurator"):  # not imported, but run through exec
    _override(globals(), sys.argv[1:])
