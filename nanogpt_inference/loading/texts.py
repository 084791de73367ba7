"""Take a job's texts in the forms in which people hold them, and check them."""

import numbers
import warnings
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nanogpt_inference.checks import check_text
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import GPT

MAX_PROMPT_CHARACTERS = 1_000_000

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


def without_padding(tokenised: Mapping[str, Any]) -> Any:
    """The ids that its mask keeps: one text's, or a list with each text's."""
    ids, mask = tokenised["input_ids"], tokenised.get("attention_mask")
    if mask is None:
        return ids
    ids, mask = (part.tolist() if hasattr(part, "tolist") else part for part in (ids, mask))
    try:
        if are_ids(ids):
            return _kept(ids, mask)
        return [_kept(*row) for row in zip(ids, mask, strict=True)]
    except (TypeError, ValueError):
        raise ValueError("attention_mask must have the shape of input_ids") from None


def _kept(ids: Iterable[int], mask: Iterable[int]) -> list[int]:
    return [token for token, is_real in zip(ids, mask, strict=True) if is_real]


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


def as_given(tokenizer: Tokenizer, texts: Mapping[str, Any]) -> dict[str, str | array]:
    """Each text as a valid string, or as an array of the tokenizer's ids."""
    given = dict(texts)
    ids = {}
    checked = None  # neighbours are often one prompt, with several continuations
    for name, text in texts.items():
        if not isinstance(text, str):
            given[name] = ids[name] = as_ids(name, text)
        elif not text.isascii() and text is not checked:
            check_text(name, text)
            checked = text
    _check_range(ids, list(ids.values()), len(tokenizer.pieces))
    _mention_padding(ids, tokenizer.eot)
    return given


def _mention_padding(texts: Mapping[str, array], eot: int | None) -> None:
    """GPT-2 is padded with end-of-text. One of those may be meant, unless it evens out lengths."""
    for edge, next_to_it in ((0, 1), (-1, -2)):
        found = [name for name, ids in texts.items() if len(ids) > 1 and ids[edge] == eot]
        evens_out = 0 < len(found) < len(texts) and len(set(map(len, texts.values()))) == 1
        padded = [name for name in found if evens_out or texts[name][next_to_it] == eot]
        remedy = "if that is padding, pass all that the tokenizer returned, with its mask"
        mention(padded, f"end-of-text at an end of the ids counts as text: {remedy}")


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
