"""Choose an engine in two steps: the fastest that this machine has, then what the model allows."""

import sysconfig
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nanogpt_inference.backends import cpu
from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.backends.pytorch import TorchBackend
from nanogpt_inference.backends.whole_texts import WholeTextBackend
from nanogpt_inference.checks import Unavailable, cause_of
from nanogpt_inference.common import device_of
from nanogpt_inference.engines import flashinfer_probe, plain_code
from nanogpt_inference.engines.edited_draw import with_edited_draw
from nanogpt_inference.engines.snapshot import Snapshot
from nanogpt_inference.fork import Fork
from nanogpt_inference.model import GPT, Engine

NO_CACHE = "it has no KV cache of its own"


class LoadOptions(NamedTuple):
    """What `load` was asked for."""

    dtype: str = "auto"
    engine: str | Engine = "auto"
    compile: bool = False


class Choice(NamedTuple):
    name: str
    engine: Engine | None = None  # None for the fused kernels
    why: str = ""  # the reason that no faster engine runs
    fused_sampler: bool = False  # it takes the place of the engine's
    is_plain: bool = True  # whether the model is plain GPT-2
    trace: Any = None  # for `traced`, once it has generated


class Findings(NamedTuple):
    """Of a model that is not plain, as far as we know."""

    cache_fault: str | None = None  # what goes wrong with its own KV cache
    trace_fault: str | None = None
    trace: Any = None


def table() -> dict[str, Engine]:
    from nanogpt_inference.sample import ENGINES  # the package's one look upwards

    return ENGINES


def names() -> list[str]:
    return [*table(), "traced", "fused"]


# ---- The machine ----


def for_machine(model: GPT, options: LoadOptions) -> Choice:
    """For plain GPT-2. "auto" takes the fastest that can run, and any other runs or is refused."""
    name = "fused" if options.engine == "auto" and options.dtype == "int8" else options.engine
    if options.compile:
        _check_the_compiler(device_of(model))
    if name == "traced" and options.dtype == "int8":
        raise Unavailable("engine traced cannot run int8, as only fused can: leave `dtype` out")
    if name == "traced" or (options.engine == "auto" and isinstance(model, Fork)):
        return _fastest(model, LoadOptions())  # for its sampler
    if name == "auto":
        return _fastest(model, options)
    if isinstance(name, Engine):
        choice = Choice("custom", name)
    elif name == "fused":
        choice = Choice(name)
    elif name in table():
        choice = Choice(name, table()[name])
    else:
        raise ValueError(f"unknown engine {name!r}: choose from {', '.join(names())}")
    if why := obstacle(choice.engine, model, options):
        remedy = "choose another `dtype`" if options.dtype == "int8" else "choose another"
        raise Unavailable(f"engine {choice.name} {why}; {remedy}")
    return choice


def _fastest(model: GPT, options: LoadOptions) -> Choice:
    reasons = []
    if not options.compile:
        if not (why := obstacle(None, model, options)):
            return Choice("fused")
        reasons.append(f"fused {why}")
    if device_of(model).type != "cuda":
        return Choice("kv_cache", table()["kv_cache"], "; ".join(reasons))
    if not (why := obstacle(table()["cuda_graphs"], model, options)):
        return Choice("cuda_graphs", table()["cuda_graphs"], "; ".join(reasons))
    reasons.append(f"cuda_graphs {why}")
    # Graphs need nothing but torch, and are most of the gain.
    return Choice("kv_cache+graphs", Engine(cache=True, graphs=True), "; ".join(reasons))


def obstacle(engine: Engine | None, model: GPT, options: LoadOptions) -> str | None:
    """Why this machine cannot run an engine, or for None the fused kernels, if it cannot."""
    kind = device_of(model).type
    if engine:
        uses_flashinfer = getattr(engine.sampler, "__name__", "") == "sample_by_rejection"
        if options.dtype == "int8":
            return "cannot run int8, as only fused can"
        if kind != "cuda" and (engine.graphs or uses_flashinfer):
            return "needs a CUDA GPU"
        if uses_flashinfer:
            return flashinfer_probe.obstacle(engine.sampler, model, options.engine != "auto")
        return None
    if options.compile:
        return "has nothing for `compile` to compile"
    if kind == "cpu":
        return cpu.obstacle(model)
    if kind == "cuda":
        return _gpu_obstacle(model)
    return f"does not run on {kind}: use `device`=cpu for it"


def _gpu_obstacle(model: GPT) -> str | None:
    try:
        from nanogpt_inference.backends import gpu

        return gpu.obstacle(model)
    except ImportError as error:
        return f"needs Triton ({error})"
    except Exception as error:  # Triton compiles C as it starts, which fails in many ways
        header = Path(sysconfig.get_path("include"), "Python.h")
        if not header.exists():
            return (
                f"needs Python's headers for Triton, but there is no {header}: install python3-dev"
            )
        return f"could not start Triton ({cause_of(error)})"


