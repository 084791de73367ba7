"""Where a decode step's time goes."""

from collections import Counter, defaultdict
from typing import Any

from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from nanogpt_inference.benchmark.runners import Runner
from nanogpt_inference.common import device_of
from nanogpt_inference.model import GPT, Sampling


def profile_step(
    run: Runner, prompts: Tensor, n: int, sampling: Sampling, model: GPT
) -> list[dict[str, Any]]:
    """Calls and microseconds a step for each kernel or CPU operation, in running order."""
    cuda = device_of(model).type == "cuda"
    profiler = profile(activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU])
    run(prompts, n, sampling, profiler.start)  # from the first token on, so without the prefill
    profiler.stop()
    kind = DeviceType.CUDA if cuda else DeviceType.CPU
    events = [e for e in profiler.events() or [] if e.device_type == kind and not e.cpu_parent]
    events.sort(key=lambda e: e.time_range.end)

    steps, layers = n - 1, model.config.n_layer
    totals, seen = Counter(e.name for e in events), Counter[str]()
    times = defaultdict(list)
    finished = 0.0
    for event in events:
        # One kernel may serve several places in a layer, and the head. Number those places.
        label, a_step = event.name.removeprefix("void ")[:60], max(1, totals[event.name] // steps)
        call, a_layer = seen[event.name] % a_step, a_step // layers
        if a_layer > 1:
            label += f" #{call % a_layer + 1}" if call < a_layer * layers else " (last)"
        seen[event.name] += 1
        # Kernels overlap under dependent launch, so each is charged from the end of the last one.
        times[label].append(event.time_range.end - max(finished, event.time_range.start))
        finished = event.time_range.end
    return [{"kernel": k, "calls": len(t) / steps, "us": sum(t) / steps} for k, t in times.items()]
