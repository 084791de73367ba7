"""Which device and dtype a model gets on this machine."""

import re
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
        obstacle = _cuda_obstacle(torch.device("cuda"))
        if not obstacle:
            return torch.device("cuda")
        warnings.warn(f"using the CPU: {obstacle}", stacklevel=3)
    return torch.device("mps" if torch.mps.is_available() else "cpu")


def _named_device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available()), "cpu": 1}
    kind, colon, index = name.partition(":")
    if kind not in counts or (colon and not index.isdecimal()):
        raise ValueError(f"`device` must be auto, cpu, cuda, cuda:N or mps, not {name!r}")
    if int(index or 0) >= counts[kind]:
        raise ValueError(f"this machine has no {name} device: leave `device` out, or use cpu")
    if kind == "cuda" and (obstacle := _cuda_obstacle(torch.device(name))):
        raise ValueError(f"{obstacle}: install another torch, or set `device` to cpu")
    return torch.device(name)


def _cuda_obstacle(device: torch.device) -> str | None:
    """Why torch cannot drive a card that it counts, if it cannot."""
    if not torch.cuda.is_available():
        return "the GPU's driver is too old for this torch"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own warning about this takes a dozen lines
        major, minor = torch.cuda.get_device_capability(device)
    # A binary (sm) serves later cards of its own generation. PTX (compute) serves all later cards.
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, built_major, built_minor in builds:
        if (int(built_major), int(built_minor)) <= (major, minor):
            if kind == "compute" or int(built_major) == major:
                return None
    if not builds:  # as on ROCm, which names its cards otherwise
        return None
    return f"this torch has no code for a GPU of compute capability {major}.{minor}"


def dtype_name(model: nn.Module, dtype: str) -> str:
    """What this `dtype` came to, for a model that was loaded with it."""
    return "int8" if dtype == "int8" else str(dtype_of(model)).removeprefix("torch.")
