"""Know code by a digest of its syntax tree, which leaves out comments, docstrings and layout."""

import ast
import copy
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

# Every checkpoint of nanoGPT's has these, so their defaults in GPTConfig decide nothing.
SAVED_FIELDS = {"n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size", "dropout"}


def digest_of(source: bytes) -> str:
    return _digest(_outline(ast.parse(source)))


def _digest(outline: Any) -> str:
    return hashlib.blake2b(repr(outline).encode(), digest_size=8).hexdigest()


def _outline(node: Any) -> Any:
    """As `ast.dump`, but the same in every Python: empty fields, which come and go, are dropped."""
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.AST):
        fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, [(name, _outline(value)) for name, value in fields]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


# ---- Only what a call can reach ----


class Part(NamedTuple):
    """A statement at the top of a file, or in a class there."""

    names: set[str]  # at the top: those that it defines or may change
    node: ast.AST
    method: str = ""


def reached_digest(source: bytes, root: str) -> str | None:
    """Of the code that a call of the class `root` can run. None if the file has no such name.

    A method counts if it is a `forward`, or if other code that counts names it. What only
    `__init__` names does not count: it gives first values, which a checkpoint replaces.
    """
    parts = [part for statement in ast.parse(source).body for part in _parts_of(statement)]
    if not any(root in part.names for part in parts):
        return None
    names, methods = {root, "*"}, {"", "forward"}
    counted: list[Part] = []
    while new := [p for p in parts if p not in counted and _counts(p, names, methods)]:
        counted += new
        for part in new:
            names |= _names_in(part.node)
            if part.method != "__init__":
                methods |= {n.attr for n in ast.walk(part.node) if isinstance(n, ast.Attribute)}
    return _digest(sorted(repr((sorted(p.names), _outline(p.node))) for p in counted))


def _counts(part: Part, names: set[str], methods: set[str]) -> bool:
    return bool(part.names & names) and (part.method in methods or part.method.startswith("__"))


def _parts_of(statement: Any) -> Iterator[Part]:
    if isinstance(statement, ast.ClassDef):
        yield Part({statement.name}, _with(statement, body=[]))
        for member in statement.body:
            field = _names_in(member.target) if isinstance(member, ast.AnnAssign) else set()
            if not field & SAVED_FIELDS and not _is_docstring(member):
                yield Part({statement.name}, member, getattr(member, "name", ""))
    elif isinstance(statement, ast.FunctionDef):
        yield Part({statement.name}, statement)
    elif isinstance(statement, ast.Import | ast.ImportFrom):
        for alias in statement.names:
            yield Part(_names_in(alias), _with(statement, names=[alias]))
    elif isinstance(statement, ast.Assign):
        yield Part(_names_in(ast.Tuple(statement.targets)), statement)
    elif not (isinstance(statement, ast.If) and "__name__" in _names_in(statement.test)):
        yield Part(_names_in(statement), statement)  # it may change anything that it mentions


def _with(node: ast.AST, **fields: Any) -> ast.AST:
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def _names_in(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.add(node.name)
    return names
