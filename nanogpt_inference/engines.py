"""Choose from sample.py's table an engine that this machine and model can run."""

import os
import sysconfig
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch

from nanogpt_inference import lesson
from nanogpt_inference.model import GPT, Engine


class Unavailable(ValueError):
    """This machine or model cannot run the engine."""


def table() -> dict[str, Callable[[], Engine]]:
    return lesson.load("sample").ENGINES  # the package's one look upwards, made only when called


def fused_engine() -> Engine:
    from nanogpt_inference.kernels import forward, sampler

    return Engine(
        cache=True,
        sampler=sampler.sample,
        graphs=True,
        whole_cache=True,
        prefill=forward.prefill,
        decode=forward.decode,
    )


def choose(name: str, model: GPT, compile: bool = False) -> tuple[str, Engine]:
    """An engine and its name. "auto" takes the fastest that can run, and warns if it steps down."""
    if name == "auto":
        name, engine = _fastest(model, compile)
    elif name not in table():
        raise ValueError(f"unknown engine {name!r}: choose from {', '.join(table())}")
    elif why := _obstacle(name, model, compile):
        raise Unavailable(f"engine {name} {why}; choose another")
    else:
        engine = table()[name]()
    return name, _compiled(engine, model.lm_head.weight.device) if compile else engine


def _fastest(model: GPT, compile: bool) -> tuple[str, Engine]:
    if not model.lm_head.weight.is_cuda:
        warnings.warn("using engine kv_cache: the faster ones need a CUDA GPU", stacklevel=3)
        return "kv_cache", table()["kv_cache"]()
    reasons = []
    for name in ("cuda_graphs",) if compile else ("fused", "cuda_graphs"):
        if not (why := _obstacle(name, model, compile)):
            engine = table()[name]()
            break
        reasons.append(f"{name} {why}")
    else:  # graphs need nothing but torch, and are most of the gain
        name, engine = "kv_cache+graphs", Engine(cache=True, graphs=True)
    if reasons:
        warnings.warn(f"using engine {name}: {'; '.join(reasons)}", stacklevel=3)
    return name, engine


def _compiled(engine: Engine, device: torch.device) -> Engine:
    """torch.compile the part that runs for each token, at one shape where there is a cache."""
    try:
        torch.compile(lambda x: x + 1)(torch.ones(1, device=device))
    except RuntimeError as error:
        raise Unavailable(
            f"`compile` needs a working compiler ({str(error)[:120]}); leave it out"
        ) from error
    if not engine.cache:
        return replace(engine, prefill=torch.compile(engine.prefill))
    return replace(engine, decode=torch.compile(engine.decode), whole_cache=True)


def _obstacle(name: str, model: GPT, compile: bool) -> str | None:
    if name in ("baseline", "kv_cache"):
        return None
    if not model.lm_head.weight.is_cuda:
        return "needs a CUDA GPU"
    if name == "fused" and compile:
        return "has nothing for `compile` to compile"
    return _try_triton(model) if name == "fused" else _try_flashinfer()


def _try_triton(model: GPT) -> str | None:
    try:
        from nanogpt_inference.kernels import obstacle

        return obstacle(model)
    except Exception as error:  # a missing package or compiler shows up as many kinds of error
        return f"needs Triton and a C compiler ({repr(error)[:120]})"


def _try_flashinfer() -> str | None:
    # FlashInfer runs ninja. pip put that beside this Python, which is on the PATH only in an
    # activated environment.
    folders = os.get_exec_path()
    if (scripts := sysconfig.get_path("scripts")) not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])
    patience = threading.Timer(20, warnings.warn, ["FlashInfer compiles on first use, for minutes"])
    patience.start()
    try:
        from flashinfer.sampling import get_sampling_module

        get_sampling_module()
    except Exception as error:
        return f"needs FlashInfer and nvcc ({repr(error)[:120]})"
    finally:
        patience.cancel()
    return None
