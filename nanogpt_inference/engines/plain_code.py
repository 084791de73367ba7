"""Is this the code that the fused kernels copy?

Comparing logits cannot tell, because both sides would run the edited model.py. So we know the file
by a digest of its syntax tree, which leaves out comments, docstrings and layout.
"""

import functools
import inspect
import textwrap
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn import functional as F

from nanogpt_inference import model as model_py
from nanogpt_inference.backends import linear
from nanogpt_inference.loading.syntax import digest_of, reached_digest

DIGEST = "d6515bdc97cf152f"  # change it only if the kernels still compute what model.py does
DRAW_DIGEST = "282afffb603a998e"  # of `Batch.draw` alone
SAMPLER_DIGEST = "d66de2782407a7db"  # of all that an `Engine` reaches
METHODS = ("__call__", "_call_impl", "forward", "hidden", "head", "prefill", "decode")  # of a pass


SOURCE = Path(model_py.__file__).read_bytes()  # of the file that we run
FOUND = digest_of(SOURCE)
IS_EDITED = FOUND != DIGEST
SAMPLER_IS_EDITED = IS_EDITED and reached_digest(SOURCE, "Engine") != SAMPLER_DIGEST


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
