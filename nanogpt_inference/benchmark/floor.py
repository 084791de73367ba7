"""The floor: how fast this device could take a decode step, from ceilings measured on it."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nanogpt_inference.backends.kv_cache import cache_spec
from nanogpt_inference.backends.linear import Linear
from nanogpt_inference.common import device_of
from nanogpt_inference.model import GPT


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities()["cpu_name"]
    return f"{name} {device.type}, {torch.get_num_threads()} threads"


@torch.no_grad()
def ceilings(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Bytes read plus written by a copy far larger than any cache, and a large matmul's FLOPs."""
    n, calls = (8192, 10) if device.type == "cuda" else (1536, 1)

    def fastest(work: Callable[[], Tensor]) -> float:
        seconds = []
        for _ in range(4):
            began = time.perf_counter()
            for _ in range(calls):
                result = work()
            result[0, 0].item()  # waits for the device
            seconds.append((time.perf_counter() - began) / calls)
        return min(seconds)

    source = torch.randn(2**27 // n, n, device=device)
    target = torch.empty_like(source)
    bytes_per_s = 2 * source.nbytes / fastest(lambda: target.copy_(source))
    layer, square = Linear(n, n, False, device, dtype), source[:n].to(dtype)
    return {"bytes_per_s": bytes_per_s, "flops_per_s": 2 * n**3 / fastest(lambda: layer(square))}


def _read_whole(model: GPT) -> set[Tensor]:
    """All weights but embeddings, of which a step reads only a row. A tied head counts."""
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    return {p for layer in layers for p in layer.parameters(recurse=False)}


def step_bytes(
    model: GPT, int8: bool, batch_size: int, prompt_length: int, max_new_tokens: int
) -> float:
    """What a step must read: each weight, and the cache that is live on average."""
    weights = sum(p.numel() if int8 and p.dim() == 2 else p.nbytes for p in _read_whole(model))
    spec = cache_spec(model, int8=int8 and device_of(model).type == "cuda")
    live_tokens = batch_size * (prompt_length + max_new_tokens / 2)
    return weights + live_tokens * spec.token_bytes


def step_us(model: GPT, batch_size: int, setup: dict[str, Any]) -> float:
    """Every step reads its bytes, and does two FLOPs a weight and row."""
    work, limits = setup["workload"], setup["ceilings"]
    int8 = setup["dtype"] == "int8"
    moved = step_bytes(model, int8, batch_size, work["prompt_length"], work["max_new_tokens"])
    flops = 2 * sum(p.numel() for p in _read_whole(model)) * batch_size
    return 1e6 * max(moved / limits["bytes_per_s"], flops / limits["flops_per_s"])
