"""Fast sampling from GPT-2 and nanoGPT checkpoints: `load("gpt2").generate("Hello")`."""

from pathlib import Path

# The wheel has model.py and the scripts in this folder. In a clone they lie in the one above.
_HERE = Path(__file__).parent
if not (_HERE / "model.py").exists():
    __path__.append(str(_HERE.resolve().parent))

from nanogpt_inference.api import LanguageModel, Sample, Score, load  # noqa: E402

__all__ = ["LanguageModel", "Sample", "Score", "load"]
