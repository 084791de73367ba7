"""Read what a training script saved. The weights matter, and not what is wrapped around them."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from nanogpt_inference.loading import hub
from nanogpt_inference.loading.weights import (
    SavedConfig,
    adopt,
    copies,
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
    model: GPT
    dataset: str | None
    val_loss: float | None


def read_checkpoint(path: Path) -> Checkpoint:
    saved = read_tensors(path)
    state = state_dict_in(saved, str(path))
    weights = copies(unwrapped_weights(state, str(path)))
    arguments = _arguments(saved, path, weights)
    if arguments is None:
        model = adopt(hub.read_config(str(path.parent)), weights)
    else:
        if unknown := arguments.keys() - KNOWN:
            raise ValueError(
                f"{path} describes another model, with {', '.join(sorted(map(str, unknown)))}: "
                "if it still computes GPT-2, build it in Python and pass it to load(model)"
            )
        model = adopt(GPTConfig(**arguments | saved_fields(state)), weights)

    loss = saved.get("best_val_loss", saved.get("val_loss"))
    has_loss = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1)
    dataset = _as_dict(saved.get("config")).get("dataset")
    return Checkpoint(model, dataset, float(loss) if has_loss else None)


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
    if isinstance(saved.get("config"), SavedConfig) and "n_head" in vars(saved["config"]):
        return sizes | {"gelu": "tanh"} | vars(saved["config"])  # as build-nanogpt saves it

    config_file = path.with_name("config.json")
    if hub.has_their_config(path.parent):
        return None
    places = [_as_dict(saved.get(key)) for key in SETTINGS]
    places += [_as_dict(inner) for place in places for inner in place.values()]
    places.append(hub.read_json(config_file) if config_file.is_file() else {})
    for settings in places:
        if "n_head" in settings:
            return sizes | {
                key: settings[key] for key in ("n_head", "gelu", "eps") if key in settings
            }
    found = f"{sizes['n_layer']} layers of width {sizes['n_embd']}"
    raise ValueError(
        f"{path} has the weights of {found}, but no model_args with their n_head: "
        f'write {{"n_head": N}} to {config_file}'
    )
