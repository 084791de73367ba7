"""Load a model together with its tokenizer, ready for inference."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from nanogpt_inference.backends.linear import use_cpu_layers
from nanogpt_inference.common import device_of
from nanogpt_inference.fork import Fork, names_a_fork
from nanogpt_inference.loading import forks, half, hub, live
from nanogpt_inference.loading.devices import placement
from nanogpt_inference.loading.hub import WEIGHTS, has_their_config, read_model
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.loading.tokenizer_search import Search
from nanogpt_inference.loading.training import read_checkpoint
from nanogpt_inference.model import GPT

CHECKPOINTS = (".pt", ".pth", ".ckpt")
OTHER_WEIGHTS = (".safetensors", ".bin")

Source = str | os.PathLike[str]


class Loaded(NamedTuple):
    model: Any  # a GPT or a Fork
    tokenizer: Tokenizer
    val_loss: float | None = None  # that training recorded


@torch.inference_mode(False)  # or the weights could not be changed outside that mode
def load(
    source: Source | nn.Module,
    device: str = "auto",
    dtype: str = "auto",
    tokenizer: Source | Tokenizer | None = None,
    code: str = "auto",
) -> Loaded:
    """From a hub name, a folder, a file or a live model. The weights keep their values.

    `code` is the argument `model`, which says whose code a checkpoint is for.
    """
    where, activations = placement(device, dtype)
    if not isinstance(source, nn.Module):
        loaded = _from_files(source, tokenizer, code, where)
    elif names_a_fork(code):
        raise ValueError("a model in memory has its code already: leave `model` out")
    else:
        theirs = live.unwrapped(source)
        search = Search(tokenizer, live.token_settings(theirs))
        loaded = _from_memory(theirs, partial(search.for_module, theirs))
        if device == "auto" and device_of(loaded.model).type == "cuda":  # on its own card
            where, activations = placement(str(device_of(loaded.model)), dtype)
    model = loaded.model
    if len(loaded.tokenizer.pieces) < model.config.unpadded_vocab_size:
        model.config.n_tokens = len(loaded.tokenizer.pieces)
    if where.type == "cpu":
        half.use_one_thread_after_a_fork()
    if isinstance(model, Fork):
        model = forks.prepared(model, where, activations, is_auto=dtype in ("auto", "int8"))
    else:
        prepare(model, where, activations)
    return loaded._replace(model=model)


def prepare(model: GPT, device: torch.device, activations: torch.dtype) -> None:
    model.to(device, activations).eval()
    if device.type == "cpu":
        use_cpu_layers(model)


def source_of(init_from: str, out_dir: str) -> Source:
    """What nanoGPT's two flags name. "resume" means `out_dir`, which is never on the hub."""
    if init_from != "resume":
        if out_dir not in ("out", init_from) and Path(out_dir, "ckpt.pt").is_file():
            problem = f"`init_from` names {init_from}, and `out_dir` another model"
            raise ValueError(f"{problem}: give `init_from`=resume for that, or `out_dir`=out")
        return init_from
    if not out_dir or not Path(out_dir).exists():
        raise ValueError(f"there is no folder or file {out_dir}: check the path")
    checkpoint = Path(out_dir, "ckpt.pt")  # even beside Hugging Face's weights
    return checkpoint if checkpoint.is_file() else out_dir


def _from_memory(theirs: nn.Module, tokenizer_for: Callable[[int], Tokenizer]) -> Loaded:
    model = live.copy_of(theirs)
    tokenizer = tokenizer_for(model.config.unpadded_vocab_size)
    return Loaded(live.confirmed(model, theirs, tokenizer.ends), tokenizer)


def _from_files(given: Source, tokenizer: Any, code: str, device: torch.device) -> Loaded:
    if not isinstance(given, str | os.PathLike) or not given:
        raise ValueError(f"the model must be given as a name or a path, not {given!r}")
    path = Path(given).expanduser()
    could_be_on_the_hub = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(given))
    if not path.exists() and (path.suffix in CHECKPOINTS or not could_be_on_the_hub):
        raise ValueError(f"there is no folder or file {given}: check the path")

    if file := _checkpoint_at(path):
        module, dataset, val_loss = read_checkpoint(file, code)
        search = Search(tokenizer, hub.token_settings(file.parent))
        tokenizer_for = partial(search.for_checkpoint, file.parent, dataset)
        if isinstance(module, GPT):
            return Loaded(module, tokenizer_for(module.config.vocab_size), val_loss)
        return _from_memory(module.to(device), tokenizer_for)._replace(val_loss=val_loss)
    if names_a_fork(code):
        raise ValueError(f"{given} is no checkpoint of a fork's: name that, or leave `model` out")

    name = str(given) if not path.exists() else str(path.parent if path.is_file() else path)
    is_whole_weights = path.is_file() and path.name != "config.json" and "-of-" not in path.name
    model = read_model(name, path if is_whole_weights else None)
    folder = hub.pretrained_file(name, "config.json").parent
    hub.mention_generation_settings(name, folder)
    search = Search(tokenizer, hub.token_settings(folder))
    return Loaded(model, search.for_hugging_face(name, model.config.vocab_size))


def _checkpoint_at(path: Path) -> Path | None:
    """The training checkpoint that a path means, or None if it means a Hugging Face model."""
    if path.is_file():
        named_like_theirs = path.suffix == ".safetensors" or path.name.startswith("pytorch_model")
        theirs = path.suffix == ".json" or (named_like_theirs and has_their_config(path.parent))
        return None if theirs else path
    has_theirs = has_their_config(path) and any((path / name).is_file() for name in WEIGHTS)
    if (path / "ckpt.pt").is_file() and not has_theirs:
        return path / "ckpt.pt"
    if has_theirs or not path.is_dir():
        return None

    visible = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    found = [file for file in visible if file.suffix in CHECKPOINTS]
    found = found or [file for file in visible if file.suffix in OTHER_WEIGHTS]
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise ValueError(f"{path} holds several checkpoints: name one of {names}")
    if not found and not (path / "config.json").is_file():
        problem = f"there is no checkpoint or config.json in {path}"
        raise ValueError(f"{problem}: name a model's folder or file")
    return found[0] if found else None
