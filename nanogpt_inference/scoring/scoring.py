"""Log-probabilities of given texts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from nanogpt_inference.backends.choice import backend_of
from nanogpt_inference.checks import check_top, overflow, window_for
from nanogpt_inference.json_rows import as_pairs, as_row, shortened
from nanogpt_inference.loading.encoding import Text, named
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder, check
from nanogpt_inference.prefix.finding import Prefix, Worth, shared_prefixes
from nanogpt_inference.scoring.requests import ScoringRequest, TokenFile, requests_of
from nanogpt_inference.scoring.scorer import Scorer, Window

# A longer prefix saves running its tokens again, and costs only a copy of its parent.
WORTH = Worth(least_length=8, parent_cost=0.1)
SCORE_FIELDS = ("prompt_index", "prompt", "continuation", "tokens", "logprobs", "greedy")


@dataclass(repr=False)
class Score:
    prompt_index: int
    prompt: str
    continuation: str | None
    tokens: list[int]  # of the continuation, or without one, of the prompt after its first token
    logprobs: list[float]  # one for each of them
    greedy: bool = True  # each was the likeliest
    choice_index: int | None = None  # if the continuation is one of several
    prompt_ids: list[int] | None = None  # if the prompt was given as ids
    top_logprobs: list[list[list]] | None = None  # for each of `tokens`: [id, logprob] pairs

    @property
    def place(self) -> tuple[int, int]:
        """In the job's order."""
        return self.prompt_index, self.choice_index or 0

    def as_dict(self) -> dict[str, Any]:
        """Its row of JSON Lines."""
        return as_row(self, always=SCORE_FIELDS)

    def __repr__(self) -> str:
        text = shortened(self.prompt if self.continuation is None else self.continuation)
        total = f"{len(self.tokens)} tokens, logprobs sum to {sum(self.logprobs):.3f}"
        return f"Score({text}, {total}, greedy={self.greedy})"


