"""What the fused back ends of a GPU and of a CPU have in common."""

import numpy as np
from torch import Tensor

from nanogpt_inference.backends.logprobs import Logprobs, Targets
from nanogpt_inference.backends.packed import Packed
from nanogpt_inference.backends.pytorch import PackedBackend, SamplerKernel
from nanogpt_inference.backends.quantization import int8_twin, round_into
from nanogpt_inference.model import GPT, Engine


class FusedBackend(PackedBackend):
    """Each of the two has an `extend` and a `decode` that call its kernels."""

    is_fused = True
    sampler: SamplerKernel  # it also serves a changed model, so that a seed keeps its text

    def __init__(self, model: GPT, int8: bool, graphs: bool) -> None:
        super().__init__(model, Engine(cache=True, graphs=graphs), self.sampler)
        self.twin = int8_twin(model) if int8 else None

    def follow_weights(self) -> None:
        if self.twin:
            round_into(self.twin, self.model)

    def score(self, tokens: Packed, cache: Tensor | None, targets: Targets) -> Logprobs:
        logits = self.extend(tokens, cache, targets.wanted)
        assert logits is not None
        return self.logprobs(logits, targets.ids, targets.top, targets.entropy)

    def forget(self, cache: Tensor, rows: np.ndarray) -> None:
        """The kernels read only the slots that a row has written."""
