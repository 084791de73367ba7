"""Log-probabilities of given texts."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nanogpt_inference.backends.choice import backend_for
from nanogpt_inference.batching.encoding import encode_all, encode_prompts, named
from nanogpt_inference.batching.job import check_ids, overflow
from nanogpt_inference.batching.plan import shared_starts
from nanogpt_inference.batching.request import shortened
from nanogpt_inference.batching.scorer import Scorer, Window
from nanogpt_inference.batching.starts import Worth, distinct
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder

WORTH = Worth(least_length=8, parent_cost=0.1)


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
        self.prompt_tokens = encode_prompts(tokenizer, prompts)
        self.tokens = list(self.prompt_tokens)
        self.given = [1] * self.total  # how many of each text's ids are not scored
        continued = [i for i, text in enumerate(self.continuations) if text is not None]
        texts: Any = {
            f"the continuation of {self.names[i]}": self.continuations[i] for i in continued
        }
        for i, ids, text in zip(
            continued, encode_all(tokenizer, texts), texts.values(), strict=True
        ):
            self.given[i] = len(self.tokens[i])
            if tokenizer.to_bytes(ids) != text.encode():  # it begins with a space or a token
                whole = array("i", tokenizer.encode(self.prompts[i] + text))
                ids = whole[self.given[i] :] if whole[: self.given[i]] == self.tokens[i] else ids
            self.tokens[i] = self.tokens[i] + ids
        check_ids(decoder.model, tokenizer, self.names, self.tokens)

    @property
    def ids(self) -> list[list[int]]:
        return [tokens.tolist() for tokens in self.tokens]

    def plan(self) -> None:
        """Scoring finds its starts when it runs."""

    def __iter__(self) -> Iterator[Score]:
        for batch in self.batches(range(self.total)):
            yield from batch

    def batches(
        self, numbers: Iterable[int], watch: Callable[[Sequence[Any]], None] | None = None
    ) -> Iterator[list[Score]]:
        block = self.decoder.model.config.block_size
        pairs = zip(self.prompt_tokens, self.tokens, strict=True)
        texts = [
            prompt[: len(whole) - 1] if len(whole) <= block + 1 else prompt[:0]
            for prompt, whole in pairs
        ]
        work = sum(map(len, self.tokens))
        self.starts = shared_starts(backend_for(self.decoder), texts, 1, WORTH, work)
        scorer = Scorer(self.decoder, distinct(self.starts), None in self.continuations, 0)
        scores: list[Score] = []
        windows: list[tuple[Score, Window]] = []
        tokens = 0
        for i in numbers:
            scored = self.tokens[i][self.given[i] :].tolist()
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
        ids = self.tokens[index]
        start = self.starts[index]
        done = self.given[index]
        block = self.decoder.model.config.block_size
        while done < len(ids):
            end = min(len(ids), max(block + 1, done + max(1, block // 2)))
            first = start.length if start else max(0, end - 1 - block)
            yield Window(ids[first:end], end - done, start, index)
            done = end

    def _finish(
        self, scorer: Scorer, windows: list[tuple[Score, Window]], scores: list[Score]
    ) -> Iterator[list[Score]]:
        """Run the windows, which completes the scores."""
        results = scorer.run([window for _, window in windows]) if windows else []
        for (score, _), judged in zip(windows, results, strict=True):
            score.logprobs += judged.logprobs.tolist()
            score.greedy &= bool(judged.greedy.all())
        for i, score in enumerate(scores):
            if not math.isfinite(sum(score.logprobs)):
                yield scores[:i]
                raise overflow(self.decoder.model, self.names[score.prompt_index])
        yield scores
