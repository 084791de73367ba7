"""The three FlashInfer calls that sample.py makes, in torch, for machines without FlashInfer.

They give the same distribution, but by sorting, so they are no faster. As in FlashInfer, the random
numbers depend only on the seed, the offset and the row.
"""

import sys

import torch
from torch import Tensor

from nanogpt_inference.backends.sampling import draw_by_key

sampling = sys.modules[__name__]  # for `from flashinfer import sampling`


def top_k_mask_logits(logits: Tensor, k: int) -> Tensor:
    return logits.masked_fill(logits < logits.topk(k).values[:, -1:], -torch.inf)


def softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).softmax(1)


def top_p_sampling_from_probs(
    probs: Tensor, p: float, seed: Tensor | int | None = None, offset: Tensor | int = 0
) -> Tensor:
    if seed is None:  # FlashInfer then takes Python ints from torch's generator
        seed = int(torch.randint(2**62, ()))
    ranked = probs.sort(descending=True).values
    likelier = ranked.cumsum(1) - ranked
    lowest = ranked.where(likelier < p, torch.inf).amin(1, keepdim=True)
    rows = torch.arange(len(probs), device=probs.device)
    key = seed + offset * 2**40 + rows * 2**24
    return draw_by_key(probs.where(probs >= lowest, 0).log(), key).int()
