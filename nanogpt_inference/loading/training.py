"""Read what a training script saved. The weights matter, and not what is wrapped around them."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from nanogpt_inference.fork import names_a_fork
from nanogpt_inference.loading import fork_file, hub, nearby
from nanogpt_inference.loading.weights import (
    SavedConfig,
    adopt,
    copies,
    load_exactly,
    read_tensors,
    saved_fields,
    sizes_of,
    state_dict_in,
    unwrapped_weights,
)
from nanogpt_inference.model import GPT, GPTConfig

ARGUMENTS = ("model_args", "model_config")  # keys that hold the model's arguments, and no others
SETTINGS = ("config", "hyper_parameters", "hparams", "args", "cfg")  # that hold all of a run's
KNOWN = {field.name for field in fields(GPTConfig)}


class Checkpoint(NamedTuple):
    model: nn.Module  # our GPT, or a fork's
    dataset: str | None
    val_loss: float | None


def read_checkpoint(path: Path, code: str = "auto") -> Checkpoint:
    """`code` is a fork's file, or "" for ours, or "auto" for ours unless a fork's lies near."""
    saved = read_tensors(path)
    has_arguments = isinstance(saved, Mapping) and "model_args" in saved
    model: nn.Module
    if names_a_fork(code):
        if not has_arguments:
            raise ValueError(f"{path} has no model_args to build a fork from: leave `model` out")
        arguments = _as_dict(saved["model_args"])
        model = fork_file.build(Path(code).expanduser(), arguments, saved.get("model"))
    elif has_arguments:
        model = _on_our_code(saved, path, nearby.config_for(path) if code == "auto" else {})
    else:
        model = _gpt2(saved, path, {})

    loss = saved.get("best_val_loss", saved.get("val_loss"))
    has_loss = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1)
    dataset = _as_dict(saved.get("config")).get("dataset")
    return Checkpoint(model, dataset, float(loss) if has_loss else None)


def _on_our_code(saved: Any, path: Path, defaults: dict[str, Any]) -> GPT:
    """If model.py was edited, it may have other tensors and arguments than GPT-2."""
    try:
        return _gpt2(saved, path, defaults)
    except ValueError as error:
        if nearby.our_digest() in nearby.RELEASED:
            raise ValueError(f"{error}; if it is a fork's, name its code with `model`") from error
    try:
        model = GPT(GPTConfig(**_as_dict(saved["model_args"])))
    except TypeError as error:
        raise ValueError(f"the model_args of {path} do not fit model.py: {error}") from error
    load_exactly(model, saved.get("model"), "model.py")
    return model


def _gpt2(saved: Any, path: Path, defaults: dict[str, Any]) -> GPT:
    state = state_dict_in(saved, str(path))
    weights = copies(unwrapped_weights(state, str(path)))
    arguments = _arguments(saved, path, weights)
    if arguments is None:
        return adopt(hub.read_config(str(path.parent)), weights)
    if unknown := arguments.keys() - KNOWN:
        names = ", ".join(sorted(map(str, unknown)))
        raise ValueError(f"{path} describes another model than GPT-2, with {names}")
    return adopt(GPTConfig(**defaults | arguments | saved_fields(state)), weights)


def _as_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, SavedConfig):
        return vars(value)
    return dict(value) if isinstance(value, Mapping) else {}


def _arguments(saved: Any, path: Path, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    """GPTConfig's fields, or None if Hugging Face's config.json has them.

    The weights show all sizes but the number of heads.
    """
    sizes = sizes_of(weights)
    for key in ARGUMENTS:
        if "n_head" in (arguments := _as_dict(saved.get(key))):
            return sizes | arguments
    if type(config := saved.get("config")) is SavedConfig and "n_head" in vars(config):
        is_build_nanogpts = "bias" not in vars(config)
        return sizes | {"gelu": "tanh" if is_build_nanogpts else "exact"} | vars(config)

    config_file = path.with_name("config.json")
    if hub.has_their_config(path.parent):
        return None
    places = [_as_dict(saved.get(key)) for key in SETTINGS]
    places += [_as_dict(inner) for place in places for inner in place.values()]
    places.append(hub.read_json(config_file) if config_file.is_file() else {})
    for settings in places:
        if "n_head" in settings:
            is_the_models = settings.keys() <= KNOWN or "gelu" in settings  # or `eps` may be Adam's
            names = settings.keys() & ({"n_head", "gelu", "eps"} if is_the_models else {"n_head"})
            return sizes | {name: settings[name] for name in names}
    found = f"{sizes['n_layer']} layers of width {sizes['n_embd']}"
    raise ValueError(
        f"{path} has the weights of {found}, but no model_args with their n_head: "
        f'write {{"n_head": N}} to {config_file}'
    )
