"""Which device and dtype a model gets on this machine."""

import warnings

import torch
from torch import nn

from nanogpt_inference.common import dtype_of

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def placement(device: str = "auto", dtype: str = "auto") -> tuple[torch.device, torch.dtype]:
    """Check the two settings. Return the device, and the dtype of the activations."""
    where = _best_device() if str(device) == "auto" else _named_device(str(device))
    dtype = str(dtype).removeprefix("torch.")
    if dtype == "int8":  # which is how the weights are stored: activations are as by default
        dtype = "auto"
        if str(device) == "auto" and where.type == "mps":  # only fused runs int8, and not there
            where = torch.device("cpu")
    if dtype != "auto" and dtype not in DTYPES:
        raise ValueError(f"`dtype` must be auto, {', '.join(DTYPES)} or int8, not {dtype!r}")

    # Before torch 2.13, 16-bit attention on mps sees tokens that come later (pytorch#195910).
    if where.type == "mps" and torch.__version__ < "2.13":
        if dtype not in ("auto", "float32"):
            raise ValueError(f"{dtype} is wrong on mps before torch 2.13: set `dtype` to float32")
        return where, torch.float32
    if dtype == "auto":  # float16 has three more bits of precision than bfloat16
        return where, torch.float32 if where.type == "cpu" else torch.float16
    return where, DTYPES[dtype]


def _best_device() -> torch.device:
    if torch.cuda.device_count():
        if not (why := _obstacle("cuda")):
            return torch.device("cuda")
        warnings.warn(f"using the CPU: {why}", stacklevel=3)
    return torch.device("mps" if torch.mps.is_available() else "cpu")


def _named_device(name: str) -> torch.device:
    if name.partition(":")[0] not in ("cpu", "cuda", "mps"):
        raise ValueError(f"`device` must be auto, cpu, cuda, cuda:N or mps, not {name!r}")
    if why := _obstacle(name):
        raise ValueError(f"{why}: leave `device` out, or set it to cpu")
    return torch.device(name)


def _obstacle(device: str) -> str | None:
    """torch may count a card whose driver is too old, or for which it has no code."""
    try:
        torch.ones(1, device=device)
    except (RuntimeError, AssertionError) as error:
        return f"torch cannot run on {device} ({str(error).splitlines()[0][:200]})"
    return None


def dtype_name(model: nn.Module, dtype: str) -> str:
    """What this `dtype` came to, for a model that was loaded with it."""
    return "int8" if dtype == "int8" else str(dtype_of(model)).removeprefix("torch.")
