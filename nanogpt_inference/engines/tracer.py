"""Keep a trace true to its model. It has frozen Python's values, and any of those may change."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.packed import packed
from nanogpt_inference.common import device_of, dtype_of, generating, round_up
from nanogpt_inference.engines.agreement import SHORT
from nanogpt_inference.loading.probing import probe_text
from nanogpt_inference.model import GPT, Engine, capture, within_rounding

if TYPE_CHECKING:
    from nanogpt_inference.backends.tracing import Trace

RANDOM = "its logits change from one pass to the next, as with dropout"


class Tracer:
    """Before each job, it runs the model's own `forward` on a test text as long as the job's."""

    def __init__(self) -> None:
        self.trace: Trace | None = None
        self.fault: str | None = None  # why there is none
        self.earlier: dict[int, Tensor] = {}  # with these weights: the logits, by the text's length
        self.flags: list = []

    def may_be_stale(self, model: GPT) -> bool:
        """Within a job: a quick look, since a pass after each piece of a stream would be slow."""
        return self.trace is not None and _flags_of(model) != self.flags

    @torch.inference_mode(False)
    def follow(self, model: GPT, length: int, end_tokens: Sequence[int]) -> None:
        device = device_of(model)
        T = min(round_up(length, 32), model.config.block_size)
        text = probe_text(model.config, T, end_tokens).to(device)
        with generating(device, graphs=True), redirect_stdout(sys.stderr):
            try:
                self._follow(model, text)
            except Exception as error:  # whatever goes wrong, its own forward can still run
                self.trace, self.fault = None, f"it cannot be traced ({_cause(error)})"
        self.flags = _flags_of(model)

    def _follow(self, model: GPT, text: Tensor) -> None:
        exact = _own_logits(model, text)
        earlier = self.earlier.get(text.size(1))
        self.earlier[text.size(1)] = exact
        if self.trace:
            self.trace.follow_weights()
            is_known = earlier is not None and torch.equal(earlier, exact)
            if is_known or _agrees(self.trace, model, text, exact):
                return
        elif self.fault not in (None, RANDOM):
            if earlier is None or within_rounding(earlier, exact):
                return  # tracing takes seconds, so only a change to its code earns another try
        self.earlier = {text.size(1): exact}
        self.trace, self.fault = _new_trace(model, text, exact)


def _flags_of(model: GPT) -> list:
    """The plain values that its modules and its config hold."""
    holders = [*model.modules(), getattr(model, "module", model).config]
    values = [value for holder in holders for value in getattr(holder, "__dict__", {}).values()]
    return [value for value in values if isinstance(value, int | float | str | None)]


def _cause(error: Exception) -> str:
    """With the line of the model's code that it came from, if it came from one."""
    libraries = str(Path(torch.__file__).parent), str(Path(__file__).parent.parent)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", in: {frame.line}" for frame in frames if not frame.filename.startswith(libraries)]
    return (str(error) or repr(error)).strip().partition("\n")[0][:200] + "".join(lines[-1:])


def _new_trace(model: GPT, text: Tensor, exact: Tensor) -> tuple["Trace | None", str | None]:
    from nanogpt_inference.backends.tracing import Trace  # which takes torch a second

    if not within_rounding(_own_logits(model, text), exact):
        return None, RANDOM
    trace = Trace(model)
    if not _agrees(trace, model, text, exact, in_a_graph=text.is_cuda):
        return None, "its logits differ when it is traced"
    return trace, None


def _own_logits(model: GPT, text: Tensor) -> Tensor:
    return model(text)[0][0, -1, : model.config.unpadded_vocab_size].clone()


def _agrees(trace: Any, model: GPT, long: Tensor, exact: Tensor, in_a_graph: bool = False) -> bool:
    """Prefill a long text and a short one together. Then decode both, and one of them alone."""
    from nanogpt_inference.backends.traced import TracedBackend

    backend = TracedBackend(model, trace, Engine(cache=True))
    short = long[:, -SHORT:]
    lengths = np.array([long.size(1), short.size(1)]) - 1  # the last token is for the decode step
    ids = torch.cat([long[0, :-1], short[0, :-1]]).cpu().numpy()
    cache = trace.cache_spec.zeros(2, long.size(1), long.device)
    backend.extend(packed(ids, np.arange(2), lengths, long.device), cache, None)

    last, pos = long[:, -1:].repeat(2, 1), long.new_tensor(lengths)
    both = backend.decode_at(last, pos, cache)
    alone = backend.decode_at(last[:1], pos[:1], cache[:, :, :1])
    if in_a_graph:  # which fails if an operation waits for the GPU
        step: Any = partial(backend.decode_at, last, pos, cache)
        capture(step)
    # Some models return float32, whatever they computed in.
    coarsest = min(dtype_of(model), trace.cache_spec.dtype, key=lambda dtype: dtype.itemsize)
    pairs = zip([*both, *alone], [exact, _own_logits(model, short), exact], strict=True)
    return all(within_rounding(traced, own.to(coarsest)) for traced, own in pairs)
