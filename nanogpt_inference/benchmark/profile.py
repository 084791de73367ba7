"""Where a decode step's time goes."""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from nanogpt_inference.benchmark.runners import Runner
from nanogpt_inference.common import device_of
from nanogpt_inference.model import GPT, Sampling


def profile_step(
    run: Runner, prompts: Tensor, n: int, sampling: Sampling, model: GPT
) -> list[dict[str, Any]]:
    """Calls and microseconds a step, for each kernel or CPU operation. The longest come first."""
    cuda = device_of(model).type == "cuda"
    calls: dict[str, int] = Counter()
    us: dict[str, int] = Counter()
    for tokens, sign in ((n, 1), (1, -1)):  # less a run of one token, which leaves the steps
        with profile(activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU]) as found:
            run(prompts, tokens, sampling, lambda: None)
        for event in found.key_averages():
            name = event.key.removeprefix("void ")[:60]
            calls[name] += sign * event.count
            us[name] += sign * (event.self_device_time_total if cuda else event.self_cpu_time_total)
    names = sorted((name for name in us if calls[name] > 0 and us[name] > 0), key=lambda k: -us[k])
    return [{"kernel": k, "calls": calls[k] / (n - 1), "us": us[k] / (n - 1)} for k in names]
