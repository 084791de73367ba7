"""What exactly gets scored: from prompts and their continuations to requests, one a score."""

import operator
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from nanogpt_inference.backends.packed import packs
from nanogpt_inference.loading.encoding import encode_all, encode_prompts
from nanogpt_inference.loading.texts import (
    Text,
    are_ids,
    as_given,
    check_ids,
    is_list,
    is_tokenised,
    mention,
    needs_a_check,
    some_of,
    without_padding,
)
from nanogpt_inference.loading.tokenizer import Gpt2Encoder, Tokenizer
from nanogpt_inference.model import GPT
from nanogpt_inference.scoring import joins
from nanogpt_inference.scoring.options import ScoringOptions


class Pairs(NamedTuple):
    """A list for each field, since an object for each of many short texts would cost too much."""

    name: list[str]  # of the prompt, for messages
    prompt_index: list[int]
    prompt: list[Any]  # a string, or an array of ids
    continuation: list[Any]  # the same, or None if the prompt itself is scored
    choice_index: list[int | None]

    def of(self, numbers: list[int]) -> "Pairs":
        fields: list[Any] = [[field[number] for number in numbers] for field in self]
        return Pairs(*fields)


class Group(NamedTuple):
    """Some requests that are tokenised together. A text is a prompt with its continuation."""

    requests: Pairs
    ids: np.ndarray  # the texts, end to end
    lengths: np.ndarray
    given: np.ndarray  # how many of each text's first tokens are not scored

    @property
    def firsts(self) -> np.ndarray:
        """Where each text begins in `ids`."""
        return self.lengths.cumsum() - self.lengths

    def texts(self, lengths: np.ndarray | None = None) -> list[Any]:
        """The ids of each, or as many of its first ones as `lengths` says."""
        ends = self.firsts + (self.lengths if lengths is None else lengths)
        spans = zip(self.firsts.tolist(), ends.tolist(), strict=True)
        nothing = self.ids[:0]
        return [self.ids[first:end] if end > first else nothing for first, end in spans]


