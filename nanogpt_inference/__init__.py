"""Fast sampling from GPT-2 and nanoGPT checkpoints: `load("gpt2").generate("Hello")`."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nanogpt_inference.api import LanguageModel, Sample, Score, load

__all__ = ["LanguageModel", "Sample", "Score", "load"]

# The wheel has model.py and the scripts in this folder. In a clone they lie in the one above.
_HERE = Path(__file__).parent
if not (_HERE / "model.py").exists():
    __path__.append(str(_HERE.resolve().parent))


def __getattr__(name: str) -> object:
    """Import torch only on first use, so that a command can set up Ctrl-C before that."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.api"), name)
