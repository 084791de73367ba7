"""What exactly gets scored: from prompts and continuations, or from a file of ids, to requests."""

import warnings
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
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
from nanogpt_inference.model import GPT, GPTConfig

LLMC_DATA = 20240520  # the first int32 of llm.c's token files


class ScoringRequest(NamedTuple):
    """The tokens behind one score."""

    name: str  # for messages
    prompt_index: int
    choice_index: int | None
    prompt: str | array  # as it was given
    continuation: str | array | None
    given: array  # the ids that are not scored; equal prompts share one array
    scored: array

    @property
    def ids(self) -> array:
        return self.given + self.scored


def requests_of(
    model: GPT, tokenizer: Tokenizer, prompts: Mapping[str, Text], continuations: Any
) -> list[ScoringRequest]:
    if isinstance(continuations, Mapping) or not isinstance(continuations, Iterable | None):
        kind = type(continuations).__name__
        raise ValueError(f"continuations must be a list of strings, not {kind}")
    continuations = [None] * len(prompts) if continuations is None else list(continuations)
    if len(continuations) != len(prompts):
        raise ValueError(f"{len(prompts)} prompts need as many continuations")

    given = as_given(prompts)
    prompt_ids = encode_prompts(tokenizer, given, any_length=True)
    choices = chain.from_iterable(map(_choices, prompts, continuations))
    endings = as_given({name: ending for _, name, ending in choices})
    ending_ids = dict(zip(endings, encode_all(tokenizer, endings, any_length=True), strict=True))
    check_ids(model, tokenizer, prompts, prompt_ids)
    check_ids(model, tokenizer, endings, list(ending_ids.values()))

    requests = []
    for index, ((name, prompt), ids) in enumerate(zip(given.items(), prompt_ids, strict=True)):
        if continuations[index] is None:
            requests.append(ScoringRequest(name, index, None, prompt, None, ids[:1], ids[1:]))
        for choice_index, ending_name, _ in _choices(name, continuations[index]):
            ending = endings[ending_name]
            scored = _spelling(tokenizer, ending_name, ending, ending_ids[ending_name], prompt)
            requests.append(ScoringRequest(name, index, choice_index, prompt, ending, ids, scored))
    _mention_slips(tokenizer, requests)
    return requests


def _choices(name: str, continuation: Any) -> list[tuple[int | None, str, Text]]:
    """For each of a prompt's continuations: its choice_index, its name and itself."""
    if continuation is None:
        return []
    is_list = isinstance(continuation, list | tuple) or getattr(continuation, "ndim", 0) == 2
    if is_list and len(continuation) and not are_ids(continuation):
        return [(i, f"choice {i} of {name}", choice) for i, choice in enumerate(continuation)]
    return [(None, f"the continuation of {name}", continuation)]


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


def _mention_slips(tokenizer: Tokenizer, requests: list[ScoringRequest]) -> None:
    empty = [request for request in requests if not request.scored]
    _mention(empty, "nothing to score in a text of one token or an empty continuation")

    spaced = [request for request in requests if _space_is_on_the_wrong_side(request)]
    if spaced and any(len(piece) > 1 and piece.startswith(b" ") for piece in tokenizer.pieces):
        reason = "this model's words begin with their space"
        _mention(spaced, f"the prompt ends in a space, but {reason}: move it to the continuation")

    if not isinstance(tokenizer.encode, Gpt2Encoder):
        changed = [request for request in requests if _is_changed(tokenizer, request)]
        _mention(changed, "the tokenizer changes this text, so the scores are of another")


def _space_is_on_the_wrong_side(request: ScoringRequest) -> bool:
    prompt, continuation = request.prompt, request.continuation
    if not isinstance(prompt, str) or not isinstance(continuation, str):
        return False
    return prompt.endswith(" ") and bool(continuation[:1].strip())


def _is_changed(tokenizer: Tokenizer, request: ScoringRequest) -> bool:
    """A prompt that is scored itself may gain a first token or a space, but nothing else."""
    if request.continuation is not None or not isinstance(request.prompt, str):
        return False
    return not f" {request.prompt}".encode().endswith(tokenizer.to_bytes(request.scored))


def _mention(requests: list[ScoringRequest], what: str) -> None:
    if requests:
        names = list(dict.fromkeys(request.name for request in requests))
        warnings.warn(f"{some_of(names)}: {what}", stacklevel=5)


class TokenFile:
    """nanoGPT's val.bin: uint16 ids, end to end. It is mapped, so its size does not matter."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            size = Path(path).stat().st_size
            if size % 2 or size < 4:
                raise ValueError(f"{path} has {size} bytes, which are not two or more uint16 ids")
            self.ids = np.memmap(path, "<u2", mode="r")
        except OSError as error:
            raise ValueError(f"cannot read {path!r}: {error.strerror}") from error
        if self.ids[:2].view("<i4")[0] == LLMC_DATA:
            raise ValueError(f"{path} is llm.c's: cut off its header, the first 1,024 bytes")
        if len(self.ids) > 64 and not self.ids[1:4096:2].any():
            raise ValueError(f"every other id in {path} is 0: save its ids as uint16")

    def in_windows(self, config: GPTConfig, window: int, overlap: int) -> Sequence[ScoringRequest]:
        return _Windows(self, config.unpadded_vocab_size, window, overlap)


class _Windows(Sequence):
    """A request for each window, read when it is asked for."""

    def __init__(self, file: TokenFile, vocab_size: int, window: int, overlap: int) -> None:
        self.file = file
        self.vocab_size = vocab_size
        self.window = window
        self.overlap = overlap
        self.firsts = range(0, max(1, len(file.ids) - 1 - overlap), window - overlap)
        for number in range(0, len(self), max(1, len(self) // 256)):  # to refuse a wrong file early
            self[number]

    def __len__(self) -> int:
        return len(self.firsts)

    def __getitem__(self, number: Any) -> Any:
        first = self.firsts[number]
        ids = self.file.ids[first : first + self.window + 1].astype(np.int32)
        name = f"{self.file.path} from token {first:,}"
        if ids.max() >= self.vocab_size:
            problem = (
                f"{name} has the token id {ids.max()}, and the model only {self.vocab_size} ids"
            )
            raise ValueError(f"{problem}: give the file of its own data set")
        whole = array("i", ids.tobytes())
        given = self.overlap + 1 if number else 1
        return ScoringRequest(name, number, None, "", None, whole[:given], whole[given:])
