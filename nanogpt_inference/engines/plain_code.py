"""Is this the code that the fused kernels copy?

Comparing logits cannot tell, because both sides would run the edited model.py. So we know the file
by a digest of its syntax tree, which leaves out comments, docstrings and layout.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn import functional as F

from nanogpt_inference import model as model_py
from nanogpt_inference.backends import linear

DIGEST = "d6515bdc97cf152f"  # change it only if the kernels still compute what model.py does
DRAW_DIGEST = "282afffb603a998e"  # of `Batch.draw` alone
METHODS = ("__call__", "_call_impl", "forward", "hidden", "head", "prefill", "decode")  # of a pass


def digest_of(source: bytes) -> str:
    return hashlib.blake2b(repr(_outline(ast.parse(source))).encode(), digest_size=8).hexdigest()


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


FOUND = digest_of(Path(model_py.__file__).read_bytes())  # in the file that we run
IS_EDITED = FOUND != DIGEST


def draw_digest() -> str:
    return digest_of(textwrap.dedent(inspect.getsource(model_py.Batch.draw)).encode())


def draw_is_edited() -> bool:
    return IS_EDITED and draw_digest() != DRAW_DIGEST


# Code can also be replaced while Python runs, as in `MLP.forward = mine`.
_FUNCTIONS = {
    name: getattr(F, name)
    for name in ("embedding", "gelu", "layer_norm", "linear", "scaled_dot_product_attention")
}


def replaced_code(classes: set[type]) -> str | None:
    """The first thing that these classes would run in a pass, and that is not the plain one."""
    for name, function in _FUNCTIONS.items():
        if getattr(F, name) is not function:
            return f"torch.nn.functional.{name} was replaced"
    for base in {base for kind in classes for base in kind.__mro__}:
        for name in vars(base).keys() & METHODS:
            if not _is_plain(vars(base)[name]):
                return f"{base.__name__}.{name} is not GPT-2's"
    return None


def _is_plain(function: Any) -> bool:
    """`import model` gives a second copy of our classes, so code is known by its file."""
    return hasattr(function, "__code__") and _is_plain_file(function.__code__.co_filename)


@functools.cache
def _is_plain_file(name: str) -> bool:
    file = Path(name)
    if name in (model_py.__file__, linear.__file__):
        return True
    if file.parent == Path(nn.modules.__file__).parent:
        return True
    return file.name == "model.py" and file.is_file() and digest_of(file.read_bytes()) == DIGEST
