"""Drawing in torch, for rows that each have their own random numbers."""

import torch
from torch import Tensor
from torch.nn import functional as F

GROUP = 256  # ids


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
