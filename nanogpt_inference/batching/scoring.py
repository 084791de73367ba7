"""Log-probabilities of given texts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nanogpt_inference.backends.choice import backend_for
from nanogpt_inference.batching.encoding import encode_all, encode_prompts, named
from nanogpt_inference.batching.job import check_ids, overflow
from nanogpt_inference.batching.request import shortened
from nanogpt_inference.batching.scorer import Scorer, Window
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder


@dataclass(repr=False)
class Score:
    prompt_index: int
    prompt: str
    continuation: str | None
    tokens: list[int]  # of the continuation, or without one, of the prompt after its first token
    logprobs: list[float]  # one for each of them
    greedy: bool = True  # each was the likeliest

    @property
    def place(self) -> tuple[int, int]:
        """In the job's order."""
        return self.prompt_index, 0

    def __repr__(self) -> str:
        text = shortened(self.prompt if self.continuation is None else self.continuation)
        total = f"{len(self.tokens)} tokens, logprobs sum to {sum(self.logprobs):.3f}"
        return f"Score({text}, {total}, greedy={self.greedy})"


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
        self.total = len(prompts)
        self.batch_size = 4 * backend_for(decoder).traits.batch_size  # that a rank takes at once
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
        scorer = Scorer(self.decoder)
        scores: list[Score] = []
        windows: list[tuple[Score, Window]] = []
        tokens = 0
        for i in numbers:
            scored = self.ids[i][self.given[i] :]
            score = Score(i, self.prompts[i], self.continuations[i], scored, [])
            for window in self._windows(i):
                if tokens >= scorer.backend.traits.scoring_tokens:
                    yield from self._finish(scorer, windows, scores)
                    scores, windows, tokens = [], [], 0
                    if watch:
                        watch(())
                windows.append((score, window))
                tokens += len(window.ids)
            scores.append(score)
        yield from self._finish(scorer, windows, scores)

    def _windows(self, index: int) -> Iterator[Window]:
        """Each token is scored once, after all before it, or at least half a block of that."""
        ids = self.ids[index]
        done = self.given[index]
        block = self.decoder.model.config.block_size
        while done < len(ids):
            end = min(len(ids), max(block + 1, done + max(1, block // 2)))
            yield Window(ids[max(0, end - 1 - block) : end], end - done)
            done = end

    def _finish(
        self, scorer: Scorer, windows: list[tuple[Score, Window]], scores: list[Score]
    ) -> Iterator[list[Score]]:
        """Run the windows, which completes the scores."""
        logprobs, greedy = scorer.run([window for _, window in windows]) if windows else ([], [])
        at = 0
        for score, window in windows:
            score.logprobs += logprobs[at : at + window.scored]
            score.greedy &= all(greedy[at : at + window.scored])
            at += window.scored
        for i, score in enumerate(scores):
            if not math.isfinite(sum(score.logprobs)):
                yield scores[:i]
                raise overflow(self.decoder.model, self.names[score.prompt_index])
        yield scores
