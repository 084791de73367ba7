"""Run windows of given tokens through a back end, and find each token's log-probability."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends import memory
from nanogpt_inference.backends.choice import backend_for
from nanogpt_inference.backends.operands import Packed
from nanogpt_inference.backends.packed import PrefixesOf, packed, spread
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.batching.plan import depth_of
from nanogpt_inference.model import Decoder, generating
from nanogpt_inference.prefix.cache import PrefixCache
from nanogpt_inference.prefix.finding import Prefix, most_at_once

HEAD_ROWS = 1024  # positions whose logits are held at once


class Window(NamedTuple):
    ids: array  # those after its prefix: the ones that run, and the one after them
    scored: int  # how many of the last tokens are scored, which may reach back into the prefix
    prefix: Prefix | None = None
    user: int = 0  # its text's index, as `Prefix.users` has it


class Logprobs(NamedTuple):
    """For some tokens."""

    logprobs: np.ndarray
    greedy: np.ndarray  # was it the likeliest?
    top_ids: np.ndarray  # (tokens, k): the likeliest there
    top_logprobs: np.ndarray

    def part(self, first: int, end: int | None = None) -> "Logprobs":
        return Logprobs(*[field[first:end] for field in self])

    def after(self, earlier: "Logprobs | None") -> "Logprobs":
        if earlier is None:
            return self
        return Logprobs(*map(np.concatenate, zip(earlier, self, strict=True)))


class Scorer:
    def __init__(
        self, decoder: Decoder, prefixes: set[Prefix], scores_starts: bool, top: int
    ) -> None:
        """`scores_starts` says that some windows score tokens within their prefixes."""
        self.decoder = decoder
        self.backend = backend_for(decoder)
        self.device = self.backend.device
        self.scores_starts = scores_starts
        self.top = top
        self.prefixes = self._room_for(prefixes)
        self.judged_starts: dict[int, Logprobs] = {}  # by row: each token that the prefix predicts

    @torch.inference_mode(False)
    def _room_for(self, prefixes: set[Prefix]) -> PrefixCache:
        model = self.decoder.model
        traits = self.backend.traits
        if not prefixes:
            return PrefixCache(self.backend, 0, 0)
        slots = memory.capacity_for(model, self.backend, max(prefix.length for prefix in prefixes))
        budget = min(traits.prefix_bytes, memory.free_memory(self.device) / 2)
        fit = int(budget // (slots * memory.slot_bytes(self.backend)))
        useful = most_at_once(prefixes, span=traits.batch_size)
        return PrefixCache(self.backend, max(depth_of(prefixes), min(fit, useful)), slots)

    def run(self, windows: Sequence[Window]) -> Iterator[Logprobs]:
        """For each window, its scored tokens."""
        counts = [min(window.scored, len(window.ids) - 1) for window in windows]  # after the prefix
        order: list[int] = []  # the windows' numbers, as they ran
        in_starts: dict[int, Logprobs] = {}  # by a window's number
        queued: list[list[Tensor]] = []
        with self.decoder.lock, generating(self.device):
            while len(order) < len(windows):
                start_rows, numbers = zip(*self._next_pass(windows, len(order)), strict=True)
                self._fill_starts()
                some = [windows[number] for number in numbers]
                queued += self._run_pass(some, start_rows, [counts[number] for number in numbers])
                for row, number in zip(start_rows, numbers, strict=True):
                    if missing := windows[number].scored - counts[number]:
                        in_starts[number] = self.judged_starts[row].part(-missing)
                order += numbers
            logprobs = _fetched(queued)

        # The results lie end to end in the order in which the windows ran.
        ends = accumulate(counts[number] for number in order)
        end_of = dict(zip(order, ends, strict=True))
        for number, count in enumerate(counts):
            end = end_of[number]
            yield logprobs.part(end - count, end).after(in_starts.get(number))

    def _next_pass(self, windows: Sequence[Window], first: int) -> list[tuple[int, int]]:
        """The windows that fit in a pass, with their prefixes held: (that prefix's row, number)."""
        self.prefixes.unlock()
        chosen: list[tuple[int, int]] = []
        tokens = 0
        for number in range(first, len(windows)):
            window = windows[number]
            tokens += len(window.ids) - 1
            if chosen and tokens > memory.PREFILL_TOKENS:
                break
            row = self.prefixes.lock(window.prefix, window.user) if window.prefix else -1
            if row is None:
                break
            chosen.append((row, number))
        return sorted(chosen)  # so that tiles share a prefix

    def _fill_starts(self) -> None:
        cache = self.prefixes.cache
        for prefixes, tokens in self.prefixes.passes():
            if not self.scores_starts:
                # With None for `wanted`, the decoder would keep a graph that points at our cache.
                self.backend.extend(tokens, cache, wanted=tokens.ids[:0])
                continue
            predicted = [
                prefix.text[prefix.inherited + 1 : prefix.length + 1] for prefix in prefixes
            ]
            targets = np.frombuffer(b"".join(predicted), np.int32)
            logprobs = _fetched(self._judge(tokens, cache, np.arange(len(targets)), targets))
            row_of = self.prefixes.row_of
            at = 0
            for prefix, ids in zip(prefixes, predicted, strict=True):
                parents = self.judged_starts[row_of[prefix.parent]] if prefix.parent else None
                self.judged_starts[row_of[prefix]] = logprobs.part(at, at + len(ids)).after(parents)
                at += len(ids)

    def _run_pass(
        self, windows: list[Window], start_rows: Sequence[int], counts: list[int]
    ) -> list[list[Tensor]]:
        """Run the windows, and judge the last `counts` tokens of each."""
        lengths = np.array([len(window.ids) - 1 for window in windows])
        ids = np.frombuffer(b"".join(window.ids for window in windows), np.int32)
        texts = np.arange(len(windows))
        text, number = spread(texts, lengths)
        place = np.arange(len(text)) + text  # in `ids`, where each window has one token more
        wanted = np.flatnonzero(number >= (lengths - counts)[text])

        inputs = put(ids[place].astype(np.int64), self.device)
        prefix_len = np.array([window.prefix.length if window.prefix else 0 for window in windows])
        after = PrefixesOf(self.prefixes.cache, np.array(start_rows), prefix_len)
        tokens = packed(lambda row, pos: inputs, texts, lengths, self.device, after)
        return self._judge(tokens, None, wanted, ids[place[wanted] + 1])

    def _judge(
        self, tokens: Packed, cache: Tensor | None, wanted: np.ndarray, targets: np.ndarray
    ) -> list[list[Tensor]]:
        """The fields of `Logprobs`, in pieces, on the device."""
        numbers, ids = put(np.stack([wanted, targets]), self.device)
        states = self.backend.extend(tokens, cache, numbers)
        assert states is not None
        pieces = []
        for x, target in zip(states.split(HEAD_ROWS), ids.split(HEAD_ROWS), strict=True):
            logits = self.backend.head(x)[:, : self.decoder.model.config.n_tokens]
            logprobs = logits.log_softmax(1, torch.float32)
            of_target = logprobs.gather(1, target[:, None])[:, 0]
            top = logprobs.topk(self.top)
            pieces.append([of_target, logits.argmax(1) == target, top.indices, top.values])
        return pieces


def _fetched(pieces: list[list[Tensor]]) -> Logprobs:
    return Logprobs(*[torch.cat(field).cpu().numpy() for field in zip(*pieces, strict=True)])
