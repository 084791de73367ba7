"""Run windows of given tokens through a back end, and find each token's log-probability."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends.choice import backend_for
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.batching import memory
from nanogpt_inference.batching.passes import packs, spread
from nanogpt_inference.kernels.operands import Packed
from nanogpt_inference.model import Decoder, generating

HEAD_ROWS = 1024  # positions whose logits are held at once


class Window(NamedTuple):
    ids: list[int]  # at most block_size that run, and the one after them
    scored: int  # how many of the last ids are scored


class Scorer:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.backend = backend_for(decoder)

    def run(self, windows: list[Window]) -> tuple[list[float], list[bool]]:
        """For each scored token in order: its log-probability, and whether it was the likeliest."""
        lengths = np.array([len(window.ids) - 1 for window in windows])
        with self.decoder.lock, generating(self.backend.device):
            parts = [self._pass(windows[pack]) for pack in packs(lengths, memory.PREFILL_TOKENS)]
            logprobs, greedy = zip(*chain.from_iterable(parts), strict=True)
            return torch.cat(logprobs).tolist(), torch.cat(greedy).tolist()

    def _pass(self, windows: list[Window]) -> list[tuple[Tensor, Tensor]]:
        device = self.backend.device
        lengths = np.array([len(window.ids) - 1 for window in windows])
        scored = np.array([window.scored for window in windows])
        ids = np.fromiter(chain.from_iterable(window.ids for window in windows), np.int64)
        text, pos = spread(np.arange(len(windows)), lengths)
        place = np.arange(len(pos)) + text  # in `ids`, where each window has one token more
        wanted = np.flatnonzero(pos >= (lengths - scored)[text])

        inputs, positions, rows = put(np.stack([ids[place], pos, text]), device)
        numbers, targets = put(np.stack([wanted, ids[place[wanted] + 1]]), device)
        states = self.backend.extend(Packed(inputs, positions, rows, lengths), None, numbers)
        assert states is not None
        pairs = zip(states.split(HEAD_ROWS), targets.split(HEAD_ROWS), strict=True)
        return [self._judge(*pair) for pair in pairs]

    def _judge(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.backend.head(states)[:, : self.decoder.model.config.n_tokens]
        logprobs = logits.log_softmax(1, torch.float32)
        return logprobs.gather(1, targets[:, None])[:, 0], logits.argmax(1) == targets