class TextRequests:
    """Checked in full when they are made."""

    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        prompts: Mapping[str, Text],
        continuations: Any,
        options: ScoringOptions,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.window = options.window
        if options.words and not any(tokenizer.pieces):
            raise ValueError("`words` needs a tokenizer: load the model with `tokenizer`")
        self.requests = requests = _requests(tokenizer, prompts, continuations, options.delimiter)
        self.characters = _characters(requests)
        self.start = array("i", [tokenizer.start_token("leave out `bos`")] if options.bos else [])
        if options.bos and None not in requests.continuation:
            raise ValueError("`bos` is only for a text with no continuation: leave it out")
        if options.delimiter and requests.continuation.count(None) == len(self):
            raise ValueError("there is no continuation for `delimiter` to go before: give some")
        if options.delimiter is None and continuations is not None:
            joins.refuse_glued(tokenizer, requests.prompt, requests.continuation)

        # GPT-2's tokenizer takes any text, so it can wait until the device is busy. Others may
        # refuse one, which must come before any long work.
        self.encoded: tuple[list[array], list[array]] | None = None
        knows_every_id = len(tokenizer.pieces) <= model.config.unpadded_vocab_size
        if not (isinstance(tokenizer.encode, Gpt2Encoder) and knows_every_id):
            self.encoded = self._encode(requests)
            self._check_the_spelling(self.encoded[0], refuse=options.words)

    def _check_the_spelling(self, prompt_ids: list[array], refuse: bool) -> None:
        """A text that is scored whole may gain a first token or a space, but nothing else."""
        requests = self.requests
        changed = [
            requests.name[i]
            for i, text in enumerate(requests.prompt)
            if requests.continuation[i] is None
            and isinstance(text, str)
            and not f" {text}".encode().endswith(self.tokenizer.to_bytes(prompt_ids[i][1:]))
        ]
        problem = "the tokenizer changes this text, as it does in transformers"
        if changed and refuse:
            raise ValueError(f"{some_of(changed)}: {problem}; for `words`, give it as token ids")
        mention(changed, problem)

    def __len__(self) -> int:
        return len(self.characters)

    @cached_property
    def scored_tokens(self) -> np.ndarray:
        """For each request: about how many."""
        prompts, endings = self.requests.prompt, self.requests.continuation
        texts = prompts
        if endings.count(None) < len(self):
            texts = [
                p if ending is None else ending for p, ending in zip(prompts, endings, strict=True)
            ]
        are_words = isinstance(texts[0], str) and self.tokenizer.has_spaced_words
        return _lengths(texts) // (4 if are_words else 1)

    def place_of(self, number: int) -> tuple[int, int]:
        return self.requests.prompt_index[number], self.requests.choice_index[number] or 0

    def sizes(self, numbers: list[int]) -> np.ndarray:
        return self.characters[numbers]

    def ids(self, numbers: list[int]) -> tuple[list[array], list[array]]:
        """Of each one's whole prompt, and of its continuation."""
        if not self.encoded:
            return self._encode(self.requests.of(numbers))
        prompts, endings = ([texts[number] for number in numbers] for texts in self.encoded)
        return prompts, endings

    def all_ids(self) -> Iterator[tuple[array, array]]:
        for some in packs(self.characters, 2**23):
            yield from zip(*self.ids(list(range(len(self))[some])), strict=True)

    def group(self, numbers: list[int]) -> Group:
        requests = self.requests.of(numbers)
        prompts, endings = self.ids(numbers)
        is_whole = [continuation is None for continuation in requests.continuation]
        lengths = _lengths(prompts)
        for i in np.flatnonzero(lengths > self.window).tolist():
            if not is_whole[i]:  # then no more of it is ever seen
                prompts[i], lengths[i] = prompts[i][-self.window :], self.window
        ids = np.frombuffer(b"".join(chain(*zip(prompts, endings, strict=True))), np.int32)
        return Group(requests, ids, lengths + _lengths(endings), np.where(is_whole, 1, lengths))

    def _encode(self, requests: Pairs) -> tuple[list[array], list[array]]:
        """For each request: the ids of its prompt, and of its continuation."""
        tokenizer = self.tokenizer
        prompts = dict(zip(requests.name, requests.prompt, strict=True))
        prompt_ids = encode_prompts(tokenizer, prompts)
        ids_of = dict(zip(prompts, prompt_ids, strict=True))
        if self.start:
            self._put_the_start_first(requests, ids_of)
        check_ids(self.model, tokenizer, ids_of, list(ids_of.values()))

        continued, endings = _endings(requests)
        ending_ids = encode_all(tokenizer, endings)
        check_ids(self.model, tokenizer, endings, ending_ids)
        spelled = [array("i")] * len(requests.name)
        for i, (name, ending), ids in zip(continued, endings.items(), ending_ids, strict=True):
            spelled[i] = _spelling(tokenizer, name, ending, ids, requests.prompt[i])
        return [ids_of[name] for name in requests.name], spelled

    def _put_the_start_first(self, requests: Pairs, ids_of: dict[str, array]) -> None:
        """In each text that is scored whole. Some tokenizers put a token there themselves."""
        tokenizer_does = bool(self.tokenizer.encode(""))
        for i, prompt in enumerate(requests.prompt):
            has_one = not prompt or (isinstance(prompt, str) and tokenizer_does)
            if requests.continuation[i] is None and not has_one:
                ids_of[requests.name[i]] = self.start + ids_of[requests.name[i]]


def _requests(
    tokenizer: Tokenizer, prompts: Mapping[str, Text], continuations: Any, delimiter: str | None
) -> Pairs:
    if isinstance(continuations, Mapping) or not isinstance(continuations, Iterable | None):
        kind = type(continuations).__name__
        raise ValueError(f"continuations must be a list of strings, not {kind}")
    n = len(prompts)
    given = list(as_given(tokenizer, prompts).values())
    if continuations is None:
        return Pairs(list(prompts), list(range(n)), given, [None] * n, [None] * n)
    continuations = list(continuations)
    if len(continuations) != n:
        raise ValueError(f"{n} prompts need as many continuations")

    requests = Pairs([], [], [], [], [])
    for index, (name, prompt) in enumerate(zip(prompts, given, strict=True)):
        choice_indices, endings = _choices(continuations[index])
        if delimiter or prompt[-1:] == " ":
            prompt, endings = joins.joined(tokenizer, prompt, endings, delimiter or "")
        requests.name.extend([name] * len(endings))
        requests.prompt_index.extend([index] * len(endings))
        requests.prompt.extend([prompt] * len(endings))
        requests.continuation.extend(endings)
        requests.choice_index.extend(choice_indices)
    _check_the_continuations(tokenizer, requests, delimiter)
    return requests


