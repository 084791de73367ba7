"""Step 5: Triton kernels. Start reading at forward.py. The names here are those of the released `fused`."""

from torch import Tensor, nn

from nanogpt_inference.kernels import tiles
from nanogpt_inference.kernels.attention import attend
from nanogpt_inference.kernels.forward import decode, obstacle, prefill
from nanogpt_inference.kernels.products import product
from nanogpt_inference.kernels.rows import add_norm, embed
from nanogpt_inference.kernels.tiles import NARROW, Hardware, hardware
from nanogpt_inference.model import LayerNorm

__all__ = ["NARROW", "Hardware", "add_norm", "attend", "decode", "embed", "hardware", "matmul", "matvec",
           "obstacle", "prefill"]


def matvec(x: Tensor, layer: nn.Linear, then: nn.Linear | None = None, norm: LayerNorm | None = None,
           add_to: Tensor | None = None, gelu: str = "", valid: int | None = None) -> Tensor:
    """`product` for a few rows. `then` is a layer to prefetch."""
    tile = tiles.vec(*layer.weight.shape, norm is not None)
    return product(x, layer, tile, _start_of(then), norm=norm, add_to=add_to, gelu=gelu, valid=valid)


def matmul(x: Tensor, layer: nn.Linear, then: nn.Linear | None = None, split: bool = False, gelu: str = "",
           valid: int | None = None) -> Tensor:
    """`product` for any number of rows."""
    tile = tiles.mat(len(x), *layer.weight.shape, split, hardware(x.device), x.element_size() == 2)
    return product(x, layer, tile, _start_of(then), split=split, gelu=gelu, valid=valid)


def _start_of(layer: nn.Linear | None) -> list[Tensor]:
    return [layer.weight.view(-1)[: 2**20]] if layer else []
