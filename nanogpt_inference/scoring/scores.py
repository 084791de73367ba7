"""A score, and how a group's scores are made from the arrays that its passes give."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

import numpy as np

from nanogpt_inference.backends.logprobs import Logprobs, joined
from nanogpt_inference.backends.packed import ranges
from nanogpt_inference.json_rows import as_pairs, as_row, shortened
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.scoring.options import ScoringOptions
from nanogpt_inference.scoring.requests import Group
from nanogpt_inference.scoring.words import words_of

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
    entropy: list[float] | None = None  # for each of `tokens`: the model's there, in nats
    words: list[dict[str, Any]] | None = None  # each has its text, start, end and logprob

    @property
    def logprob(self) -> float:
        return sum(self.logprobs, 0.0)

    @property
    def place(self) -> tuple[int, int]:
        """In the job's order."""
        return self.prompt_index, self.choice_index or 0

    def as_dict(self) -> dict[str, Any]:
        """Its row of JSON Lines."""
        return as_row(self, always=SCORE_FIELDS) | {"logprob": round(self.logprob, 6)}

    def __repr__(self) -> str:
        text = shortened(self.prompt if self.continuation is None else self.continuation)
        total = f"{len(self.tokens)} tokens, logprobs sum to {self.logprob:.3f}"
        return f"Score({text}, {total}, greedy={self.greedy})"


class ScoreMaker:
    """Takes the results of a group's passes in order, and hands out each score once it is whole."""

    def __init__(self, group: Group, tokenizer: Tokenizer, options: ScoringOptions) -> None:
        self.group = group
        self.tokenizer = tokenizer
        self.options = options
        self.first_scored = group.firsts + group.given  # in the group's `ids`
        self.counts = group.lengths - group.given  # of each text's scored tokens
        self.ends = self.counts.cumsum()  # in the results
        self.done = 0  # texts that were handed out
        self.arrived = 0  # results so far
        self.unused: list[Logprobs] = []  # the last of those, which belong to later texts
        self.overflowed: str | None = None  # the name of a text whose logits were not finite

    def add(self, count: int, wait: Callable[[], Logprobs]) -> list[Score]:
        """The scores that a pass's `count` results complete, but none from one that overflowed on.

        What needs no result is made before the wait, while the device is still busy.
        """
        texts = slice(self.done, self._complete(self.arrived + count))
        bounds = [0, *self.counts[texts].cumsum().tolist()]  # of each text's results
        fields = self._without_results(texts, bounds)

        results = wait()
        is_finite = np.append(np.isfinite(results.logprobs), False)
        sound = self.arrived + int(is_finite.argmin())  # results before the first that overflowed
        self.arrived += count
        self.done = self._complete(sound)
        if sound < self.arrived:
            self.overflowed = self.group.requests.name[self.done]
        self.unused.append(results)
        if self.done == texts.start:
            return []
        results = joined(self.unused)
        self.unused = [results.of(slice(bounds[-1], None))]
        fields |= self._from_results(results.of(slice(bounds[-1])), bounds)

        # Make the first score from each column's first entry, and so on, up to any overflow.
        columns = [fields.get(name, repeat(None)) for name in Score.__dataclass_fields__]
        scores = list(islice(map(Score, *columns), self.done - texts.start))
        if self.options.words:
            for score in scores:
                score.words = self._words(score)
        return scores

    def _complete(self, results: int) -> int:
        """How many texts so many results complete."""
        return int(self.ends.searchsorted(results, "right"))

    def _without_results(self, texts: slice, bounds: list[int]) -> dict[str, Iterable]:
        """Some fields of `Score`, with an entry for each text."""
        requests = self.group.requests
        prompts = requests.prompt[texts]
        ints = _ints(len(self.tokenizer.pieces))
        tokens = ints[self.group.ids[ranges(self.first_scored[texts], self.counts[texts])]]
        of_ids = {id(p): p for p in prompts if not isinstance(p, str)}  # once for all its choices
        as_text = {key: self.tokenizer.as_text(ids) for key, ids in of_ids.items()}
        as_list = {key: ints.take(ids).tolist() for key, ids in of_ids.items()}
        return {
            "prompt_index": requests.prompt_index[texts],
            "prompt": [as_text.get(id(prompt), prompt) for prompt in prompts],
            "continuation": list(map(self.tokenizer.as_text, requests.continuation[texts])),
            "tokens": _cut(tokens.tolist(), bounds),
            "choice_index": requests.choice_index[texts],
            "prompt_ids": [as_list.get(id(prompt)) for prompt in prompts],
        }

    def _from_results(self, results: Logprobs, bounds: list[int]) -> dict[str, Iterable]:
        misses = np.append(0, (~results.greedy).cumsum())[bounds]  # before each bound
        fields: dict[str, Iterable] = {
            "logprobs": _cut(results.logprobs.tolist(), bounds),
            "greedy": (np.diff(misses) == 0).tolist(),
        }
        if self.options.top_logprobs:
            fields["top_logprobs"] = _cut(as_pairs(results.top_ids, results.top_logprobs), bounds)
        if self.options.entropy:
            fields["entropy"] = _cut(results.entropy.tolist(), bounds)
        return fields

    def _words(self, score: Score) -> list[dict[str, Any]]:
        if score.continuation is not None:
            data = self.tokenizer.to_bytes(score.tokens)
        elif score.prompt_ids is not None:
            data = self.tokenizer.to_bytes(score.prompt_ids)
        else:
            data = score.prompt.encode()
        return words_of(data, self.tokenizer.piece_lengths[score.tokens].tolist(), score.logprobs)


def _cut(values: list, bounds: list[int]) -> list[list]:
    """In one call into C, for the reason that `as_pairs` gives."""
    return list(map(values.__getitem__, map(slice, bounds, bounds[1:])))


@functools.cache
def _ints(vocab_size: int) -> np.ndarray:
    """Python's int for each id. Lists that share these take a fifth of the memory."""
    return np.arange(vocab_size).astype(object)
