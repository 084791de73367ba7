"""Take the weights of a model that is in memory, and check that we compute what it computes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogpt_inference.common import device_of, dtype_of, round_up
from nanogpt_inference.loading import half, hub
from nanogpt_inference.loading.weights import (
    adopt,
    check_tied,
    copies,
    saved_fields,
    sizes_of,
    unwrapped_weights,
)
from nanogpt_inference.model import GELUS, GPT, GPTConfig

PROBE_TOKENS = 512


def unwrapped(module: nn.Module) -> Any:
    """The model inside torch.compile or DistributedDataParallel."""
    for name in ("_orig_mod", "module"):
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def _name_of(theirs: Any) -> str:
    return f"this {type(theirs).__name__}"


def is_from_transformers(theirs: Any) -> bool:
    return hasattr(theirs, "save_pretrained") and hasattr(theirs.config, "model_type")


def _settings_of(theirs: Any) -> dict[str, Any]:
    """The fields of GPTConfig that weights cannot show, as far as the module tells them."""
    config: Any = getattr(theirs, "config", None)
    if is_from_transformers(theirs):
        fields = vars(config) | {"model_type": config.model_type}
        config = hub.config_of(fields, _name_of(theirs))
    if getattr(config, "n_head", None) is None:
        problem = f"{_name_of(theirs)} has no config.n_head"
        raise ValueError(f"expected a GPT like nanoGPT's, but {problem}")
    norm = next((part for key, part in theirs.named_modules() if key.endswith("ln_f")), None)
    settings = {"n_head": config.n_head}
    if eps := getattr(norm, "eps", None):  # nanoGPT's own norm has it in its code
        settings["eps"] = eps
    if getattr(config, "gelu", None) in GELUS.values():
        settings["gelu"] = config.gelu
    return settings


@torch.inference_mode(False)
def copy_of(module: nn.Module) -> GPT:
    """A float32 copy on the same device. It is refused unless it gives the module's own logits."""
    theirs = unwrapped(module)
    settings = _settings_of(theirs)
    weights = unwrapped_weights(theirs.state_dict(), _name_of(theirs))
    n_tokens = getattr(theirs.config, "n_tokens", None)
    model = adopt(GPTConfig(**sizes_of(weights), **settings, n_tokens=n_tokens), copies(weights))
    _match(model.eval(), theirs, [settings["gelu"]] if "gelu" in settings else ["exact", "tanh"])
    return model


@torch.no_grad()
def _match(model: GPT, theirs: nn.Module, gelus: list[str]) -> None:
    """Give the model the GELU that fits best, and refuse it if it still differs beyond rounding.

    Many edits to nanoGPT keep its tensors, so only running the module can show them.
    """
    config = model.config
    device = device_of(model)
    generator = torch.Generator().manual_seed(0)
    shape = (1, min(config.block_size, PROBE_TOKENS))
    probe = torch.randint(config.unpadded_vocab_size, shape, generator=generator, device="cpu")
    probe = probe.to(device)

    def centred(logits: Tensor) -> Tensor:
        logits = logits[..., : config.n_tokens].float()
        return logits - logits.mean(-1, keepdim=True)

    errors = {}
    with torch.autocast(device.type, enabled=False):
        expected = centred(_logits_of(theirs, probe))
        for config.gelu in gelus:
            ours = centred(model(probe, probe)[0][:, -expected.size(1) :])
            errors[config.gelu] = ((ours - expected).norm() / expected.norm()).item()
    config.gelu = min(errors, key=errors.__getitem__)

    rough = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if not errors[config.gelu] <= (3e-3 if rough else 2e-4):
        remedy = "sample with its own generate"
        if _has_hooks(theirs):
            remedy = "remove its hooks, and put them on the model that load gives"
        raise ValueError(
            f"{_name_of(theirs)} does not compute GPT-2: its logits differ from ours by "
            f"{errors[config.gelu]:.2%}, so {remedy}"
        )


def _logits_of(theirs: nn.Module, probe: Tensor) -> Tensor:
    """In float32 and without dropout. The module and torch's generators are left as they were."""
    modes = {part: part.training for part in theirs.modules()}
    widened = {key: p.float() for key, p in theirs.named_parameters() if p.dtype != torch.float32}
    try:
        for part in modes:
            part.training = False
        with torch.random.fork_rng([probe.device] if probe.is_cuda else []):
            if is_from_transformers(theirs):
                options = {"use_cache": False, "return_dict": True}
                return torch.func.functional_call(theirs, widened, probe, options).logits
            output = torch.func.functional_call(theirs, widened, (probe, probe))
        return output if isinstance(output, Tensor) else output[0]
    except Exception as error:  # it is their code
        problem = f"the forward of {_name_of(theirs)} gave no logits ({error!r})"
        raise ValueError(
            f"expected a GPT like nanoGPT's or a GPT2LMHeadModel, but {problem}"
        ) from error
    finally:
        for part, training in modes.items():
            part.training = training


def _has_hooks(theirs: nn.Module) -> bool:
    """Libraries also hook a module by giving it a `forward` of its own."""
    return any(
        part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
        for part in theirs.modules()
    )


@torch.no_grad()
def update(model: GPT, source: nn.Module | Mapping[str, Tensor]) -> None:
    """Copy new weights to where the model's are. Nothing changes unless all of them fit."""
    theirs = unwrapped(source) if isinstance(source, nn.Module) else None
    settings = saved_fields(source) if theirs is None else _settings_of(theirs)
    state = source if theirs is None else theirs.state_dict()
    weights = unwrapped_weights(state, "the source")
    _check_shapes(model, weights)
    check_tied(weights)
    for name in ("n_head", "gelu", "eps"):
        ours = getattr(model.config, name)
        if settings.get(name, ours) != ours:
            problem = f"the new weights are for {name}={settings[name]}, and the old for {ours}"
            raise ValueError(f"{problem}: load them as a new model")
    if theirs is not None and _has_hooks(theirs):
        copy_of(theirs)  # which compares its logits with ours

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
