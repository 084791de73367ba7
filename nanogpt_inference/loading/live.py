"""Take the weights of a model that is in memory, and check that we compute what it computes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nanogpt_inference.loading.weights import adopt, copies, sizes_of, unwrapped_weights
from nanogpt_inference.model import GPT, GPTConfig, device_of

PROBE_TOKENS = 512


def unwrapped(module: nn.Module) -> Any:
    """The model inside torch.compile or DistributedDataParallel."""
    for name in ("_orig_mod", "module"):
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def copy_of(module: nn.Module) -> GPT:
    """A float32 copy on the same device. It is refused unless it gives the module's own logits."""
    theirs = unwrapped(module)
    name = f"this {type(theirs).__name__}"
    n_head = getattr(getattr(theirs, "config", None), "n_head", None)
    if n_head is None:
        raise ValueError(f"expected a GPT like nanoGPT's, but {name} has no config.n_head")
    weights = unwrapped_weights(theirs.state_dict(), name)
    norms = [part for key, part in theirs.named_modules() if key.endswith("ln_f")]
    config = GPTConfig(
        **sizes_of(weights),
        n_head=n_head,
        eps=getattr(norms[0], "eps", 1e-5),  # nanoGPT's own norm has it in its code
        n_tokens=getattr(theirs.config, "n_tokens", None),
    )
    with torch.inference_mode(False):
        model = adopt(config, copies(weights))
    if isinstance(theirs, GPT):
        model.centre = theirs.centre
    _match(model.eval(), theirs)
    return model


@torch.no_grad()
def _match(model: GPT, theirs: nn.Module) -> None:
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
        for config.gelu in ("exact", "tanh"):
            ours = centred(model.head(model.hidden(probe)[:, -expected.size(1) :]))
            errors[config.gelu] = ((ours - expected).norm() / expected.norm()).item()
    config.gelu = min(errors, key=errors.__getitem__)

    rough = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if not errors[config.gelu] <= (3e-3 if rough else 2e-4):
        raise ValueError(
            f"this {type(theirs).__name__} does not compute GPT-2: its logits differ from ours by "
            f"{errors[config.gelu]:.2%}, so sample with its own generate"
        )


def _logits_of(theirs: nn.Module, probe: Tensor) -> Tensor:
    """In float32 and without dropout. The module and torch's generators are left as they were."""
    modes = {part: part.training for part in theirs.modules()}
    widened = {key: p.float() for key, p in theirs.named_parameters() if p.dtype != torch.float32}
    try:
        for part in modes:
            part.training = False
        with torch.random.fork_rng([probe.device] if probe.is_cuda else []):
            output = torch.func.functional_call(theirs, widened, (probe, probe))
        return output if isinstance(output, Tensor) else output[0]
    except Exception as error:  # it is their code
        call = f"{type(theirs).__name__}.forward(idx, targets)"
        raise ValueError(f"expected a GPT like nanoGPT's, but {call} failed: {error!r}") from error
    finally:
        for part, training in modes.items():
            part.training = training


@torch.no_grad()
def update(model: GPT, source: nn.Module | Mapping[str, Tensor]) -> None:
    """Copy new weights to where the model's are. Nothing changes unless all of them fit."""
    theirs = unwrapped(source) if isinstance(source, nn.Module) else None
    weights = unwrapped_weights(
        source if theirs is None else theirs.state_dict(), "the new weights"
    )
    config = model.config
    ours = dict(model.named_parameters())
    for name, p in ours.items():
        shapes = {tuple(p.shape)}
        if name == "transformer.wte.weight":  # whose padding may differ
            shapes = {(V, config.n_embd) for V in range(config.unpadded_vocab_size, len(p) + 1)}
        if name not in weights or weights[name].shape not in shapes:
            raise ValueError(f"expected new weights with {name} of shape {tuple(p.shape)}")
    if extra := weights.keys() - ours.keys() - {"lm_head.weight"}:
        raise ValueError(f"expected new weights like the old ones, but found {min(extra)}")

    model.load_state_dict({"lm_head.weight": weights["transformer.wte.weight"]} | weights)
    if isinstance(theirs, GPT) and theirs.centre.dim():
        model.centre = theirs.centre
