"""Imports run one way, and each folder says what it is for."""

import ast

from helpers import ROOT

PACKAGE = ROOT / "nanogpt_inference"
ORDER = (
    "harness upgrade benchmark api terminal engines batching scoring prefix loading backends "
    "kernels checks json_rows fork common model configurator"
).split()


def imports_of(file):
    """The parts of the package that it imports when it runs."""
    tree = ast.parse(file.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING":
            node.body = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nanogpt_inference"):
            parts = node.module.split(".")[1:2] or [alias.name for alias in node.names]
            yield from parts


def test_imports_run_one_way_and_only_the_back_ends_call_kernels():
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if part == "__init__":
            continue
        allowed = set(ORDER[ORDER.index(part) :])
        if file.name in ("choice.py", "runners.py"):
            allowed.add("sample")  # for its table of engines
        if part not in ("backends", "kernels"):
            allowed.discard("kernels")
        assert set(imports_of(file)) <= allowed, file


def test_each_folder_names_a_file_to_read_first():
    for file in PACKAGE.glob("*/**/__init__.py"):
        text = " ".join(ast.get_docstring(ast.parse(file.read_text())).split())
        first = text.partition("Start reading at ")[2].split()[0].rstrip(".,")
        assert (file.parent / first).is_file(), file
