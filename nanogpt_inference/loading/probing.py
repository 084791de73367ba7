"""Learn what someone's module computes by running it. Many edits to nanoGPT keep its tensors."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from nanogpt_inference.checks import cause_of
from nanogpt_inference.common import device_of
from nanogpt_inference.fork import logits_in
from nanogpt_inference.model import GPTConfig


def is_from_transformers(theirs: Any) -> bool:
    return hasattr(theirs, "save_pretrained") and hasattr(theirs.config, "model_type")


def probe_text(config: GPTConfig, length: int, end_tokens: Sequence[int]) -> Tensor:
    """(1, length). Random ids would miss a model that treats an end token or a repeat apart."""
    V = config.unpadded_vocab_size
    special = [1, *end_tokens, 0, V - 1, 2, 2]
    others = random.Random(0).sample(range(V), min(V, length))  # a small vocabulary comes whole
    ids = special + others * (1 + length // V)
    return torch.tensor([ids[:length]], device="cpu") % V


@contextmanager
def probing(module: nn.Module) -> Iterator[None]:
    """Without dropout. The module's mode and torch's generators are left as they were."""
    device = device_of(module)
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            redirect_stdout(sys.stderr),
        ):
            yield
    except Exception as error:  # it is their code
        raise ValueError(f"its forward gave no logits ({cause_of(error)})") from error
    finally:
        for part, training in modes.items():
            part.training = training


def logits_of(module: nn.Module, text: Tensor, widen: bool = True) -> list[Tensor]:
    """What it gives for generating, (B, V), and for scoring, (B, T, V). Their code may differ."""
    text = text.to(device_of(module))
    weights = {key: p.float() for key, p in module.named_parameters()} if widen else {}
    options = {"use_cache": False, "return_dict": False} if is_from_transformers(module) else {}
    with probing(module):
        some = every = logits_in(torch.func.functional_call(module, weights, text, options), text)
        if some.size(1) < text.size(1):
            every = logits_in(torch.func.functional_call(module, weights, (text, text)), text)
        if every.size(1) != text.size(1):
            raise ValueError(f"it returned {every.size(1)} rows for {text.size(1)} tokens")
    return [some[:, -1].float(), every.float()]


def distance(logits: Tensor, exact: Tensor) -> float:
    """As a share of the exact logits' size. A shift of all of a token's logits does not count."""
    logits, exact = (x.nan_to_num(0, 0, 0) for x in (logits, exact))
    logits, exact = (x - x.mean(-1, keepdim=True) for x in (logits, exact))
    return ((logits - exact).norm() / exact.norm().clamp(min=1e-30)).item()


def differ(logits: Tensor, exact: Tensor) -> bool:
    """By more than float32's rounding."""
    in_tf32 = exact.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return distance(logits, exact) > (3e-3 if in_tf32 else 2e-4)


def mean_kl(logits: Tensor, exact: Tensor) -> float:
    """From the exact ones. It is NaN if they have overflowed."""
    gaps = exact.log_softmax(-1) - logits.to(exact).log_softmax(-1)
    return (exact.softmax(-1) * gaps).where(exact > -torch.inf, 0).sum(-1).mean().item()


def check_causal(module: nn.Module, text: Tensor, vocab_size: int) -> None:
    """Change a short text from some token on. The logits just before that must stay."""
    text = text[:, :64]
    _, logits = logits_of(module, text)
    for cut in {1, text.size(1) // 2 | 1}:
        changed = torch.cat([text[:, :cut], (text[:, cut:] + 1) % vocab_size], dim=1)
        if differ(logits_of(module, changed)[1][0, cut - 1], logits[0, cut - 1]):
            raise ValueError("it is not causal: a token's logits depend on later tokens")
