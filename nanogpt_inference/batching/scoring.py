"""Log-probabilities of given texts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogpt_inference.batching import passes
from nanogpt_inference.batching.encoding import encode_all, encode_prompts, named
from nanogpt_inference.batching.job import check_ids, overflow
from nanogpt_inference.batching.memory import PREFILL_TOKENS
from nanogpt_inference.batching.request import shortened
from nanogpt_inference.batching.rows import spread
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder

HEAD_ROWS = 1024  # positions whose logits are held at once


@dataclass(repr=False)
class Score:
    prompt_index: int
    prompt: str
    continuation: str | None
    tokens: list[int]  # of the continuation, or without one, of the prompt after its first token
    logprobs: list[float]  # one for each of them
    greedy: bool = True  # each was the likeliest

    def __repr__(self) -> str:
        text = shortened(self.prompt if self.continuation is None else self.continuation)
        total = f"{len(self.tokens)} tokens, logprobs sum to {sum(self.logprobs):.3f}"
        return f"Score({text}, {total}, greedy={self.greedy})"


class Window(NamedTuple):
    score: Score
    ids: list[int]  # at most block_size that run, and the one after them
    scored: int  # how many of the last ids it predicts


class Scoring:
    """As `Job`, but nothing is generated. A continuation of None scores the prompt itself."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        prompts: Sequence[str] | Mapping[str, str],
        continuations: Sequence[str | None] | None = None,
    ) -> None:
        prompts = named(prompts)
        self.decoder, self.names, self.prompts = decoder, list(prompts), list(prompts.values())
        self.total, self.batch_size = len(prompts), 4096 if decoder.device.type == "cuda" else 64
        if isinstance(continuations, Mapping) or not isinstance(continuations, Iterable | None):
            raise ValueError(
                f"continuations must be a list of strings, not {type(continuations).__name__}"
            )
        self.continuations = [None] * self.total if continuations is None else list(continuations)
        if len(self.continuations) != self.total:
            raise ValueError(f"{self.total} prompts need as many continuations")
        self.ids = encode_prompts(tokenizer, prompts)
        self.given = [1] * self.total  # how many of each text's ids are not scored
        continued = [i for i, text in enumerate(self.continuations) if text is not None]
        texts: Any = {
            f"the continuation of {self.names[i]}": self.continuations[i] for i in continued
        }
        for i, ids, text in zip(
            continued, encode_all(tokenizer, texts), texts.values(), strict=True
        ):
            self.given[i] = len(self.ids[i])
            # It begins each text with a space or a token.
            if tokenizer.to_bytes(ids) != text.encode():
                whole = tokenizer.encode(self.prompts[i] + text)
                ids = whole[self.given[i] :] if whole[: self.given[i]] == self.ids[i] else ids
            self.ids[i] += ids
        check_ids(decoder.model, tokenizer, self.names, self.ids)

    def __iter__(self) -> Iterator[Score]:
        for batch in self.batches(range(self.total)):
            yield from batch

    def batches(
        self, numbers: Iterable[int], watch: Callable[[Sequence[Any]], None] | None = None
    ) -> Iterator[list[Score]]:
        # Tokens between two reads.
        most = 16 * PREFILL_TOKENS if self.decoder.device.type == "cuda" else 4096
        scores: list[Score] = []
        windows: list[Window] = []
        tokens = 0
        for i in numbers:
            score = Score(
                i, self.prompts[i], self.continuations[i], self.ids[i][self.given[i] :], []
            )
            for window in self._windows(score):
                if tokens >= most:
                    yield from self._finish(windows, scores)
                    scores, windows, tokens = [], [], 0
                    if watch:
                        watch(())
                windows.append(window)
                tokens += len(window.ids)
            scores.append(score)
        yield from self._finish(windows, scores)

    def _windows(self, score: Score) -> Iterator[Window]:
        """Each token is scored once, after all that comes before it or at least half a block of that."""
        ids, done = self.ids[score.prompt_index], self.given[score.prompt_index]
        block = self.decoder.model.config.block_size
        while done < len(ids):
            end = min(len(ids), max(block + 1, done + max(1, block // 2)))
            yield Window(score, ids[max(0, end - 1 - block) : end], end - done)
            done = end

    def _finish(self, windows: list[Window], scores: list[Score]) -> Iterator[list[Score]]:
        """Run the windows, which completes the scores."""
        logprobs, greedy = self._run(windows).tolist() if windows else ([], [])
        at = 0
        for score, _, scored in windows:
            score.logprobs += logprobs[at : at + scored]
            score.greedy &= all(greedy[at : at + scored])
            at += scored
        for i, score in enumerate(scores):
            if not math.isfinite(sum(score.logprobs)):
                yield scores[:i]
                raise overflow(self.decoder.model, self.names[score.prompt_index])
        yield scores

    def _run(self, windows: list[Window]) -> Tensor:
        """(2, n): for each scored token in order, its log-probability and whether it was the likeliest."""
        model = self.decoder.model
        device, packed = (
            model.lm_head.weight.device,
            getattr(self.decoder.engine.prefill, "packed", None),
        )
        lengths, scored = np.array([(len(w.ids) - 1, w.scored) for w in windows]).T
        ids = torch.from_numpy(
            np.fromiter(chain.from_iterable(w.ids for w in windows), np.int64)
        ).to(device)
        starts = (lengths + 1).cumsum() - (lengths + 1)  # of each window, in ids
        firsts = scored.cumsum() - scored  # and in the results
        results = torch.empty(2, int(scored.sum()), dtype=torch.float32, device=device)

        def put(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(device)

        def finish(group: np.ndarray, states: Tensor) -> Tensor:
            window, nth = spread(group, scored[group])
            targets = put((starts + lengths + 1 - scored)[window] + nth)
            places = put(firsts[window] + nth)
            for first in range(0, len(states), HEAD_ROWS):
                rows = slice(first, first + HEAD_ROWS)
                logits = model.lm_head(states[rows])[:, : model.config.n_tokens]
                logprobs, wanted = logits.log_softmax(1, torch.float32), ids[targets[rows]]
                results[0, places[rows]] = logprobs.gather(1, wanted[:, None])[:, 0]
                results[1, places[rows]] = (logits.argmax(1) == wanted).float()
            return states

        def padded(group: np.ndarray, width: int) -> Tensor:
            idx = ids[put(starts[group, None] + np.minimum(np.arange(width), lengths[group, None]))]
            row, nth = spread(np.arange(len(group)), scored[group])
            wanted = put(row * width + (lengths - scored)[group][row] + nth)
            return finish(group, model.transformer.ln_f(model.hidden(idx).flatten(0, 1)[wanted]))

        if not packed:
            passes.in_groups(
                lengths, PREFILL_TOKENS if device.type == "cuda" else 2048, device, padded
            )
            return results
        with passes.uncaptured(device):
            for pack in passes.packs(lengths, PREFILL_TOKENS):
                group = np.arange(pack.start, pack.stop)
                window, pos = spread(group, lengths[group])
                wanted = put(np.flatnonzero(pos >= (lengths - scored)[window]))
                finish(
                    group,
                    packed(model, ids[put(starts[window] + pos)], None, put(pos), None, wanted),
                )
        return results
