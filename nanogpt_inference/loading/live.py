"""Take a model that is in memory: as our GPT if it computes GPT-2, and else as a fork."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogpt_inference.common import device_of, dtype_of, round_up
from nanogpt_inference.fork import Fork, copied
from nanogpt_inference.loading import forks, half, hub
from nanogpt_inference.loading.probing import (
    differ,
    distance,
    is_from_transformers,
    logits_of,
    probe_text,
    probing,
)
from nanogpt_inference.loading.weights import (
    adopt,
    check_tied,
    copies,
    load_exactly,
    refuse_shards,
    saved_fields,
    sizes_of,
    unwrapped_weights,
)
from nanogpt_inference.model import GELUS, GPT, GPTConfig

PROBE_TOKENS = 512  # or else one window


class Original(NamedTuple):
    """Of a GPT that stands for someone's class. New weights or a flag may make the two differ."""

    shell: Any  # their module, less its weights
    flags: list[tuple[str, dict, set[str]]]  # a part's path, our attributes there, and theirs alone


_ORIGINALS: WeakKeyDictionary[nn.Module, Original] = WeakKeyDictionary()


def unwrapped(module: nn.Module) -> Any:
    """The model inside torch.compile or DistributedDataParallel."""
    for name in ("_orig_mod", "module"):
        if (inner := module._modules.get(name)) is not None and "config" not in vars(module):
            return unwrapped(inner)
    return module


def _name_of(theirs: Any) -> str:
    return f"this {type(theirs).__name__}"


def token_settings(theirs: Any) -> dict[str, Any]:
    """Its start and end tokens, as far as it names them."""
    config = getattr(theirs, "generation_config", None) or getattr(theirs, "config", None)
    return {name: getattr(config, name) for name in hub.TOKEN_SETTINGS if hasattr(config, name)}


def _settings_of(theirs: Any) -> dict[str, Any]:
    """The fields of GPTConfig that weights cannot show, as far as the module tells them."""
    config: Any = getattr(theirs, "config", None)
    if is_from_transformers(theirs):
        fields = vars(config) | {"model_type": config.model_type}
        config = hub.config_of(fields, _name_of(theirs))
    if getattr(config, "n_head", None) is None:
        raise ValueError(f"expected a config.n_head in {_name_of(theirs)}")
    norm = next((part for key, part in theirs.named_modules() if key.endswith("ln_f")), None)
    settings = {"n_head": config.n_head}
    if eps := getattr(norm, "eps", None):  # nanoGPT's own norm has it in its code
        settings["eps"] = eps
    if getattr(config, "gelu", None) in GELUS.values():
        settings["gelu"] = config.gelu
    return settings


def copy_of(theirs: nn.Module) -> GPT | Fork:
    """In float32, on the same device. A GPT has only its tensors, until it is `confirmed`."""
    refuse_shards(theirs.state_dict(), _name_of(theirs))
    try:
        return _as_gpt2(theirs, copy=True)
    except ValueError as why_not:
        return forks.copy_of(theirs, why_not)


def _as_gpt2(theirs: Any, copy: bool) -> GPT:
    settings = _settings_of(theirs)
    weights = unwrapped_weights(theirs.state_dict(), _name_of(theirs))
    n_tokens = getattr(theirs.config, "n_tokens", None)
    config = GPTConfig(**sizes_of(weights), **settings, n_tokens=n_tokens)
    return adopt(config, copies(weights) if copy else weights).eval()


def confirmed(model: GPT | Fork, theirs: nn.Module, ends: Sequence[int]) -> GPT | Fork:
    """That GPT, with the GELU that fits, if it gives the module's own logits. Else a fork."""
    if isinstance(model, Fork):
        return model
    gelus = [model.config.gelu] if "gelu" in _settings_of(theirs) else ["exact", "tanh"]
    if why_not := _difference(model, theirs, gelus, ends):
        return forks.copy_of(theirs, why_not)
    if type(theirs) is not GPT and not is_from_transformers(theirs):
        with suppress(TypeError, RuntimeError):  # some modules cannot be copied
            _ORIGINALS[model] = _original(theirs, model)
    return model


def _original(theirs: nn.Module, model: GPT) -> Original:
    shell = copied(theirs, lambda p: torch.empty_like(p, device="meta"))
    its, ours = _attributes(shell), _attributes(model)
    flags = [(path, ours[path], its[path].keys() - ours[path]) for path in its.keys() & ours]
    return Original(shell, flags)


def _attributes(module: Any) -> dict[str, dict]:
    parts = dict(module.named_modules(), config=module.config)
    return {path: getattr(part, "__dict__", {}) for path, part in parts.items()}


@torch.inference_mode(False)
def with_their_flags(model: nn.Module) -> nn.Module | None:
    """If a flag that only their class reads was set on our GPT: their module, with that flag."""
    found = {}
    for path, ours, names in _ORIGINALS[model].flags if model in _ORIGINALS else ():
        if set_by_the_user := names & ours.keys():
            found[path] = {name: ours[name] for name in set_by_the_user}
    theirs = _on_their_code(model, model.state_dict()) if found else None
    if theirs is not None:
        for path, flags in found.items():
            _attributes(theirs)[path].update(flags)
    return theirs


