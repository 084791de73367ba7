"""Where a decode step's time goes."""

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
    profiler = profile(activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU])
    run(prompts, n, sampling, profiler.start)  # from the first token on, so without the prefill
    profiler.stop()
    parts = []
    for event in profiler.key_averages():
        if us := event.self_device_time_total if cuda else event.self_cpu_time_total:
            name = event.key.removeprefix("void ")[:60]
            parts.append({"kernel": name, "calls": event.count / (n - 1), "us": us / (n - 1)})
    return sorted(parts, key=lambda part: -part["us"])
