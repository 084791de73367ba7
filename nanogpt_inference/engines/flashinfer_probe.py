"""Find out whether FlashInfer's sampler can run here."""

import os
import sysconfig
import threading
import warnings
from collections.abc import Callable

import torch

from nanogpt_inference.checks import cause_of
from nanogpt_inference.common import device_of, dtype_of
from nanogpt_inference.model import GPT, Batch, Sampling

Sampler = Callable[[torch.Tensor, Sampling, Batch], torch.Tensor]


def obstacle(sampler: Sampler, model: GPT, may_build: bool) -> str | None:
    """Why the sampler cannot draw a token for this model, if it cannot."""
    try:
        if not _is_built() and not may_build:
            return "must first build FlashInfer for minutes: ask for it with `engine`"
        _put_ninja_on_the_path()
        _draw_a_token(sampler, model)
    except Exception as error:  # a missing package or compiler shows up as many kinds of error
        return f"needs FlashInfer 0.6.4 or later and nvcc ({cause_of(error)})"
    return None


def _is_built() -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the import warns of FlashInfer's own old code
        from flashinfer.jit.sampling import gen_sampling_module

        return gen_sampling_module().is_compiled


def _put_ninja_on_the_path() -> None:
    """pip put it beside this Python, which is on the PATH only in an activated environment."""
    folders = os.get_exec_path()
    scripts = sysconfig.get_path("scripts")
    if scripts not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])


def _draw_a_token(sampler: Sampler, model: GPT) -> None:
    """With top-k and at the real size, because some cards refuse only that."""
    device = device_of(model)
    logits = torch.zeros(1, model.config.vocab_size, dtype=dtype_of(model), device=device)
    batch = Batch(1, 1, device)
    patience = threading.Timer(20, warnings.warn, ["FlashInfer compiles on first use, for minutes"])
    patience.start()
    try:
        sampler(logits, Sampling(1.0, 1, 0.9), batch).item()
    finally:
        patience.cancel()