def _difference(model: GPT, theirs: nn.Module, gelus: list[str], ends: Sequence[int]) -> str | None:
    """Over whole windows, beyond rounding. The model is left with the GELU that fits best."""
    config = model.config
    windows = max(1, PROBE_TOKENS // config.block_size)
    text = probe_text(config, windows * config.block_size, ends).view(windows, -1)
    text = text.to(device_of(model))
    try:
        exact = [logits[..., : config.n_tokens] for logits in logits_of(theirs, text)]
    except ValueError as error:
        return str(error)
    ours = {}
    for config.gelu in gelus:
        with probing(model):
            ours[config.gelu] = model(text, text)[0][..., : config.n_tokens]
    config.gelu = min(gelus, key=lambda gelu: distance(ours[gelu], exact[1]))
    if differ(ours[config.gelu][:, -1], exact[0]) or differ(ours[config.gelu], exact[1]):
        has_hooks = any(m._forward_hooks or m._forward_pre_hooks for m in theirs.modules())
        return "its logits differ" + ", and it has hooks" * has_hooks
    return None


@torch.inference_mode(False)
def update(model: GPT | Fork, source: Any, ends: Sequence[int]) -> nn.Module | None:
    """Copy new weights to where the model's are. Nothing changes unless all of them fit.

    If the model would not compute what the source does, return a module to load in its place.
    """
    theirs = unwrapped(source) if isinstance(source, nn.Module) else None
    if isinstance(model, Fork):
        return forks.update(model, source if theirs is None else theirs, ends)
    settings = saved_fields(source) if theirs is None else _settings_of(theirs)
    weights = unwrapped_weights(source if theirs is None else theirs.state_dict(), "the source")
    _check_shapes(model, weights)
    for name in ("n_head", "gelu", "eps"):
        ours = getattr(model.config, name)
        if settings.get(name, ours) != ours:
            problem = f"the new weights are for {name}={settings[name]}, and the old for {ours}"
            raise ValueError(f"{problem}: load them as a new model")
    if theirs is None:
        theirs = _on_their_code(model, source)
    if theirs is not None and not _still_computes(model, theirs, ends):
        return theirs
    check_tied(weights)
    _take(model, weights)
    return None


def _on_their_code(model: nn.Module, state: Mapping[str, Tensor]) -> nn.Module | None:
    """The module that the model was loaded from, with these weights, if they are for that."""
    if model in _ORIGINALS:
        with suppress(ValueError):
            place: Any = {"device": device_of(model), "dtype": torch.float32}
            theirs = copied(_ORIGINALS[model].shell, lambda p: torch.empty_like(p, **place))
            load_exactly(theirs, state, "its class")
            return theirs.to(device_of(model))
    return None


def _still_computes(model: GPT, theirs: nn.Module, ends: Sequence[int]) -> bool:
    """Is it GPT-2, as the model is? Some edits show only once they have trained."""
    try:
        twin = _as_gpt2(theirs, copy=False)
    except ValueError:
        return False
    twin.config.n_tokens = model.config.n_tokens
    return not _difference(twin, theirs, [model.config.gelu], ends)


@torch.no_grad()
def _take(model: GPT, weights: dict[str, Tensor]) -> None:
    wte = weights["transformer.wte.weight"]
    wte = wte[: model.config.vocab_size]  # without any padding beyond ours
    if missing := model.config.vocab_size - len(wte):
        wte = F.pad(wte, (0, 0, 0, missing))
    weights["transformer.wte.weight"] = weights["lm_head.weight"] = wte
    _widen_what_would_not_fit(model, weights)
    with torch.inference_mode():  # in which tensors of either mode may be changed
        model.load_state_dict(weights)


def _check_shapes(model: GPT, weights: dict[str, Tensor]) -> None:
    config = model.config
    ours = model.state_dict()
    ours.pop("lm_head.weight", None)
    for name, p in ours.items():
        fits = name in weights and weights[name].shape == p.shape
        if name == "transformer.wte.weight" and weights[name].shape[1:] == p.shape[1:]:
            rows = len(weights[name])  # whose padding may differ
            fits = config.unpadded_vocab_size <= rows <= len(p) or rows == round_up(len(p), 64)
        if not fits:
            raise ValueError(f"expected new weights with {name} of shape {tuple(p.shape)}")
    if extra := weights.keys() - ours.keys() - {"lm_head.weight"}:
        raise ValueError(f"expected new weights like the old ones, but found {min(extra)}")


@torch.inference_mode(False)
def _widen_what_would_not_fit(model: GPT, weights: dict[str, Tensor]) -> None:
    if dtype_of(model) != torch.float32:
        return
    for name, p in model.named_parameters():
        if p.dtype == torch.float16 and not half.fits_float16(weights[name]):
            p.data = p.data.float()
