"""Open a model that 0.2.0 pickled whole on a CPU."""

from typing import Any

from torch import Tensor, nn

from nanogpt_inference.backends.linear import Linear


class HalfLinear(Linear):
    """It kept its matrix in `stored`, as a tensor or packed for FBGEMM. It becomes a `Linear`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop("stored")
        super().__setstate__(state)
        if self.weight.is_meta:
            self.weight = nn.Parameter(stored if isinstance(stored, Tensor) else stored.unpack()[0])
        self.__class__ = Linear  # type: ignore[assignment]
