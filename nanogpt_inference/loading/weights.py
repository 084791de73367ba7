"""From a file to a state dict, and from that to a model."""

import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanogpt_inference.model import GPT, GPTConfig


class SavedConfig:
    """Stands in for a pickled GPTConfig, as build-nanogpt saves it. It only holds the fields."""


def read_tensors(path: Path) -> Any:
    """What safetensors or `torch.save` wrote. No code runs, and tensors are read when used."""
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if not zipfile.is_zipfile(path):  # torch's format before 1.6, which has no checksums
            return torch.load(path, "cpu", weights_only=True)
        with zipfile.ZipFile(
            path
        ) as archive:  # torch does not check them, and can be told to write zeros
            if any(part.CRC for part in archive.infolist()) and (part := archive.testzip()):
                raise zipfile.BadZipFile(f"the checksum of {part} is wrong")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals(
            [(SavedConfig, n) for n in names if n.endswith(".GPTConfig")]
        ):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # each format has errors of its own
        if unsafe := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"expected plain weights in {path}, but {unsafe[1]} could run code"
            ) from error
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0][:120]
        raise ValueError(
            f"expected weights in {path}, but they cannot be read: it is damaged, cut short "
            f"or of another kind ({cause or type(error).__name__})"
        ) from error


def adopt(config: GPTConfig, weights: dict[str, Tensor], kind: type[GPT] = GPT) -> GPT:
    """A model that takes over the tensors of a state dict, without first filling random ones."""
    try:
        with torch.device("meta"):
            model = kind(config)
    except (TypeError, RuntimeError, ZeroDivisionError) as error:
        raise ValueError(f"expected the sizes of a GPT-2, not {config}") from error
    for name, p in model.named_parameters():
        if name not in weights or weights[name].shape != p.shape:
            raise ValueError(f"expected GPT-2 weights with {name} of shape {tuple(p.shape)}")
    wte, wanted = weights["transformer.wte.weight"], model.state_dict()
    head = weights.get("lm_head.weight")
    if head is not None and not torch.equal(head.nan_to_num(), wte.nan_to_num()):
        raise ValueError("expected GPT-2 weights, whose lm_head is tied to wte")
    for name in weights:  # old checkpoints hold their causal masks; nothing else may be dropped
        if name not in wanted and not name.endswith((".attn.bias", ".attn.masked_bias")):
            raise ValueError(f"expected GPT-2 weights, but found {name}")
    model.load_state_dict({name: weights.get(name, wte) for name in wanted}, assign=True)
    model.lm_head.weight = model.transformer.wte.weight
    return model.float()


def saved_fields(state_dict: Any) -> dict[str, Any]:
    """The fields of GPTConfig that `GPT.state_dict` noted, since train.py does not save them."""
    return getattr(state_dict, "_metadata", {}).get("gpt", {})
