"""What a sweep needs before it times anything: its plan, its model, and a check of each engine."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanogpt_inference import engines
from nanogpt_inference.backends.quantization import int8_of
from nanogpt_inference.benchmark import floor
from nanogpt_inference.benchmark.runners import PEERS
from nanogpt_inference.loading import checkpoint, half, int8
from nanogpt_inference.model import GPT, GPTConfig, check, device_of, dtype_of

if TYPE_CHECKING:
    from bench import Settings

CPU_DEFAULTS = {"max_new_tokens": 32, "seconds": 5.0}  # so that a sweep ends within two minutes
SIZES = {  # n_layer, n_head, n_embd
    "gpt2": (12, 12, 768),
    "gpt2-medium": (24, 16, 1024),
    "gpt2-large": (36, 20, 1280),
    "gpt2-xl": (48, 25, 1600),
}


def on_gpu(s: Settings) -> bool:
    return checkpoint.placement(s.device, s.dtype)[0].type == "cuda"


def plan(s: Settings) -> tuple[list[str], list[int]]:
    """The engines and batch sizes, with every setting checked before the model loads."""
    names = [name.strip() for name in s.engines.split(",")]
    known = [*engines.table(), *PEERS]
    if unknown := set(names) - set(known):
        raise ValueError(f"unknown `engines` {unknown}: use {', '.join(known)}")
    sizes = ("1,8,32,128,512" if on_gpu(s) else "1,4") if s.batch_sizes == "auto" else s.batch_sizes
    if not re.fullmatch(r" *[1-9]\d*( *, *[1-9]\d*)* *", sizes):
        raise ValueError(f"`batch_sizes` must be positive numbers like 1,8, not {sizes!r}")
    if s.prompt_length < 1 or s.max_new_tokens < 2 or s.repeats < 1:
        raise ValueError("`prompt_length` and `repeats` must be at least 1, `max_new_tokens` 2")
    check("ragged", s.ragged or 0, 0)
    s.sampling()
    return names, [int(size) for size in sizes.split(",")]


def load_model(s: Settings) -> GPT:
    if not s.random_weights:
        return checkpoint.load(s.init_from, s.out_dir, s.device, s.dtype)[0]
    if s.init_from not in SIZES:
        raise ValueError(f"with `random_weights`, `init_from` must be one of {', '.join(SIZES)}")
    device, dtype = checkpoint.placement(s.device, s.dtype)
    torch.manual_seed(0)
    with device:
        model = GPT(GPTConfig(1024, 50257, *SIZES[s.init_from], gelu="tanh"))
    checkpoint.prepare(model, device, dtype, s.dtype)
    return model


def model_for(name: str, model: GPT, s: Settings) -> GPT:
    """On a CPU, the fused engine gets float16 matrices, as in sample.py. The others get float32."""
    if s.dtype == "auto" and device_of(model).type == "cpu":
        half.use_half_weights(model.float(), store=name == "fused")
    return model


def fit_workload(s: Settings, defaults: Settings, block_size: int) -> None:
    """Shorten what was left at its default, if the model's window is too short for it."""
    if s.prompt_length + s.max_new_tokens > block_size:
        if s.prompt_length == defaults.prompt_length:
            s.prompt_length = max(1, min(s.prompt_length, block_size // 4))
        if s.max_new_tokens in (defaults.max_new_tokens, CPU_DEFAULTS["max_new_tokens"]):
            s.max_new_tokens = max(2, min(s.max_new_tokens, block_size - s.prompt_length))
    if s.prompt_length + s.max_new_tokens > block_size:
        raise ValueError(
            f"`prompt_length` plus `max_new_tokens` must be at most block_size, {block_size}"
        )


@torch.no_grad()
def greedy_tokens_agree(model: GPT, prompts: Tensor, tokens: Tensor) -> bool:
    """Is each token the best by a plain forward pass over the text before it, up to rounding?"""
    for row in {0, len(prompts) // 2, len(prompts) - 1}:
        text = torch.cat([prompts[row], tokens[row]]).to(device_of(model))[None]
        logits = model(text[:, :-1], text[:, 1:])[0][0, -tokens.size(1) :, : model.config.n_tokens]
        shortfall = logits.amax(1) - logits.gather(1, text[0, -tokens.size(1) :, None])[:, 0]
        precision = 1 / 127 if int8_of(model) else torch.finfo(logits.dtype).eps
        rounding = max(4 * precision, 2e-5) * logits.abs().amax(1)
        if not (shortfall <= rounding).all():
            return False
    return True


def describe(model: GPT, s: Settings) -> dict[str, Any]:
    device = device_of(model)
    dtype = dtype_of(model)
    versions = {"python": sys.version.split()[0]}
    for package in ("torch", "triton", "flashinfer-python", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    workload = {k: getattr(s, k) for k in ("prompt_length", "max_new_tokens", "top_k", "top_p")}
    return {
        "device_name": floor.device_name(device),
        "model": Path(s.out_dir if s.init_from == "resume" else s.init_from).name,
        "random_weights": s.random_weights,
        "dtype": int8.dtype_name(model),
        "half_weights": s.dtype == "auto" and device.type == "cpu",
        "versions": versions,
        "workload": workload | {"temperature": 1.0},
        "ceilings": floor.ceilings(device, dtype),
    }
