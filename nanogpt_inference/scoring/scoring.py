"""Log-probabilities of given texts.

A GPU scores a token in about half a microsecond, so the host must never make it wait. The host
queues several passes ahead. While they run, it tokenises and plans the next group of texts, and
makes scores from the passes that have ended.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from nanogpt_inference.backends.logprobs import NO_LOGPROBS
from nanogpt_inference.backends.memory import check_results_fit
from nanogpt_inference.backends.packed import packs
from nanogpt_inference.checks import check, check_top, overflow, window_for
from nanogpt_inference.common import Threads
from nanogpt_inference.loading.texts import Text, mention, named
from nanogpt_inference.scoring.options import ScoringOptions
from nanogpt_inference.scoring.requests import Group, TextRequests
from nanogpt_inference.scoring.scorer import Scorer, Wait
from nanogpt_inference.scoring.scores import Score as Score
from nanogpt_inference.scoring.scores import ScoreMaker
from nanogpt_inference.scoring.token_file import FileRequests, TokenFile

if TYPE_CHECKING:
    from nanogpt_inference.api import LanguageModel

PASSES_AHEAD = 8  # about as many as a GPU's queue of launches holds
# In one group:
MOST_REQUESTS = 2**15
MOST_CHARACTERS = 2**23
GROWTH = 2  # from one group to the next, which must be tokenised while the first runs


class Scoring:
    """As `Job`, but nothing is generated.

    Each prompt has a continuation, or a list of choices, or None to score the prompt itself.
    A text that is longer than `window` is scored in windows that `overlap`, by default by half.
    """

    def __init__(
        self,
        gpt: "LanguageModel",
        prompts: Sequence[Text] | Mapping[str, Text] | TokenFile,
        continuations: Sequence[Text | Sequence[Text] | None] | None = None,
        *,
        window: int | None = None,
        overlap: int | None = None,
        top_logprobs: int = 0,
        **more: Any,
    ) -> None:
        """`more` has any other fields of `ScoringOptions`."""
        config = gpt.net.config
        self.gpt = gpt
        self.tokenizer = gpt.tokenizer
        self.window = window_for(config, window)
        if overlap is None:  # a file of ids is scored as nanoGPT's train.py does it
            half = min(self.window - 1, math.ceil(self.window / 2))
            overlap = 0 if isinstance(prompts, TokenFile) else half
        check("`overlap`", overlap, 0, self.window - 1)
        options = ScoringOptions(self.window, overlap, check_top(config, top_logprobs), **more)
        self.options = options

        self.requests: TextRequests | FileRequests
        if isinstance(prompts, TokenFile):
            self.requests = FileRequests(config, prompts, options)
        else:
            texts = named(prompts)
            self.requests = TextRequests(gpt.net, gpt.tokenizer, texts, continuations, options)
        self.total = len(self.requests)
        self.setup_seconds = 0.0
        self.running = ()  # no score is seen before it is whole

    def plan(self) -> None:
        self.gpt.follow_model()
        self.check_room(all_at_once=False)
        self.batch_size = 4 * self.gpt.backend.policy.batch_size  # that a rank takes at once

    def check_room(self, all_at_once: bool) -> None:
        """For all results, or for the largest."""
        requests, top = self.requests, self.options.top_logprobs
        if isinstance(requests, TextRequests) and (
            top or requests.characters.sum() > MOST_CHARACTERS
        ):
            tokens = requests.scored_tokens
            if all_at_once:
                return check_results_fit("the texts", int(tokens.sum()), top)
            check_results_fit(requests.requests.name[tokens.argmax()], int(tokens.max()), top)

    def place_of(self, number: int) -> tuple[int, int]:
        return self.requests.place_of(number)

    def __iter__(self) -> Iterator[Score]:
        self.plan()
        for batch in self.batches(range(self.total)):
            yield from batch

    def batches(self, numbers: Iterable[int]) -> Iterator[list[Score]]:
        """After each pass: those scores with these rising numbers that are ready."""
        scorer = Scorer(self.gpt.backend, self.gpt.net.config, self.options)
        ahead = PASSES_AHEAD if scorer.backend.policy.reads_late else 0
        with self.gpt.running():
            for scores, count, wait in _late(self._passes(scorer, numbers), ahead):
                yield scores.add(count, wait)
                if scores.overflowed:
                    raise overflow(self.gpt.net, scores.overflowed)

    def groups(self, numbers: Iterable[int]) -> Iterator[Group]:
        """While the caller has one group, a thread tokenises the next."""
        with Threads(1) as thread:
            begun = (thread.submit(self.requests.group, some) for some in self._grouped(numbers))
            for future in _late(begun, 1):
                yield future.result()

    def _grouped(self, numbers: Iterable[int]) -> Iterator[list[int]]:
        """A small group gets the device going. Later ones grow, to find more shared prefixes."""
        size = self.gpt.backend.policy.first_group
        numbers = iter(numbers)
        waiting: list[int] = []
        while waiting := waiting + list(islice(numbers, MOST_REQUESTS - len(waiting))):
            pack = next(packs(self.requests.sizes(waiting), size))
            yield waiting[pack]
            del waiting[pack]
            size = min(GROWTH * size, MOST_CHARACTERS)

    def _passes(
        self, scorer: Scorer, numbers: Iterable[int]
    ) -> Iterator[tuple[ScoreMaker, int, Wait]]:
        """Queue one pass at a time. Yield where its results go, how many, and how to wait."""
        empty = []
        for group in self.groups(numbers):
            scores = ScoreMaker(group, self.tokenizer, self.options)
            empty += [group.requests.name[i] for i in (scores.counts == 0).nonzero()[0]]
            if not scores.counts.any():
                yield scores, 0, lambda: NO_LOGPROBS
            for count, wait in scorer.passes(group):
                yield scores, count, wait
        mention(empty, "nothing to score in a text of one token or an empty continuation")


def _late(items: Iterator[Any], ahead: int) -> Iterator[Any]:
    """The same items, each once `ahead` more have been made."""
    queue = deque(islice(items, ahead))
    for item in items:
        queue.append(item)
        yield queue.popleft()
    yield from queue
