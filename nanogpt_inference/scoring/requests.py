"""What exactly gets scored: from prompts and their continuations to requests, one a score."""

import operator
import warnings
from array import array
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from nanogpt_inference.loading.encoding import (
    Text,
    are_ids,
    as_given,
    check_ids,
    encode_all,
    encode_prompts,
    some_of,
)
from nanogpt_inference.loading.tokenizer import Gpt2Encoder, Tokenizer
from nanogpt_inference.model import GPT


class Requests(NamedTuple):
    """A list for each field, since an object for each of many short texts would cost too much."""

    name: list[str]  # of the prompt, for messages
    prompt_index: list[int]
    prompt: list[Any]  # a string, or an array of ids
    continuation: list[Any]  # the same, or None if the prompt itself is scored
    choice_index: list[int | None]

    def of(self, numbers: list[int]) -> "Requests":
        fields: list[Any] = [[field[number] for number in numbers] for field in self]
        return Requests(*fields)


class Group(NamedTuple):
    """Some requests that are tokenised together. A text is a prompt with its continuation."""

    requests: Requests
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
        self, model: GPT, tokenizer: Tokenizer, prompts: Mapping[str, Text], continuations: Any
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.requests = requests = _requests(tokenizer, prompts, continuations)
        self.characters = _characters(requests)
        _mention_spaces(tokenizer, requests)

        # GPT-2's tokenizer takes any text, so it can wait until the device is busy. Others may
        # refuse one, which must come before any long work.
        self.encoded: tuple[list[array], list[array]] | None = None
        knows_every_id = len(tokenizer.pieces) <= model.config.unpadded_vocab_size
        if not (isinstance(tokenizer.encode, Gpt2Encoder) and knows_every_id):
            self.encoded = self._encode(requests)
            _mention_changes(tokenizer, requests, self.encoded[0])

    def __len__(self) -> int:
        return len(self.characters)

    def place_of(self, number: int) -> tuple[int, int]:
        return self.requests.prompt_index[number], self.requests.choice_index[number] or 0

    def sizes(self, numbers: list[int]) -> np.ndarray:
        return self.characters[numbers]

    def group(self, numbers: list[int]) -> Group:
        requests = self.requests.of(numbers)
        if self.encoded:
            prompts, endings = ([texts[number] for number in numbers] for texts in self.encoded)
        else:
            prompts, endings = self._encode(requests)
        ids = np.frombuffer(b"".join(chain(*zip(prompts, endings, strict=True))), np.int32)
        is_whole = [continuation is None for continuation in requests.continuation]
        given = np.where(is_whole, 1, _lengths(prompts))
        return Group(requests, ids, _lengths(prompts) + _lengths(endings), given)

    def _encode(self, requests: Requests) -> tuple[list[array], list[array]]:
        """For each request: the ids of its prompt, and of its continuation."""
        tokenizer = self.tokenizer
        prompts = dict(zip(requests.name, requests.prompt, strict=True))
        prompt_ids = encode_prompts(tokenizer, prompts)
        check_ids(self.model, tokenizer, prompts, prompt_ids)
        ids_of = dict(zip(prompts, prompt_ids, strict=True))

        continued, endings = _endings(requests)
        ending_ids = encode_all(tokenizer, endings)
        check_ids(self.model, tokenizer, endings, ending_ids)
        spelled = [array("i")] * len(requests.name)
        for i, (name, ending), ids in zip(continued, endings.items(), ending_ids, strict=True):
            spelled[i] = _spelling(tokenizer, name, ending, ids, requests.prompt[i])
        return [ids_of[name] for name in requests.name], spelled


def _requests(tokenizer: Tokenizer, prompts: Mapping[str, Text], continuations: Any) -> Requests:
    if isinstance(continuations, Mapping) or not isinstance(continuations, Iterable | None):
        kind = type(continuations).__name__
        raise ValueError(f"continuations must be a list of strings, not {kind}")
    n = len(prompts)
    given = list(as_given(tokenizer, prompts).values())
    alone = Requests(list(prompts), list(range(n)), given, [None] * n, [None] * n)
    if continuations is None:
        return alone
    continuations = list(continuations)
    if len(continuations) != n:
        raise ValueError(f"{n} prompts need as many continuations")

    prompt_indices: list[int] = []
    choice_indices: list[int | None] = []
    texts: list[Any] = []
    for index, continuation in enumerate(continuations):
        has_choices = _has_choices(continuation)
        choices = continuation if has_choices else [continuation]
        prompt_indices += [index] * len(choices)
        choice_indices += range(len(choices)) if has_choices else [None]
        texts.extend(choices)
    requests = alone.of(prompt_indices)._replace(continuation=texts, choice_index=choice_indices)
    continued, endings = _endings(requests)
    for i, ending in zip(continued, as_given(tokenizer, endings).values(), strict=True):
        requests.continuation[i] = ending
    return requests


def _has_choices(continuation: Any) -> bool:
    is_list = isinstance(continuation, list | tuple) or getattr(continuation, "ndim", 0) == 2
    return is_list and len(continuation) > 0 and not are_ids(continuation)


def _endings(requests: Requests) -> tuple[list[int], dict[str, Any]]:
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


def _characters(requests: Requests) -> np.ndarray:
    """Or ids, for each request. A prompt that repeats the one before it is no more work."""
    prompts = requests.prompt
    is_new = [True, *map(operator.ne, prompts[1:], prompts)]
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
    for before in (prompt, "\n") if isinstance(prompt, str) else ("\n",):
        head = tokenizer.encode(before)
        whole = tokenizer.encode(before + ending)
        tail = whole[len(head) :]
        if whole[: len(head)] == head and tokenizer.to_bytes(tail) == ending.encode():
            return array("i", tail)
    spelled = tokenizer.decode(ids)[:60]
    raise ValueError(f"{name}: this tokenizer turns it into {spelled!r}; give it as token ids")


def _mention_spaces(tokenizer: Tokenizer, requests: Requests) -> None:
    spaced = [
        name
        for name, prompt, ending in zip(
            requests.name, requests.prompt, requests.continuation, strict=True
        )
        if isinstance(ending, str) and prompt[-1:] == " " and ending[:1].strip()
    ]
    if spaced and any(len(piece) > 1 and piece.startswith(b" ") for piece in tokenizer.pieces):
        reason = "this model's words begin with their space"
        mention(spaced, f"the prompt ends in a space, but {reason}: move it to the continuation")


def _mention_changes(tokenizer: Tokenizer, requests: Requests, prompt_ids: list[array]) -> None:
    """A prompt that is scored itself may gain a first token or a space, but nothing else."""
    changed = []
    for i, prompt in enumerate(requests.prompt):
        if requests.continuation[i] is None and isinstance(prompt, str):
            if not f" {prompt}".encode().endswith(tokenizer.to_bytes(prompt_ids[i][1:])):
                changed.append(requests.name[i])
    mention(changed, "the tokenizer changes this text, so the scores are of another")


def mention(names: list[str], what: str) -> None:
    if names:
        warnings.warn(f"{some_of(list(dict.fromkeys(names)))}: {what}", stacklevel=2)
