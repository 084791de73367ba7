"""Where a decode step's time goes."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from nanogpt_inference.benchmark.runners import Runner
from nanogpt_inference.common import device_of
from nanogpt_inference.model import GPT, Sampling


def profile_step(
    run: Runner, prompts: Tensor, n: int, sampling: Sampling, model: GPT
) -> list[dict[str, Any]]:
    """Calls and microseconds a step, for each kernel or CPU operation. The longest come first.

    A run of n tokens, less a run of one, leaves n - 1 steps.
    """
    cuda = device_of(model).type == "cuda"
    calls, us = _totals(partial(run, prompts, n, sampling), cuda)
    first_calls, first_us = _totals(partial(run, prompts, 1, sampling), cuda)
    calls -= first_calls  # a Counter keeps only what stays above 0
    us -= first_us
    names = [name for name, _ in us.most_common() if name in calls]
    return [{"kernel": k, "calls": calls[k] / (n - 1), "us": us[k] / (n - 1)} for k in names]


def _totals(run: Callable[..., Any], cuda: bool) -> tuple[Counter[str], Counter[str]]:
    with profile(activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU]) as found:
        run(lambda: None)
    calls: Counter[str] = Counter()
    us: Counter[str] = Counter()
    for event in found.key_averages():
        name = event.key.removeprefix("void ")[:60]
        calls[name] += event.count
        us[name] += event.self_device_time_total if cuda else event.self_cpu_time_total
    return calls, us