class Scoring:
    """As `Job`, but nothing is generated.

    Each prompt has a continuation, or a list of choices, or None to score the prompt itself.
    A text that is longer than `window` is scored in windows that `overlap`, by default by half.
    """

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        prompts: Sequence[Text] | Mapping[str, Text] | TokenFile,
        continuations: Sequence[Text | Sequence[Text] | None] | None = None,
        *,
        window: int | None = None,
        overlap: int | None = None,
        top_logprobs: int = 0,
    ) -> None:
        self.decoder = decoder
        self.tokenizer = tokenizer
        self.window = window_for(decoder.model.config, window)
        self.top_logprobs = check_top(decoder.model.config, top_logprobs)
        if overlap is None:  # a file of ids is scored as nanoGPT's train.py does it
            overlap = (
                0
                if isinstance(prompts, TokenFile)
                else min(self.window - 1, math.ceil(self.window / 2))
            )
        self.overlap = check("`overlap`", overlap, 0, self.window - 1)

        self.requests: Sequence[ScoringRequest]  # one for each score
        if isinstance(prompts, TokenFile):
            self.requests = prompts.in_windows(decoder.model.config, self.window, self.overlap)
        else:
            self.requests = requests_of(decoder.model, tokenizer, named(prompts), continuations)
        self.total = len(self.requests)
        self.setup_seconds = 0.0
        self.batch_size = 4 * backend_of(decoder).policy.batch_size  # that a rank takes at once

    def place_of(self, number: int) -> tuple[int, int]:
        request = self.requests[number]
        return request.prompt_index, request.choice_index or 0

    def __iter__(self) -> Iterator[Score]:
        for batch in self.batches(range(self.total)):
            yield from batch

    def batches(
        self, numbers: Iterable[int], watch: Callable[[Sequence[Any]], None] | None = None
    ) -> Iterator[list[Score]]:
        """The scores with these rising numbers, as they become ready."""
        self.decoder.check_model()
        numbers = iter(numbers)
        prefixes = self._shared_prefixes()
        scores_prefixes = any(len(self.requests[number].given) == 1 for number in prefixes)
        scorer = Scorer(self.decoder, list(prefixes.values()), scores_prefixes, self.top_logprobs)

        scores: dict[int, Score] = {}  # by number; the last may have more windows to come
        windows: list[Window] = []
        tokens = 0
        for number in numbers:
            request = self.requests[number]
            scores[number] = self._empty_score(request)
            for window in self._windows(request, prefixes.get(number), number):
                if tokens >= scorer.backend.policy.scoring_tokens:
                    self._run(scorer, windows, scores)
                    unfinished = scores.pop(number)
                    yield from self._finished(scores)
                    scores, windows, tokens = {number: unfinished}, [], 0
                    if watch:
                        watch(())
                    self.decoder.check_model()  # the caller may have changed it
                    if backend_of(self.decoder) is not scorer.backend:
                        yield from self.batches(chain([number], numbers), watch)
                        return
                windows.append(window)
                tokens += len(window.ids)
        self._run(scorer, windows, scores)
        yield from self._finished(scores)

    def _shared_prefixes(self) -> dict[int, Prefix]:
        """By the request's number. Only a request that fits in one window can have one."""
        if not isinstance(self.requests, list):  # a file of ids
            return {}
        shareable = []
        work = 0
        for request in self.requests:
            length = len(request.given) + len(request.scored)
            work += length
            if length > self.window + 1:
                shareable.append(request.given[:0])
            elif request.continuation is None:
                shareable.append(request.ids[:-1])
            else:
                shareable.append(request.given)
        least_saving = backend_of(self.decoder).policy.least_saving
        prefixes = shared_prefixes(shareable, 1, WORTH, work, least_saving)
        return {number: prefix for number, prefix in enumerate(prefixes) if prefix}

    def _empty_score(self, request: ScoringRequest) -> Score:
        prompt, continuation = request.prompt, request.continuation
        return Score(
            prompt_index=request.prompt_index,
            prompt=self.tokenizer.as_text(prompt),
            continuation=None if continuation is None else self.tokenizer.as_text(continuation),
            tokens=request.scored.tolist(),
            logprobs=[],
            choice_index=request.choice_index,
            prompt_ids=None if isinstance(prompt, str) else prompt.tolist(),
            top_logprobs=[] if self.top_logprobs else None,
        )

    def _windows(
        self, request: ScoringRequest, prefix: Prefix | None, number: int
    ) -> Iterator[Window]:
        """Each token is scored once, after all that comes before it or `overlap` tokens of that."""
        ids = request.ids
        done = len(request.given)
        while done < len(ids):
            end = min(len(ids), max(self.window + 1, done + self.window - self.overlap))
            first = prefix.length if prefix else max(0, end - 1 - self.window)
            yield Window(ids[first:end], end - done, prefix, number)
            done = end

    def _run(self, scorer: Scorer, windows: list[Window], scores: dict[int, Score]) -> None:
        """Add each window's results to its score."""
        results = scorer.run(windows) if windows else []
        for window, logprobs in zip(windows, results, strict=True):
            score = scores[window.text_index]
            score.logprobs += logprobs.logprobs.tolist()
            score.greedy &= bool(logprobs.greedy.all())
            if score.top_logprobs is not None:
                score.top_logprobs += as_pairs(
                    logprobs.top_ids.tolist(), logprobs.top_logprobs.tolist()
                )

    def _finished(self, scores: dict[int, Score]) -> Iterator[list[Score]]:
        """Yield the scores in one list. If one overflowed, yield those before it, and raise."""
        finished: list[Score] = []
        for number, score in scores.items():
            if not math.isfinite(sum(score.logprobs)):
                yield finished
                raise overflow(self.decoder.model, self.requests[number].name)
            finished.append(score)
        yield finished