def _check_the_continuations(tokenizer: Tokenizer, requests: Pairs, delimiter: str | None) -> None:
    """Any that are ids become arrays, and get the delimiter's ids in front.

    A check needs a name for its message. Naming all would take long, so plain strings are skipped.
    """
    texts = requests.continuation
    to_check = [i for i, text in enumerate(texts) if needs_a_check(text)]
    places, named = _endings(requests.of(to_check))
    for place, ending in zip(places, as_given(tokenizer, named).values(), strict=True):
        if delimiter and isinstance(ending, array):
            ending = _delimiter_ids(tokenizer, delimiter) + ending
        texts[to_check[place]] = ending


def _delimiter_ids(tokenizer: Tokenizer, delimiter: str) -> array:
    if delimiter.endswith(" ") and tokenizer.has_spaced_words:
        raise ValueError(
            "before token ids, a space would be no part of a word: leave out `delimiter`"
        )
    (ids,) = encode_all(tokenizer, {"`delimiter`": delimiter})
    return _spelling(tokenizer, "`delimiter`", delimiter, ids, "\n")


def _choices(continuation: Any) -> tuple[Iterable[int | None], list]:
    """Their indices, and the choices. A plain continuation is one, with None for its index."""
    if not isinstance(continuation, str):
        if is_tokenised(continuation):
            continuation = without_padding(continuation)
        if is_list(continuation) and len(continuation) > 0 and not are_ids(continuation):
            return range(len(continuation)), list(continuation)
    return [None], [continuation]


def _endings(requests: Pairs) -> tuple[list[int], dict[str, Any]]:
    """Which requests have a continuation, and each of those under its name."""
    continued = []
    endings = {}
    pairs = zip(requests.continuation, requests.choice_index, strict=True)
    for i, (continuation, choice) in enumerate(pairs):
        if continuation is not None or choice is not None:
            which = "the continuation" if choice is None else f"choice {choice}"
            continued.append(i)
            endings[f"{which} of {requests.name[i]}"] = continuation
    return continued, endings


def _lengths(texts: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(len, texts), np.int64)


def _characters(requests: Pairs) -> np.ndarray:
    """Or ids, for each request. A prompt that repeats the one before it is no more work."""
    prompts = requests.prompt
    is_new = np.fromiter(map(operator.ne, prompts, [None, *prompts]), bool)
    endings = [continuation or "" for continuation in requests.continuation]
    return _lengths(prompts) * is_new + _lengths(endings)


def _spelling(
    tokenizer: Tokenizer, name: str, ending: str | array, ids: array, prompt: str | array
) -> array:
    """Tokens that spell the continuation and nothing else.

    Some tokenizers begin every text with a space or a token of their own. Then the continuation is
    encoded after its prompt, or failing that after a newline, and that part is taken off again.
    """
    if not isinstance(ending, str) or isinstance(tokenizer.encode, Gpt2Encoder):
        return ids
    if tokenizer.to_bytes(ids) == ending.encode():
        return ids
    for before in (prompt[-100:], "\n") if isinstance(prompt, str) else ("\n",):
        head = tokenizer.encode(before)
        whole = tokenizer.encode(before + ending)
        tail = whole[len(head) :]
        if whole[: len(head)] == head and tokenizer.to_bytes(tail) == ending.encode():
            return array("i", tail)
    spelled = tokenizer.decode(ids)[:60]
    raise ValueError(f"{name}: this tokenizer turns it into {spelled!r}; give it as token ids")
