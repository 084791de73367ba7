"""Run texts of mixed lengths as rectangles, so that a long one costs its neighbours nothing."""

from collections.abc import Iterator

import numpy as np
import torch

from nanogpt_inference.backends.kv_cache import cache_spec
from nanogpt_inference.backends.policy import PREFILL_TOKENS
from nanogpt_inference.fork import Fork
from nanogpt_inference.model import GPT

SCRATCH_BYTES = 2**28  # for keys and values on their way to the cache


def pass_tokens(model: GPT) -> int:
    """How many tokens a pass may have. Some forks return logits for all of them."""
    if isinstance(model, Fork) and not model.needs_targets:
        return min(PREFILL_TOKENS, SCRATCH_BYTES // model.config.vocab_size)
    return PREFILL_TOKENS


def scratch_tokens(model: GPT) -> int:
    """How many tokens' keys and values may be on their way to the cache."""
    return max(1, min(pass_tokens(model), SCRATCH_BYTES // cache_spec(model).token_bytes))


def groups(lengths: np.ndarray, budget: int, device: torch.device) -> Iterator[np.ndarray]:
    """The indices of texts that can be padded to the first of them, within `budget` tokens."""
    # One more pass costs a GPU's host milliseconds, and a CPU about as much as 32 tokens.
    least_share = 0.5 if device.type == "cuda" else 0.8
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        width = lengths[order[0]]
        candidates = lengths[order[: max(1, budget // width)]]
        nearly_as_long = candidates >= width * least_share
        little_padding = (width - candidates).cumsum() <= 32
        count = (nearly_as_long | little_padding).sum()
        yield order[:count]
        order = order[count:]


def of_one_length(lengths: np.ndarray, budget: int) -> Iterator[tuple[np.ndarray, int]]:
    """The indices of texts that need no padding, within `budget` tokens, with their length."""
    for length in np.unique(lengths).tolist():
        texts = np.flatnonzero(lengths == length)
        most = max(1, budget // length)
        for first in range(0, len(texts), most):
            yield texts[first : first + most], length
