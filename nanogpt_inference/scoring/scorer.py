"""Run windows of given tokens through a back end, and find each token's log-probability."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.backends import memory, policy
from nanogpt_inference.backends.choice import backend_of
from nanogpt_inference.backends.packed import Packed, Prefixes, packed, ranges
from nanogpt_inference.backends.transfers import put
from nanogpt_inference.model import Decoder, dtype_of, generating
from nanogpt_inference.prefix.cache import NO_PREFIX, Demand, PrefixCache
from nanogpt_inference.prefix.finding import Prefix

SOFTMAX_ROWS = 1024  # of logits, whose log-probabilities are held at once


class Window(NamedTuple):
    ids: array  # after its prefix. All but the last run, and each predicts the next.
    scored: int  # how many of the last tokens are scored, which may reach back into the prefix
    prefix: Prefix | None = None
    text_index: int = 0  # as in `Prefix.users`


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


Queued = list[list[Tensor]]  # the fields of `Logprobs`, in pieces, on the device


class Scorer:
    @torch.inference_mode(False)
    def __init__(
        self, decoder: Decoder, prefixes: list[Prefix], scores_prefixes: bool, top: int
    ) -> None:
        """`scores_prefixes` says that some windows score tokens within their prefixes."""
        self.decoder = decoder
        self.backend = backend_of(decoder)
        self.device = self.backend.device
        self.scores_prefixes = scores_prefixes
        self.top = top
        self.prefix_logprobs: dict[int, Logprobs] = {}  # by row: each token that it predicts

        config = decoder.model.config
        free = memory.free_memory(self.device)
        demand = Demand(self.backend, prefixes, config.block_size)
        rows = demand.with_spare(demand.depth, self.backend.policy.batch_size, free / 2)
        self.prefixes = PrefixCache(self.backend, rows, demand.slots)
        logit_bytes = min(self.backend.policy.logit_bytes, free / 4)
        fit = int(logit_bytes // (config.vocab_size * dtype_of(decoder.model).itemsize))
        self.pass_tokens = min(fit, policy.PREFILL_TOKENS)

    def run(self, windows: list[Window]) -> list[Logprobs]:
        """For each window, its scored tokens."""
        queued: Queued = []
        spans = {}  # by a window's number: where its results are in `queued`
        from_prefix = {}  # by a window's number: its results within its prefix
        end = 0
        with self.decoder.lock, generating(self.device):
            for numbers, prefix_rows in self._passes(windows):
                self._fill_prefixes()
                queued += self._run_pass([windows[number] for number in numbers], prefix_rows)
                for number, row in zip(numbers, prefix_rows, strict=True):
                    window = windows[number]
                    own = min(window.scored, len(window.ids) - 1)
                    spans[number] = end, end + own
                    end += own
                    if own < window.scored:
                        from_prefix[number] = self.prefix_logprobs[row].part(own - window.scored)
            results = _fetched(queued)
        return [results.part(*spans[i]).after(from_prefix.get(i)) for i in range(len(windows))]

    def _passes(self, windows: list[Window]) -> Iterator[tuple[list[int], list[int]]]:
        """For each pass: its windows' numbers, and the rows in which their prefixes are locked."""
        number = 0
        while number < len(windows):
            self.prefixes.unlock()
            row_of: dict[int, int] = {}
            tokens = 0
            while number < len(windows):
                window = windows[number]
                tokens += len(window.ids) - 1
                if row_of and tokens > self.pass_tokens:
                    break
                row = (
                    self.prefixes.lock(window.prefix, window.text_index)
                    if window.prefix
                    else NO_PREFIX
                )
                if row is None:
                    break
                row_of[number] = row
                number += 1
            numbers = sorted(row_of, key=row_of.__getitem__)  # so that tiles share a prefix
            yield numbers, [row_of[number] for number in numbers]

    def _fill_prefixes(self) -> None:
        cache = self.prefixes.cache
        for prefixes, tokens in self.prefixes.passes(self.pass_tokens):
            if not self.scores_prefixes:
                self.backend.extend(tokens, cache, wanted=None)
                continue
            predicted = [p.text[p.inherited + 1 : p.length + 1] for p in prefixes]
            targets = np.frombuffer(b"".join(predicted), np.int32)
            results = _fetched(self._score(tokens, cache, np.arange(len(targets)), targets))
            row_of = self.prefixes.row_of
            for prefix, ids in zip(prefixes, predicted, strict=True):
                inherited = self.prefix_logprobs[row_of[prefix.parent]] if prefix.parent else None
                self.prefix_logprobs[row_of[prefix]] = results.part(0, len(ids)).after(inherited)
                results = results.part(len(ids))

    def _run_pass(self, windows: list[Window], prefix_rows: list[int]) -> Queued:
        """The windows [a b c d] and [e f g], which score their last two tokens and their last one:

        inputs    a b c e f
        wanted      1 2   4     numbers among the inputs
        targets     c d   g
        """
        ids = np.frombuffer(b"".join(window.ids for window in windows), np.int32)
        lengths = np.array([len(window.ids) - 1 for window in windows])  # of the inputs
        scored = np.minimum([window.scored for window in windows], lengths)
        ends = (lengths + 1).cumsum()  # in `ids`
        inputs = put(ids[ranges(ends - 1 - lengths, lengths)].astype(np.int64), self.device)
        wanted = ranges(lengths.cumsum() - scored, scored)
        targets = ids[ranges(ends - scored, scored)]

        prefix_len = np.array([window.prefix.length if window.prefix else 0 for window in windows])
        prefixes = Prefixes(self.prefixes.cache, np.array(prefix_rows), prefix_len)
        rows = np.arange(len(windows))
        tokens = packed(lambda row, pos: inputs, rows, lengths, self.device, prefixes)
        return self._score(tokens, None, wanted, targets)

    def _score(
        self, tokens: Packed, cache: Tensor | None, wanted: np.ndarray, targets: np.ndarray
    ) -> Queued:
        numbers, ids = put(np.stack([wanted, targets]), self.device)
        logits = self.backend.extend(tokens, cache, numbers)
        assert logits is not None
        pieces = []
        for some, target in zip(logits.split(SOFTMAX_ROWS), ids.split(SOFTMAX_ROWS), strict=True):
            logprobs = some.log_softmax(1, torch.float32)
            of_target = logprobs.gather(1, target[:, None])[:, 0]
            top = logprobs.topk(self.top)
            pieces.append([of_target, some.argmax(1) == target, top.indices, top.values])
        return pieces


def _fetched(pieces: Queued) -> Logprobs:
    return Logprobs(*[torch.cat(field).cpu().numpy() for field in zip(*pieces, strict=True)])
