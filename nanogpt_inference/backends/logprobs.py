"""What is known of given tokens once their logits are, and how torch finds it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Targets(NamedTuple):
    """What a pass is to score."""

    wanted: Tensor  # the rising numbers of some of its tokens
    ids: Tensor  # the token that follows each of those
    top: int
    entropy: bool = False


class Logprobs(NamedTuple):
    """Each field has an entry for each token, in a tensor on the device or an array on the host."""

    logprobs: Any
    greedy: Any  # was it the likeliest?
    entropy: Any  # of the distribution there, in nats
    top_ids: Any  # (tokens, top): the likeliest there
    top_logprobs: Any

    def of(self, some: slice | np.ndarray) -> "Logprobs":
        return Logprobs(*[field[some] for field in self])


NO_LOGPROBS = Logprobs(np.zeros(0), np.zeros(0, bool), np.zeros(0), *np.zeros((2, 0, 0)))


def joined(parts: Iterable[Logprobs]) -> Logprobs:
    """End to end, on the host."""
    return Logprobs(*map(np.concatenate, zip(*parts, strict=True)))


def by_log_softmax(logits: Tensor, tokens: Tensor, top: int, entropy: bool) -> Logprobs:
    """A few rows at a time: the float32 copies then take little memory, and fit a CPU's cache."""
    rows = max(1, (2**19 if logits.is_cpu else 2**26) // logits.size(1))
    parts = []
    for some, token in zip(logits.split(rows), tokens.split(rows), strict=True):
        every = some.log_softmax(1, torch.float32)
        of_token = every.gather(1, token[:, None].clamp(min=0))[:, 0]
        # On a CPU, numpy's argmax is several times faster than torch's.
        likeliest = torch.from_numpy(every.numpy().argmax(1)) if some.is_cpu else some.argmax(1)
        greedy = likeliest == token
        expected = (every.exp() * every.clamp(min=-1e30)).sum(1) if entropy else 0 * of_token
        best = every.topk(top)
        parts.append([of_token, greedy, -expected, best.indices, best.values])
    return Logprobs(*map(torch.cat, zip(*parts, strict=True)))
