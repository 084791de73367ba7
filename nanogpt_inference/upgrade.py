"""Rewrite a pickle from before 0.4.0 so that it opens: python -m nanogpt_inference.upgrade OLD NEW

OLD is what `pickle` or `torch.save` wrote, and NEW is written in the same way. Opening a pickle can
run code, so upgrade only your own.

The data stays: models, tokenizers, samples, scores, and whatever else was saved beside them. The
machinery that those releases pickled too, such as engines, is left behind.
"""

import io
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from nanogpt_inference import model as model_py
from nanogpt_inference.api import LanguageModel, Sample, Score
from nanogpt_inference.backends.linear import Linear, use_cpu_layers
from nanogpt_inference.common import device_of, dtype_of
from nanogpt_inference.engines.choice import LoadOptions, names
from nanogpt_inference.loading import half, tokenizer
from nanogpt_inference.terminal.command import one_line_errors

OUR_MODULES = "nanogpt_inference model sample checkpoint completion engines fused tokenizer".split()

# Each of these classes is made from what was pickled under its name, and then becomes today's.


class GPT(model_py.GPT):
    def __setstate__(self, state: dict[str, Any]) -> None:
        centre = state.pop("centre", torch.zeros(()))
        state.pop("int8", None)
        super().__setstate__(state)
        self.__class__ = model_py.GPT  # type: ignore[assignment]
        hooks = self._load_state_dict_post_hooks  # int8 had one, to round the weights
        for key in [key for key, hook in hooks.items() if hook is SimpleNamespace]:
            del hooks[key]
        if self.lm_head.weight.is_floating_point():  # and not its int8 twin, which shares wte
            _as_stored(self, centre)


def _as_stored(model: Any, centre: Tensor) -> None:
    """They moved the mean of wte, its centre, over to wpe. On a GPU they also padded wte."""
    config = model.config
    wte, wpe = model.transformer.wte.weight, model.transformer.wpe.weight
    while len(wte) > config.unpadded_vocab_size and not wte[-1].any():
        wte.data = wte.data[:-1]
        config.vocab_size -= 1
    if config.n_tokens == config.vocab_size:
        config.n_tokens = None
    centre = centre.to(device_of(model))
    wte.data = (wte.data.float() + centre).to(dtype_of(model))
    wpe.data = (wpe.data.float() - centre).to(dtype_of(model))
    if device_of(model).type == "cpu":
        use_cpu_layers(model)


class LayerNorm(model_py.LayerNorm):
    def __setstate__(self, state: dict[str, Any]) -> None:
        shape = tuple(state["_parameters"]["weight"].shape)  # in 0.1.0 it was not torch's class
        super().__setstate__({"normalized_shape": shape, "elementwise_affine": True} | state)
        self.__class__ = model_py.LayerNorm  # type: ignore[assignment]


class HalfLinear(Linear):
    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop("stored")  # a tensor, or packed for FBGEMM
        super().__setstate__(state)
        if self.weight.is_meta:
            self.weight = nn.Parameter(stored if isinstance(stored, Tensor) else stored.unpack()[0])
        self.__class__ = Linear  # type: ignore[assignment]


class Owner(LanguageModel):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = LanguageModel  # type: ignore[assignment]
        engine = state.get("_chosen") or state["engine"]
        was_auto = engine == "fused" and not vars(state["decoder"].engine).get("asked_by_name")
        asked = "auto" if was_auto or engine not in names() else engine
        options = LoadOptions(state.get("_dtype", "float32"), asked)
        LanguageModel.__init__(self, state["model"], state["tokenizer"], options)
        self.name = str(state["name"])
        if options.dtype in ("auto", "int8"):
            half.use_half_weights(self.model)
        if draft := state.get("_draft"):
            self.draft = LanguageModel(draft.model, self.tokenizer, LoadOptions("int8"))


class Decoder(SimpleNamespace):
    def __init__(self, model: Any = None, engine: Any = None) -> None:
        super().__init__(model=model, engine=engine)

    def __reduce__(self) -> tuple:
        return SimpleNamespace, (), vars(self)


TODAYS: dict[str, Any] = {
    **vars(tokenizer),
    **vars(model_py),
    **{kind.__name__: kind for kind in (GPT, LayerNorm, HalfLinear, Linear, Decoder)},
    "LanguageModel": Owner,
    "Sample": Sample,
    "Score": Score,
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in OUR_MODULES:
            return super().find_class(module, name)
        return TODAYS.get(name, SimpleNamespace)  # which keeps the fields of any other object


def upgrade(old: Path, new: Path) -> None:
    if new.exists():
        raise ValueError(f"{new} exists already: name a new file")
    upgraded = io.BytesIO()
    with old.open("rb") as file:
        by_torch = file.read(2) == b"PK"  # it writes a zip file
        file.seek(0)
        try:
            if by_torch:
                torch.save(
                    torch.load(file, None, sys.modules[__name__], weights_only=False), upgraded
                )
            else:
                pickle.dump(Unpickler(file).load(), upgraded)
        except Exception as error:  # a pickle can raise nearly anything
            raise ValueError(f"cannot upgrade {old}: {type(error).__name__}: {error}") from error
    new.write_bytes(upgraded.getbuffer())


def main() -> None:
    with one_line_errors():
        if len(sys.argv) != 3:
            raise ValueError("give two files: python -m nanogpt_inference.upgrade OLD NEW")
        upgrade(Path(sys.argv[1]), Path(sys.argv[2]))


if __name__ == "__main__":
    main()
