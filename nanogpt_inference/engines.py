"""Choose from sample.py's table an engine that this machine and model can run."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch

from nanogpt_inference import lesson
from nanogpt_inference.backends import flashinfer_probe
from nanogpt_inference.model import GPT, Engine, device_of


class Unavailable(ValueError):
    """This machine or model cannot run the engine."""


def table() -> dict[str, Callable[[], Engine]]:
    return lesson.load("sample").ENGINES  # the package's one look upwards, made only when called


def fused_engine() -> Engine:
    from nanogpt_inference.backends import gpu

    return gpu.engine()


def choose(name: str, model: GPT, compile: bool = False) -> tuple[str, Engine]:
    """An engine and its name. "auto" takes the fastest that can run, and warns if it steps down."""
    if name == "auto":
        name, engine = _fastest(model, compile)
    elif name not in table():
        raise ValueError(f"unknown engine {name!r}: choose from {', '.join(table())}")
    elif why := _obstacle(name, model, compile, by_name=True):
        raise Unavailable(f"engine {name} {why}; choose another")
    else:
        engine = table()[name]()
    if compile:
        engine = _compiled(engine, device_of(model))
    return name, engine


def _fastest(model: GPT, compile: bool) -> tuple[str, Engine]:
    if device_of(model).type != "cuda":
        warnings.warn("using engine kv_cache: the faster ones need a CUDA GPU", stacklevel=3)
        return "kv_cache", table()["kv_cache"]()
    reasons = []
    for name in ("cuda_graphs",) if compile else ("fused", "cuda_graphs"):
        if not (why := _obstacle(name, model, compile, by_name=False)):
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
        cause = str(error)[:120]
        raise Unavailable(f"`compile` needs a working compiler ({cause}); leave it out") from error
    if not engine.cache:
        return replace(engine, prefill=torch.compile(engine.prefill))
    return replace(engine, decode=torch.compile(engine.decode), whole_cache=True)


def _obstacle(name: str, model: GPT, compile: bool, by_name: bool) -> str | None:
    if name in ("baseline", "kv_cache"):
        return None
    if device_of(model).type != "cuda":
        return "needs a CUDA GPU"
    if name != "fused":
        return flashinfer_probe.obstacle(table()[name]().sampler, model, may_build=by_name)
    if compile:
        return "has nothing for `compile` to compile"
    try:
        from nanogpt_inference.kernels.forward import obstacle

        return obstacle(model)
    except Exception as error:  # a missing package or compiler shows up as many kinds of error
        return f"needs Triton and a C compiler ({flashinfer_probe.cause_of(error)})"
