"""Faster products on a CPU, where a step is bound by reading the weights."""

import warnings
from functools import cache as memoize
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDE = 512  # on a narrower matrix, oneDNN gains nothing
PAYBACK = 128  # steps: packing a matrix takes as long as this many steps with it save


class Linear(nn.Linear):
    """On x86 CPUs, inference takes oneDNN's product: with few rows it beats torch's default."""

    onednn = (
        torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
    )

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self.weight)

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
        suits = x.is_cpu and x.dtype == weight.dtype == torch.float32 and min(weight.shape) >= WIDE
        if not (self.onednn and inference and suits):
            return F.linear(x, weight, self.bias)
        # oneDNN compiles and keeps code for every shape, so round the rows up to one of few sizes.
        rows = x.reshape(-1, x.size(-1))
        n = len(rows)
        if padding := -n % (1 << max(0, n.bit_length() - 3)):
            rows = F.pad(rows, (0, 0, 0, padding))
        y = torch.ops.mkldnn._linear_pointwise(rows, weight, self.bias, "none", [], "")
        return y[:n].view(*x.shape[:-1], len(weight))


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = Linear


class HalfLinear(Linear):
    """Weights that float16 holds exactly, and float32 arithmetic.

    Packed for FBGEMM, they take half the bytes. Their values are the same before, so packing changes nothing
    but the order of sums.
    """

    stored: Any  # a float32 tensor, or FBGEMM's packed form

    def forward(self, x: Tensor) -> Tensor:
        return _packed_product(x, self.stored) if self.packed else self._product(x, self.stored)

    @property
    def packed(self) -> bool:
        return not isinstance(self.stored, Tensor)

    def _values(self) -> Tensor:
        return self.stored.unpack()[0] if self.packed else self.stored

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.weight.is_meta:
            destination[f"{prefix}weight"] = self._values()

    # New weights, loaded or assigned, make this a float32 layer again.
    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._become_float32()
        self._load_from_state_dict(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            self._become_float32()
        nn.Module.__setattr__(self, name, value)

    def _become_float32(self) -> None:
        weight = nn.Parameter(self._values()) if self.weight.is_meta else self.weight
        del self.stored
        self.__class__ = Linear  # type: ignore[assignment]
        self.weight = weight


def _packed_product(x: Tensor, packed: Any) -> Tensor:
    with (
        torch._C.DisableTorchFunction()
    ):  # asking `packed` for an override throws in C++, which is slow
        return torch.ops.quantized.linear_dynamic_fp16(x, packed)


def use_half_weights(model: Any) -> None:
    """Round a CPU model's matrices to float16, for good. One that float16 cannot hold stays as it is."""
    if not model.lm_head.weight.is_cpu or not has_half_products():
        return
    model.unpacked, model.steps_taken = [], 0
    for layer in [module for module in model.modules() if type(module) is Linear]:
        low, high = layer.weight.data.aminmax()
        # Below that, its values are too coarse.
        if 1e-3 < max(-low, high) < torch.finfo(torch.float16).max:
            # In pieces that stay in the processor's cache.
            for rows in layer.weight.data.split(256):
                rows.copy_(rows.half())
            layer.stored = layer.weight.data
            if layer is not model.lm_head:  # whose weight is also the embedding
                # So that packing frees the memory.
                layer.weight = nn.Parameter(layer.weight.to("meta"))
            layer.__class__ = HalfLinear
            model.unpacked.append(layer)


def pack(model: Any, n: int | None = None) -> None:
    """Pack the next `n` matrices, or all. The head comes last, when the blocks have made room for it."""
    while getattr(model, "unpacked", None) and n != 0:
        layer, n = model.unpacked.pop(0), n and n - 1
        if isinstance(layer, HalfLinear):
            layer.stored = torch.ops.quantized.linear_prepack_fp16(layer.stored, layer.bias)


def pack_as_it_pays(model: Any, steps_left: float) -> None:
    """Call this at each step. It packs a matrix if the model is likely to run for long enough.

    `steps_left` is the most that the job can take. Samples may stop early, so it is trusted only as far as a
    few times the steps so far. Many short jobs add up to a long one.
    """
    if getattr(model, "unpacked", None):
        model.steps_taken += 1
        likely = steps_left > 0 and model.steps_taken >= 4 * PAYBACK
        if likely or min(steps_left, 4 * model.steps_taken) >= PAYBACK:
            pack(model, 1)


def remarks(model: Any) -> list[str]:
    """For a command's last line: which products ran on a CPU."""
    if not model.lm_head.weight.is_cpu or model.lm_head.weight.dtype != torch.float32:
        return []
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    half = [layer for layer in layers if isinstance(layer, HalfLinear)]
    if not half:
        return ["float32 weights"]
    share = "" if half == layers else f" in {len(half)} of {len(layers)} matrices"
    return [f"float16 weights{share} ({sum(layer.packed for layer in half)} packed)"]


@memoize
def has_half_products() -> bool:
    """torch calls these operations deprecated, and has them on x86 only."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it says so once
            packed = torch.ops.quantized.linear_prepack_fp16(torch.ones(1, 1), None)
            return bool(_packed_product(torch.ones(1, 1), packed) == 1)
    except (AttributeError, RuntimeError):
        return False