def _check_the_compiler(device: torch.device) -> None:
    try:
        torch.compile(lambda x: x + 1)(torch.ones(1, device=device))
    except RuntimeError as error:
        cause = str(error)[:120]
        raise Unavailable(f"`compile` needs a working compiler ({cause}); leave it out") from error


# ---- The model ----


def for_model(fastest: Choice, options: LoadOptions, seen: Snapshot, found: Findings) -> Choice:
    """What is left of the machine's choice for a model that may have been changed."""
    if options.engine == "traced":
        if seen.hook:
            raise would_be_wrong("traced", seen.hook)
        return _on_its_own_code("traced", fastest, "", found.trace)
    change = seen.change or seen.hook
    if not change:
        return fastest

    problem = f"{fastest.name} runs only plain GPT-2, and {change}"
    if options.dtype == "int8":
        raise Unavailable(f"int8 needs fused, but {problem}: leave `dtype` out")
    if options.engine == "fused":
        raise Unavailable(f"engine {problem}: set `engine` to auto")
    if options.engine != "auto":
        return _as_asked(fastest, seen, found.cache_fault)

    if found.cache_fault:
        why = f"fused runs only plain GPT-2, and {change}"
        if found.cache_fault != NO_CACHE:
            why += f"; {found.cache_fault}"
        if no_trace := seen.hook or found.trace_fault:
            return _on_its_own_code("baseline", fastest, f"{why}; {no_trace}")
        return _on_its_own_code("traced", fastest, why, found.trace)
    if fastest.engine and not fastest.engine.graphs:  # that runs the model's own code anyway
        problem = fastest.why
    elif seen.change:
        problem += "; its own forward runs, at first on test texts, to try the KV cache"
    return _on_its_own_code("kv_cache", fastest, problem)


def _on_its_own_code(name: str, fastest: Choice, why: str, trace: Any = None) -> Choice:
    """The sampler stays that of the fastest engine, so that a seed keeps its text."""
    sampler_of = fastest.engine  # None for the fused sampler
    if plain_code.IS_EDITED:  # the edit may be in the sampler, so model.py's own must run
        sampler_of = table()["kv_cache"]
    engine = Engine(cache=name != "baseline", sampler=(sampler_of or Engine()).sampler)
    return Choice(name, engine, why, fused_sampler=not sampler_of, is_plain=False, trace=trace)


def would_be_wrong(name: str, problem: str) -> Unavailable:
    return Unavailable(f"engine {name} would be wrong: {problem}; set `engine` to auto")


def _as_asked(choice: Choice, seen: Snapshot, cache_fault: str | None) -> Choice:
    assert choice.engine
    if cache_fault and choice.engine.cache:
        raise would_be_wrong(choice.name, f"{seen.change}, and {cache_fault}")
    if seen.hook and choice.engine.graphs:
        why = f"without its graphs, which would not run Python, since {seen.hook}"
        choice = choice._replace(engine=replace(choice.engine, graphs=False), why=why)
    return choice._replace(is_plain=False)


# ---- The back end ----


def backend_for(choice: Choice, model: GPT, options: LoadOptions) -> Backend:
    engine = choice.engine
    if engine is None:
        return fused_backend(model)(model, int8=options.dtype == "int8")
    if plain_code.draw_is_edited():
        engine = replace(engine, sampler=partial(with_edited_draw, engine.sampler))
    sampler = fused_backend(model).sampler if choice.fused_sampler else None
    if choice.trace:
        return _traced_backend(choice.trace, model, engine, sampler, options)
    if choice.name == "traced":  # so far it has only scored
        engine = replace(engine, cache=False)
    # TorchBackend pads prompts, which a changed model could see. But graphs need its fixed shapes.
    if engine.cache and (choice.is_plain or engine.graphs):
        return TorchBackend(model, engine, sampler, options.compile)
    return WholeTextBackend(model, replace(engine, graphs=False), sampler, options.compile)


def _traced_backend(
    trace: Any, model: GPT, engine: Engine, sampler: Any, options: LoadOptions
) -> Backend:
    from nanogpt_inference.backends.traced import TracedBackend

    on_a_gpu = device_of(model).type == "cuda"
    engine = replace(engine, graphs=on_a_gpu and not plain_code.SAMPLER_IS_EDITED)
    gpu_kernels = on_a_gpu and not _gpu_obstacle(model)
    return TracedBackend(model, trace, engine, sampler, options.compile, gpu_kernels)


def fused_backend(model: GPT) -> Any:
    """Its class."""
    if device_of(model).type == "cpu":
        return cpu.CpuBackend
    from nanogpt_inference.backends import gpu

    return gpu.GpuBackend
