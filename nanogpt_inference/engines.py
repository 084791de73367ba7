"""Choose from sample.py's table an engine that this machine and model can run."""

import sysconfig
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nanogpt_inference import lesson
from nanogpt_inference.backends import cpu, flashinfer_probe
from nanogpt_inference.backends.choice import FusedEngine
from nanogpt_inference.backends.quantization import int8_of
from nanogpt_inference.backends.step_aside import CheckedEngine
from nanogpt_inference.backends.step_aside import Unavailable as Unavailable
from nanogpt_inference.loading import checkpoint
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import GPT, Decoder, Engine, device_of


def table() -> dict[str, Callable[[], Engine]]:
    return lesson.load("sample").ENGINES  # the package's one look upwards, made only when called


def fused_engine() -> Engine:
    from nanogpt_inference.backends import gpu

    return gpu.engine()


def choose(name: str, model: GPT, compile: bool = False) -> tuple[str, Engine]:
    """An engine and its name. "auto" takes the fastest that can run, and warns if it steps down."""
    if name == "auto" and int8_of(model):
        name = "fused"
    if name == "auto":
        name, engine = _fastest(model, compile)
    elif name not in table():
        raise ValueError(f"unknown engine {name!r}: choose from {', '.join(table())}")
    elif why := _obstacle(name, model, compile, by_name=True):
        remedy = "choose another `dtype`" if int8_of(model) else "choose another"
        raise Unavailable(f"engine {name} {why}; {remedy}")
    else:
        engine = _engine(name, model)
        if isinstance(engine, CheckedEngine):
            engine = replace(engine, asked_by_name=True)
    if compile:
        engine = _compiled(engine, device_of(model))
    engine = engine.for_model(model)
    return name_of(engine, name), engine


def load_draft(name: Any, target: GPT, tokenizer: Tokenizer, engine: Engine) -> Decoder:
    """A model that guesses the target's tokens. It is in int8: its errors cost only speed."""
    if not isinstance(engine, FusedEngine):
        raise Unavailable("`draft` needs the fused engine: leave it out")
    try:
        model, its_tokenizer = checkpoint.load(name, None, str(device_of(target)), "int8")
    except ValueError as error:
        raise ValueError(f"`draft`: {error}") from error
    has_as_many = model.config.unpadded_vocab_size == target.config.unpadded_vocab_size
    both_have_text = any(its_tokenizer.pieces) and any(tokenizer.pieces)
    if not has_as_many or (both_have_text and its_tokenizer.pieces != tokenizer.pieces):
        raise ValueError("`draft` has other token ids than the model: give one with its tokenizer")
    return Decoder(model, choose("fused", model)[1])


def name_of(engine: Engine, chosen: str) -> str:
    """The name that `choose` gave, unless that engine has stepped aside since, or come back."""
    return engine.name if isinstance(engine, CheckedEngine) else chosen


def _engine(name: str, model: GPT) -> Engine:
    if name == "fused" and device_of(model).type == "cpu":
        return cpu.engine()
    return table()[name]()


def _fastest(model: GPT, compile: bool) -> tuple[str, Engine]:
    cuda = device_of(model).type == "cuda"
    names = [] if compile else ["fused"]
    if cuda:
        names.append("cuda_graphs")
    reasons = []
    for name in names:
        if not (why := _obstacle(name, model, compile, by_name=False)):
            engine = _engine(name, model)
            break
        reasons.append(f"{name} {why}")
    else:  # on a GPU, graphs need nothing but torch, and are most of the gain
        name = "kv_cache+graphs" if cuda else "kv_cache"
        engine = Engine(cache=True, graphs=True) if cuda else _engine(name, model)
    if reasons:
        warnings.warn(f"using engine {name}: {'; '.join(reasons)}", stacklevel=3)
    if engine.graphs and name != "fused":
        engine = CheckedEngine(**vars(engine), name=name)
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
    if int8_of(model) and name != "fused":
        return "cannot run int8, as only fused can"
    if name in ("baseline", "kv_cache"):
        return None
    kind = device_of(model).type
    if name != "fused":
        if kind != "cuda":
            return "needs a CUDA GPU"
        return flashinfer_probe.obstacle(table()[name]().sampler, model, may_build=by_name)
    if compile:
        return "has nothing for `compile` to compile"
    if kind == "cpu":
        return cpu.obstacle(model)
    if kind == "cuda":
        return _gpu_obstacle(model)
    return f"does not run on {kind}: use `device`=cpu for it"


def _gpu_obstacle(model: GPT) -> str | None:
    try:
        from nanogpt_inference.backends.gpu import obstacle

        return obstacle(model)
    except ImportError as error:
        return f"needs Triton ({error})"
    except Exception as error:  # Triton compiles C as it starts, which fails in many ways
        header = Path(sysconfig.get_path("include"), "Python.h")
        if not header.exists():
            return (
                f"needs Python's headers for Triton, but there is no {header}: install python3-dev"
            )
        return f"could not start Triton ({flashinfer_probe.cause_of(error)})"
