"""Take a model that is not GPT-2: copy it, choose its precision, and give it new weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from nanogpt_inference.backends.linear import use_cpu_linears
from nanogpt_inference.common import dtype_of
from nanogpt_inference.fork import Fork, copied
from nanogpt_inference.loading.probing import check_causal, logits_of, mean_kl, probe_text, probing
from nanogpt_inference.loading.weights import load_exactly
from nanogpt_inference.model import without_hooks

# The mean KL from float32 that we put down to rounding.
ROUNDING = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 2.4e-2}


def copy_of(theirs: Any, why_not_gpt2: object) -> Fork:
    """In float32, on its own device."""
    try:
        if not isinstance(getattr(getattr(theirs, "config", None), "block_size", None), int):
            raise ValueError("it has no config.block_size")
        module = copied(theirs, lambda p: p.float().clone() if p.is_floating_point() else p.clone())
        with probing(module):
            fork = Fork(module)
        _check_causal(module, fork)
    except (ValueError, TypeError, RuntimeError) as error:
        problem = f"this {type(theirs).__name__} cannot run as a fork, since {error}"
        if str(why_not_gpt2) != str(error):
            problem += f"; nor is it a GPT-2: {why_not_gpt2}"
        raise ValueError(problem) from error
    return fork


def _check_causal(module: nn.Module, fork: Fork) -> None:
    text = probe_text(fork.config, fork.config.block_size, ())
    check_causal(module, text, fork.config.unpadded_vocab_size)


def prepared(fork: Fork, device: torch.device, dtype: torch.dtype, is_auto: bool) -> Fork:
    """In that dtype. But if it is our choice, and too coarse for this model, in float32."""
    fork.to(device).eval()
    if device.type == "cpu":
        use_cpu_linears(fork)
    if dtype == torch.float32:
        return fork
    text = probe_text(fork.config, fork.config.block_size, ())
    _, exact = logits_of(copied(fork, lambda p: p), text)  # a pass may leave float32 tables behind
    # Buffers such as rotary frequencies are best kept wide, but some code needs them narrow.
    for with_buffers in (False, True):
        narrow = copied(fork, lambda p: p.to(dtype) if p.is_floating_point() else p)
        for buffer in narrow.buffers() if with_buffers else ():
            buffer.data = buffer.data.to(dtype) if buffer.is_floating_point() else buffer.data
        try:
            _, logits = logits_of(narrow, text, widen=False)
        except ValueError as error:
            failure = error
            continue
        return narrow if not is_auto or mean_kl(logits, exact) < ROUNDING[dtype] else fork
    if is_auto:
        return fork
    raise ValueError(f"this fork does not run in {dtype}, as {failure}: leave `dtype` out")


def update(fork: Fork, source: Any, ends: Sequence[int]) -> nn.Module | None:
    """Give it new weights. If it then does not compute what they should, return a module that does.

    A Python flag of the source may have changed, or the weights may have outgrown float16.
    """
    theirs = probed = source
    if not isinstance(source, nn.Module):
        theirs = copied(fork.module, lambda p: torch.empty_like(p, dtype=torch.float32))
        theirs.train()
        load_exactly(theirs, source, "the model")
        probed = without_hooks(theirs)
    _check_causal(probed, fork)
    text = probe_text(fork.config, fork.config.block_size, ends)
    exact = logits_of(probed, text)
    mode = fork.module.training
    try:  # some layers, such as LoRA's, merge their weights when the mode changes
        fork.module.train(theirs.training)
        load_exactly(fork.module, theirs.state_dict(), "the model")
    finally:
        fork.module.train(mode)
    ours = logits_of(without_hooks(fork.module), text, widen=False)
    limit = ROUNDING.get(dtype_of(fork), ROUNDING[torch.float32])
    return None if all(kl < limit for kl in map(mean_kl, ours, exact)) else theirs
