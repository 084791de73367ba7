"""Sampling in torch, for rows that each have their own settings and random numbers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nanogpt_inference.model import Sampling, lowest_in_top_p

GROUP = 256  # ids


class Filters(NamedTuple):
    """What a sampler in Python must know of a job's settings, and so what a graph freezes."""

    sampling: Sampling | None = None  # if it is the same for all rows
    ranks: int = 0  # otherwise, for our samplers: how many of the best logits the filters need
    groups: tuple[Sampling, ...] = ()  # and for a user's: the settings, which get a call each


def filtered(logits: Tensor, temperature: Tensor, k: Tensor, p: Tensor, ranks: int) -> Tensor:
    """Logits after each row's own settings (B, 1). No row needs more than the best `ranks`."""
    x = logits.float() / temperature.where(temperature > 0, 1.0)
    if ranks:
        best, ids = x.topk(ranks)
        kth = best.gather(1, k.clamp(1, ranks) - 1)
        x.masked_fill_((x < kth) & (k < x.size(1)), -torch.inf)
        x.masked_fill_((x < lowest_in_top_p(x, ids, p)) & (p < 1), -torch.inf)
    is_not_best = torch.arange(x.size(1), device=x.device) != x.argmax(1, keepdim=True)
    return x.masked_fill_(is_not_best & (temperature == 0), -torch.inf)


def draw_by_key(x: Tensor, key: Tensor) -> Tensor:
    """A token for each row of logits: first a group of ids by its total weight, then a member.

    Each choice is a race: divide every weight by its own exponential random number, and take the
    largest. Two short races need few random numbers. And unlike a search in running sums, a race
    comes out the same when another batch size rounds the logits a little differently.
    """
    B, V = x.shape
    weights = F.pad(x.softmax(1), (0, -V % GROUP)).view(B, -1, GROUP)  # (B, groups, GROUP)
    times = exponentials(key, GROUP + weights.size(1))
    group = (weights.sum(2) / times[:, GROUP:]).argmax(1)
    members = weights[torch.arange(B, device=x.device), group]
    member = (members / times[:, :GROUP]).argmax(1)
    return group * GROUP + member


def exponentials(key: Tensor, n: int) -> Tensor:
    """(B, n) random numbers that depend on the keys alone: each key's SplitMix64 stream."""
    counters = torch.arange(1, n + 1, device=key.device) * _signed(0x9E3779B97F4A7C15)
    bits = _mix(_mix(key)[:, None] + counters) & (2**23 - 1)
    uniform = (bits.float() + 0.5) / 2**23
    return -uniform.log()


def _mix(z: Tensor) -> Tensor:
    z = (z ^ _shift_right(z, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ _shift_right(z, 27)) * _signed(0x94D049BB133111EB)
    return z ^ _shift_right(z, 31)


def _signed(constant: int) -> int:
    """SplitMix64 is defined on uint64. torch has int64, which wraps around in the same way."""
    return constant - 2**64


def _shift_right(z: Tensor, bits: int) -> Tensor:
    return (z >> bits) & (2 ** (64 - bits) - 1)  # the mask drops the copies of the sign bit
