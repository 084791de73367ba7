"""The fused engine on a CPU, where a whole pass is one call into the C kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nanogpt_inference.backends.fused import FusedBackend
from nanogpt_inference.backends.packed import Packed
from nanogpt_inference.backends.rows import Rows
from nanogpt_inference.checks import cause_of
from nanogpt_inference.common import dtype_of
from nanogpt_inference.kernels.cpu import build, calls
from nanogpt_inference.kernels.cpu.calls import Forward, Weights
from nanogpt_inference.model import GPT

WORK_BETWEEN_READS = 2**31  # weights times rows: four steps of gpt2, or about 40 ms


def obstacle(model: GPT) -> str | None:
    """Why the kernel cannot run this model, if it cannot. This compiles it."""
    if dtype_of(model) != torch.float32:
        return "computes in float32 on a CPU: leave `dtype` out"
    try:
        build.library()
    except build.NoCompiler as error:
        return f"needs a C compiler ({error})"
    except (build.CannotBuild, OSError) as error:
        return f"could not build its kernel ({cause_of(error)})"
    return None


class CpuBackend(FusedBackend):
    @staticmethod
    def sampler(logits: Tensor, rows: Rows) -> None:
        calls.sample(logits, calls.described_rows(rows))

    def __init__(self, model: GPT, int8: bool) -> None:
        super().__init__(model, int8, graphs=False)
        self.weights = Weights(self.twin or model)
        config = model.config
        weights = (12 * config.n_layer * config.n_embd + config.vocab_size) * config.n_embd
        self.policy = self.policy._replace(
            least_saving=0,
            most_added=math.inf,
            batch_sizes=None,
            # A read costs about a millisecond, but a row that has ended wastes steps until then.
            steps_between_reads=lambda rows: max(1, WORK_BETWEEN_READS // (weights * max(rows, 4))),
        )

    def use_caches(self, caches: Sequence[Tensor]) -> None:
        # In the place of graphs: the latest step and rows, prepared until the batch changes.
        self.decoded: tuple[Rows, Tensor, Forward] | None = None
        self.sampled: tuple[Rows, calls.Rows] | None = None

    def extend(self, tokens: Packed, cache: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        fields = {"ids": tokens.ids, "pos": tokens.pos, "row": tokens.row, "slot": tokens.slot}
        prefixes = tokens.prefixes
        if prefixes:
            fields |= {"prefix_row": prefixes.row, "prefix_len": prefixes.length}
        numbers = tokens.ids.new_empty(0) if wanted is None else wanted
        logits = Forward(self.weights, fields, cache, prefixes and prefixes.cache, numbers)()
        return None if wanted is None else logits

    def decode(self, rows: Rows, cache: Tensor) -> Tensor:
        if self.decoded is None or self.decoded[0] is not rows or self.decoded[1] is not cache:
            fields = {"ids": rows.last, "pos": rows.pos}
            fields |= {"prefix_row": rows.prefix_row, "prefix_len": rows.prefix_len}
            self.decoded = rows, cache, Forward(self.weights, fields, cache, rows.prefix_cache)
        return self.decoded[2]()

    def sample(self, logits: Tensor, rows: Rows) -> None:
        if self.sampled is None or self.sampled[0] is not rows:
            self.sampled = rows, calls.described_rows(rows)
        calls.sample(logits, self.sampled[1])

    def run(self, step: Callable[..., None], *args: Any) -> None:
        step(*args)
