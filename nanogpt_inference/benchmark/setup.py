"""What a sweep needs before it times anything: its plan, its model, and a check of each engine."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanogpt_inference.benchmark import floor
from nanogpt_inference.benchmark.runners import PEERS
from nanogpt_inference.checks import check, checked_sampling
from nanogpt_inference.common import device_of, dtype_of
from nanogpt_inference.engines import choice
from nanogpt_inference.fork import Fork, names_a_fork
from nanogpt_inference.loading import checkpoint, half
from nanogpt_inference.loading.devices import dtype_name, placement
from nanogpt_inference.loading.tokenizer import Tokenizer, ids_only
from nanogpt_inference.model import GPT, GPTConfig

if TYPE_CHECKING:
    from nanogpt_inference.bench import Settings

CPU_DEFAULTS = {"max_new_tokens": 32, "seconds": 5.0}  # so that a sweep ends within two minutes
SIZES = {  # n_layer, n_head, n_embd
    "gpt2": (12, 12, 768),
    "gpt2-medium": (24, 16, 1024),
    "gpt2-large": (36, 20, 1280),
    "gpt2-xl": (48, 25, 1600),
}


def on_gpu(s: Settings) -> bool:
    return placement(s.device, s.dtype)[0].type == "cuda"


def plan(s: Settings) -> tuple[list[str], list[int]]:
    """The engines and batch sizes, with every setting checked before the model loads."""
    names = [name.strip() for name in s.engines.split(",")]
    known = [*choice.names(), *PEERS]
    if unknown := set(names) - set(known):
        raise ValueError(f"unknown `engines` {unknown}: use {', '.join(known)}")
    sizes = ("1,8,32,128,512" if on_gpu(s) else "1,4") if s.batch_sizes == "auto" else s.batch_sizes
    if not re.fullmatch(r" *[1-9]\d*( *, *[1-9]\d*)* *", sizes):
        raise ValueError(f"`batch_sizes` must be positive numbers like 1,8, not {sizes!r}")
    if s.prompt_length < 1 or s.max_new_tokens < 2 or s.repeats < 1:
        raise ValueError("`prompt_length` and `repeats` must be at least 1, `max_new_tokens` 2")
    check("ragged", s.ragged or 0, 0)
    checked_sampling(1, s.top_k, s.top_p)
    return names, [int(size) for size in sizes.split(",")]


def load_model(s: Settings) -> tuple[GPT, Tokenizer]:
    """The tokenizer has no end-of-text, which random prompts would hold by chance."""
    if not s.random_weights:
        source = checkpoint.source_of(s.init_from, s.out_dir)
        model, tokenizer, _ = checkpoint.load(source, s.device, s.dtype, code=s.model)
        return model, replace(tokenizer, eot=None)
    if names_a_fork(s.model):
        raise ValueError("a fork's sizes come from its checkpoint: leave `random_weights` out")
    if s.init_from not in SIZES:
        raise ValueError(f"with `random_weights`, `init_from` must be one of {', '.join(SIZES)}")
    device, dtype = placement(s.device, s.dtype)
    torch.manual_seed(0)
    with device:
        model = GPT(GPTConfig(1024, 50257, *SIZES[s.init_from], gelu="tanh"))
    checkpoint.prepare(model, device, dtype)
    return model, ids_only(50257)


def store_weights_for(name: str, model: GPT, s: Settings) -> None:
    """On a CPU, the fused engine gets float16 matrices, as in sample.py. The others get float32."""
    if s.dtype in ("auto", "int8"):
        half.use_half_weights(model)
    if name != "fused":
        half.widen(model)


def fit_workload(s: Settings, given: Collection[str], block_size: int) -> None:
    """Shorten what no flag has given, if the model's window is too short for it."""
    if s.prompt_length + s.max_new_tokens > block_size:
        if "prompt_length" not in given:
            s.prompt_length = max(1, min(s.prompt_length, block_size // 4))
        if "max_new_tokens" not in given:
            s.max_new_tokens = max(2, min(s.max_new_tokens, block_size - s.prompt_length))
    if s.prompt_length + s.max_new_tokens > block_size:
        raise ValueError(
            f"`prompt_length` plus `max_new_tokens` must be at most block_size, {block_size}"
        )


@torch.no_grad()
def greedy_tokens_agree(model: GPT, int8: bool, prompts: Tensor, tokens: list[list[int]]) -> bool:
    """Is each token the best by a plain forward pass over the text before it, up to rounding?"""
    for row in {0, len(prompts) // 2, len(prompts) - 1}:
        n = len(tokens[row])
        text = torch.tensor([prompts[row].tolist() + tokens[row]], device=device_of(model))
        logits = model(text[:, :-1], text[:, 1:])[0][0, -n:, : model.config.n_tokens]
        eps = max(torch.finfo(logits.dtype).eps, 5e-6)
        logits = logits.float()
        best = logits.amax(1)
        shortfall = best - logits.gather(1, text[0, -n:, None])[:, 0]
        # Rounding the weights blurs the logits' differences, and rounding the logits their size.
        spread = best - logits.mean(1)
        rounding = 4 * (1 / 127 if int8 else eps) * spread + 2 * eps * best.abs()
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
        "dtype": dtype_name(model, s.dtype),
        "half_weights": s.dtype == "auto" and device.type == "cpu" and not isinstance(model, Fork),
        "versions": versions,
        "workload": workload | {"temperature": 1.0},
        "ceilings": floor.ceilings(device, dtype),
    }
