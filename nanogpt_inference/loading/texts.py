"""Take a job's texts in the forms in which people hold them, and check them."""

import numbers
import re
import warnings
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from typing import Any

import numpy as np
import torch

from nanogpt_inference.checks import check_text
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import GPT

MAX_PROMPT_CHARACTERS = 1_000_000
MAX_SPACES = 500_000  # in a row; the pattern that splits a text overflows on a million
TOO_MANY_SPACES = re.compile(rf"(?<!\s)\s{{{MAX_SPACES + 1}}}")
FOR_EACH_ID = ("input_ids", "attention_mask", "position_ids", "labels")

# A string, its token ids, or what a tokenizer of transformers makes of it.
Text = str | Sequence[int] | np.ndarray | torch.Tensor | Mapping[str, Any]


def named(prompts: Any, what: str = "prompt") -> Mapping[str, Text]:
    """Each text under the name that messages give it."""
    if is_tokenised(prompts):
        prompts = without_padding(prompts)
        prompts = [prompts] if are_ids(prompts) else prompts
    if isinstance(prompts, Iterable) and not isinstance(prompts, Mapping | str):
        prompts = {f"{what} {i}": prompt for i, prompt in enumerate(_narrowed(prompts))}
    if not isinstance(prompts, Mapping) or not prompts:
        raise ValueError(f"{what}s must be a list of one or more strings")
    return prompts


def some_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def mention(names: list[str], what: str) -> None:
    if names:
        warnings.warn(f"{some_of(list(dict.fromkeys(names)))}: {what}", stacklevel=2)


def is_tokenised(texts: Any) -> bool:
    """Is it what a tokenizer of transformers returns?"""
    return isinstance(texts, Mapping) and not isinstance(texts.get("input_ids", ""), str)


class Unpadded(list):
    """One text's ids, all of which are meant."""


def without_padding(tokenised: Mapping[str, Any]) -> Any:
    """The ids that its mask keeps: one text's, or a list with each text's."""
    if tokenised.get("token_type_ids") is not None:
        raise ValueError("token_type_ids would change GPT-2's input, even as zeros: leave them out")
    given = {name: tokenised.get(name) for name in FOR_EACH_ID}
    fields: Any = {name: _as_list(x) for name, x in given.items() if is_list(x) or are_ids(x)}
    if len(fields) < 2 or "input_ids" not in fields:
        return tokenised["input_ids"]
    _check_the_shapes(fields)
    if are_ids(fields["input_ids"]) or not fields["input_ids"]:
        return _kept(fields)
    rows = zip(*fields.values(), strict=True)
    return [without_padding(dict(zip(fields, row, strict=True))) for row in rows]


def _as_list(values: Any) -> list:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _check_the_shapes(fields: dict[str, list]) -> None:
    ids = fields["input_ids"]
    for name, values in fields.items():
        if len(values) != len(ids) or are_ids(values) != are_ids(ids):
            raise ValueError(f"{name} must have the shape of input_ids")


def _kept(fields: dict[str, list]) -> list[int]:
    """One text's. Its other fields must ask for nothing else than we do anyway."""
    mask = fields.get("attention_mask", repeat(1))
    kept = {name: list(compress(values, mask)) for name, values in fields.items()}
    ids = kept["input_ids"]
    if "position_ids" in kept and kept["position_ids"] != list(range(len(ids))):
        raise ValueError("position_ids must count a text's tokens from 0: give the texts apart")
    if kept.get("labels", ids)[1:] != ids[1:]:
        raise ValueError("labels must be the input_ids: to score a part, give it as a continuation")
    return Unpadded(ids) if "attention_mask" in fields else ids


def one_text(texts: Any) -> Any:
    """The text, if this is one and not a list of them, and else None.

    A tensor or a tokenizer's batch with a single row counts as that row.
    """
    is_batch = is_tokenised(texts) or getattr(texts, "ndim", 0) == 2
    if is_tokenised(texts):
        texts = without_padding(texts)
        if len(texts) == 0:  # as the tokenizer gives for ""
            return []
    if isinstance(texts, str) or are_ids(texts):
        return texts
    return texts[0] if is_batch and len(texts) == 1 else None


def is_list(thing: Any) -> bool:
    """A list or a tuple, or an array with a text's ids in each row."""
    return isinstance(thing, list | tuple) or getattr(thing, "ndim", 0) == 2


