"""Is the model's code still the code that the fused kernels copy?

Comparing logits cannot tell, because both sides would run the edited model.py. So each method has
a digest of its syntax tree here, which leaves out comments, docstrings and layout.
"""

import ast
import hashlib
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn import functional as F

from nanogpt_inference import model as model_py
from nanogpt_inference.backends.linear import Linear

# Change a digest only if the kernels still compute what that method computes.
DIGESTS = {
    "LayerNorm.forward": "47d6ce08",
    "CausalSelfAttention.forward": "5613d455",
    "CausalSelfAttention.attend": "5108e421",
    "MLP.forward": "1be5daf5",
    "Block.forward": "aa511dd8",
    "GPT.forward": "9554aee2",
    "GPT.hidden": "84400bf4",
    "GPT.head": "207d989a",
    "GPT.prefill": "13e5e812",
    "GPT.decode": "7a55dc57",
    "Slots.attend": "636178fc",
    "_attend_by_matmuls": "bb915be0",
}


def digests_of(source: bytes) -> dict[str, str]:
    """Of each function and method in the text of a model.py."""
    functions = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            functions[node.name] = node
        if isinstance(node, ast.ClassDef):
            methods = [method for method in node.body if isinstance(method, ast.FunctionDef)]
            functions |= {f"{node.name}.{method.name}": method for method in methods}
    return {
        name: hashlib.blake2b(repr(_outline(node)).encode(), digest_size=4).hexdigest()
        for name, node in functions.items()
        if name in DIGESTS
    }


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


def _place_of(name: str) -> tuple[Any, str]:
    """The class or module that has this function, and the function's own name."""
    owner, _, function = name.rpartition(".")
    return getattr(model_py, owner, None) if owner else model_py, function


def _code_at(owner: Any, name: str) -> Any:
    function = getattr(owner, name, None)
    return getattr(function, "__code__", function)  # a function in C has no code object


def _edits_in_the_file() -> dict[str, str | None]:
    """Each edited method, with its new digest. One that was replaced from elsewhere has none."""
    file = model_py.GPT.__init__.__code__.co_filename
    found = digests_of(Path(model_py.__file__).read_bytes())
    edits: dict[str, str | None] = {}
    for name, digest in DIGESTS.items():
        if getattr(_code_at(*_place_of(name)), "co_filename", None) != file:
            edits[name] = None
        elif found.get(name) != digest:
            edits[name] = found.get(name)
    return edits


EDITS = _edits_in_the_file()

# Code can also be replaced while Python runs, as in `MLP.forward = mine`.
_PLACES = [
    *map(_place_of, DIGESTS),
    *[(layer, "forward") for layer in (nn.Linear, Linear, nn.Embedding, nn.Dropout)],
    *[(F, name) for name in ("gelu", "layer_norm", "linear", "scaled_dot_product_attention")],
]
_CODE_AT_IMPORT = [(owner, name, _code_at(owner, name)) for owner, name in _PLACES]


def edit() -> str | None:
    """What was edited, if anything."""
    if EDITS:
        return f"{min(EDITS)} in model.py was edited"
    for owner, name, code in _CODE_AT_IMPORT:
        if _code_at(owner, name) is not code:
            return f"{owner.__name__}.{name} was replaced"
    return None
