"""The names of 0.1.0's `fused` module."""

from torch import Tensor, nn

from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.decode_attention import Step
from nanogpt_inference.kernels.gpu.decode_attention import attend as attend_in_layer
from nanogpt_inference.kernels.gpu.forward import decode, obstacle, prefill
from nanogpt_inference.kernels.gpu.matmul import matmul as product
from nanogpt_inference.kernels.gpu.residual import add_norm, embed
from nanogpt_inference.kernels.gpu.tiles import NARROW, Hardware, hardware
from nanogpt_inference.model import LayerNorm

__all__ = [
    "NARROW",
    "Hardware",
    "add_norm",
    "attend",
    "decode",
    "embed",
    "hardware",
    "matmul",
    "matvec",
    "obstacle",
    "prefill",
]


def attend(qkv: Tensor, cache: Tensor, pos: Tensor, arrived: Tensor) -> Tensor:
    return attend_in_layer(qkv, [cache], 0, Step(pos, arrived))


def matvec(
    x: Tensor,
    layer: nn.Linear,
    then: nn.Linear | None = None,
    norm: LayerNorm | None = None,
    add_to: Tensor | None = None,
    gelu: str = "",
    valid: int | None = None,
) -> Tensor:
    """`product` for a few rows. `then` is a layer to prefetch."""
    tile = tiles.plan(1, x.size(1), half=True).qkv._replace(overlap=tiles.GEMV_ALONE)
    return product(x, layer, tile, then, norm=norm, add_to=add_to, gelu=gelu, valid=valid)


def matmul(
    x: Tensor,
    layer: nn.Linear,
    then: nn.Linear | None = None,
    split: bool = False,
    gelu: str = "",
    valid: int | None = None,
) -> Tensor:
    """`product` for any number of rows."""
    plan = tiles.plan(len(x), min(layer.weight.shape), x.element_size() == 2, vectors=False)
    tile = plan.mlp_out if split else plan.mlp_in
    return product(x, layer, tile, then, split=split, gelu=gelu, valid=valid)
