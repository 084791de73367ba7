"""The five engines. Each is the one before it with one thing changed."""

import threading
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from model import GPT, Batch, Engine, Sampling, sample_by_sorting


def sample_by_rejection(logits: Tensor, sampling: Sampling, batch: Batch) -> None:
    """Step 3, FlashInfer's sampler. It draws first, and draws again if the token is outside top-p."""
    from flashinfer import sampling as flashinfer

    if sampling.greedy:
        return sample_by_sorting(logits, sampling, batch)  # which is an argmax, and does not sort
    k, p = sampling.limits(logits.size(1))
    kept = flashinfer.top_k_mask_logits(logits, k) if k < logits.size(1) else logits
    # With its default seed, a graph would replay one draw forever. The offset grows with the text.
    token = flashinfer.top_p_sampling_from_probs(
        flashinfer.softmax(kept, sampling.temperature), p,
        seed=batch.seed, offset=batch.length[:1] * 1024,
    )
    batch.append(token, logits)


def fused_engine() -> Engine:
    import fused
    import fused_sampler

    return Engine(cache=True, sampler=fused_sampler.sample, graphs=True, whole_cache=True,
                  prefill=fused.prefill, decode=fused.decode)


ENGINES = {
    "baseline": lambda: Engine(),
    "kv_cache": lambda: Engine(cache=True),
    "sampling": lambda: Engine(cache=True, sampler=sample_by_rejection),
    "cuda_graphs": lambda: Engine(cache=True, sampler=sample_by_rejection, graphs=True),
    "fused": fused_engine,
}


class Unavailable(ValueError):
    """This machine or model cannot run the engine."""


def choose(name: str, model: GPT, compile: bool = False) -> tuple[str, Engine]:
    """An engine and its name. "auto" takes the fastest that can run, and warns if it steps down."""
    if name == "auto":
        name, engine = _fastest(model, compile)
    elif name not in ENGINES:
        raise ValueError(f"unknown engine {name!r}: choose from {', '.join(ENGINES)}")
    elif why := _obstacle(name, model, compile):
        raise Unavailable(f"engine {name} {why}; choose another")
    else:
        engine = ENGINES[name]()
    return name, _compiled(engine, model.lm_head.weight.device) if compile else engine


def _fastest(model: GPT, compile: bool) -> tuple[str, Engine]:
    if not model.lm_head.weight.is_cuda:
        warnings.warn("using engine kv_cache: the faster ones need a CUDA GPU", stacklevel=3)
        return "kv_cache", ENGINES["kv_cache"]()
    reasons = []
    for name in ("cuda_graphs",) if compile else ("fused", "cuda_graphs"):
        if not (why := _obstacle(name, model, compile)):
            engine = ENGINES[name]()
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
        raise Unavailable(f"--compile needs a working compiler ({str(error)[:120]}); leave it out") from error
    if not engine.cache:
        return replace(engine, prefill=torch.compile(engine.prefill))
    return replace(engine, decode=torch.compile(engine.decode), whole_cache=True)


def _obstacle(name: str, model: GPT, compile: bool) -> str | None:
    if name in ("baseline", "kv_cache"):
        return None
    if not model.lm_head.weight.is_cuda:
        return "needs a CUDA GPU"
    if name == "fused" and compile:
        return "has nothing for --compile to compile"
    patience = threading.Timer(20, warnings.warn, ["FlashInfer compiles on first use, for minutes"])
    try:
        if name == "fused":
            import fused

            return fused.obstacle(model)
        patience.start()
        from flashinfer.sampling import get_sampling_module

        get_sampling_module()
    except Exception as error:  # a missing package or compiler shows up as many kinds of error
        needs = "Triton and a C compiler" if name == "fused" else "FlashInfer and nvcc"
        return f"needs {needs} ({repr(error)[:120]})"
    finally:
        patience.cancel()
    return None