def are_ids(text: Any) -> bool:
    """Is it meant as one text's token ids? Whether they are valid is checked later."""
    if isinstance(text, (list, tuple, array, range)):
        first = text[0] if text else None
        return isinstance(first, (int, numbers.Number)) or getattr(first, "ndim", None) == 0
    if isinstance(text, np.ndarray):
        return text.ndim == 1 and text.dtype.kind not in "OUS"
    return isinstance(text, torch.Tensor) and text.ndim == 1


def needs_a_check(text: Any) -> bool:
    return not (isinstance(text, str) and text.isascii() and len(text) <= MAX_SPACES)


def as_given(tokenizer: Tokenizer, texts: Mapping[str, Any]) -> dict[str, str | array]:
    """Each text as a valid string, or as an array of the tokenizer's ids."""
    given = dict(texts)
    ids = {}
    checked = None  # neighbours are often one prompt, with several continuations
    for name, text in texts.items():
        if not isinstance(text, str):
            given[name] = ids[name] = as_ids(name, text)
        elif needs_a_check(text) and text is not checked:
            check_text(name, text)
            if TOO_MANY_SPACES.search(text):
                raise ValueError(f"{name} has over {MAX_SPACES:,} spaces in a row: remove some")
            checked = text
    _check_range(ids, list(ids.values()), len(tokenizer.pieces))
    for name in _seem_padded(tokenizer, ids):
        if not isinstance(one_text(texts[name]), Unpadded):
            raise ValueError(
                f"{name} seems to be padded: give its ids as input_ids, with an attention_mask "
                "that has 0 for padding, and 1 for each id that is meant"
            )
    return given


def _seem_padded(tokenizer: Tokenizer, texts: Mapping[str, array]) -> Iterator[str]:
    """An end-of-text or two at an end may be meant, unless they even out the texts' lengths."""
    pads = {tokenizer.eot, tokenizer.pad}
    is_even = len(set(map(len, texts.values()))) == 1
    # torch pads with 0. In a vocabulary of words that is "!", which never comes twice in a row.
    with_zero = pads | {0} if is_even and len(texts) > 1 and tokenizer.has_spaced_words else pads
    for edge, inwards in ((0, 1), (-1, -1)):
        found = {
            name: ids for name, ids in texts.items() if len(ids) > 1 and ids[edge] in with_zero
        }
        is_common = len(texts) / 3 <= len(found) < len(texts)
        for name, ids in found.items():
            too_many = 2 if is_even else 3
            if is_even and is_common and ids[edge] in pads:
                too_many = 1
            if any(ids) and ids[::inwards][:too_many].count(ids[edge]) == too_many:
                yield name


def as_ids(name: str, text: Any) -> array:
    text = _narrowed(text)
    if isinstance(text, np.ndarray) and text.dtype == np.int32 and text.ndim == 1:
        return array("i", text.tobytes())
    if not isinstance(text, list) and (row := one_text(text)) is not None:
        text = row
    if not are_ids(text) and not (isinstance(text, list | tuple | array) and len(text) == 0):
        raise ValueError(f"{name} must be a string or token ids, not {type(text).__name__}")
    if hasattr(text, "tolist"):
        text = text.tolist()
    try:
        if bool in map(type, text):
            raise TypeError("True and False are not")
        return array("i", text)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{name} must have whole numbers as its token ids ({error})") from None


def _narrowed(ids: Any) -> Any:
    """An array or tensor of whole numbers as an array of int32, if they fit. All else stays."""
    if type(ids) is torch.Tensor and not ids.is_floating_point():
        ids = ids.numpy(force=True)
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.dtype != np.int32:
        narrow = ids.astype(np.int32)
        return narrow if np.array_equal(ids, narrow) else ids
    return ids


def check_lengths(prompts: Mapping[str, str | array]) -> None:
    for name, prompt in prompts.items():
        if len(prompt) > MAX_PROMPT_CHARACTERS and isinstance(prompt, str):
            raise ValueError(f"{name} is over {MAX_PROMPT_CHARACTERS:,} characters: shorten it")


def check_ids(
    model: GPT, tokenizer: Tokenizer, names: Iterable[str], texts: Sequence[array]
) -> None:
    """The ids are the tokenizer's. The model may know fewer."""
    known = model.config.unpadded_vocab_size
    if len(tokenizer.pieces) > known:
        _check_range(names, texts, known)


def _check_range(names: Iterable[str], texts: Sequence[array], known: int) -> None:
    if np.frombuffer(b"".join(texts), np.uint32).max(initial=0) < known:  # -1 is 2**32 - 1 here
        return
    for name, ids in zip(names, texts, strict=True):
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < known:
                raise ValueError(f"{name} has the token id {token}, and the model only {known} ids")
