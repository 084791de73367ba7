"""Tokenise many texts quickly."""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import torch

from nanogpt_inference.backends.packed import packs
from nanogpt_inference.common import Threads
from nanogpt_inference.loading.tokenizer import Gpt2Encoder, Tokenizer

LEAST_HEAD = 200  # characters
CHARACTERS_IN_A_SHARE = 2**16  # that one thread encodes at a time


def encode_all(tokenizer: Tokenizer, given: Mapping[str, str | array]) -> list[array]:
    """The ids of each text from `as_given`. Equal texts are encoded once, and share one array."""
    first_names: dict[str, str] = {}
    for name, text in given.items():
        if isinstance(text, str):
            first_names.setdefault(text, name)

    def one_by_one(texts: list[str]) -> list[array]:
        encoded = []
        for text in texts:
            try:
                encoded.append(array("i", tokenizer.encode(text)))
            except ValueError as error:
                raise ValueError(f"{first_names[text]}: {error}") from None
        return encoded

    different = list(first_names)
    if isinstance(tokenizer.encode, Gpt2Encoder):
        encoded = _sharing_heads(tokenizer.encode, different)
    else:
        encoded = _in_threads(one_by_one, different, least_average=200)
    ids_of = dict(zip(different, encoded, strict=True))
    return [ids_of[text] if isinstance(text, str) else text for text in given.values()]


def _sharing_heads(encoder: Gpt2Encoder, texts: list[str]) -> list[array]:
    """Texts that begin alike have a head in common, which is encoded once."""
    alike = defaultdict(list)
    for i, text in enumerate(texts):
        if len(text) > LEAST_HEAD:
            alike[text[:LEAST_HEAD]].append(i)
    groups = [group for group in alike.values() if len(group) > 1]
    heads = []
    tails = list(texts)
    for group in groups:
        common = os.path.commonprefix([texts[i] for i in group])
        heads.append(common[: encoder.last_cut(common)])
        for i in group:
            tails[i] = texts[i][len(heads[-1]) :]

    encoded = _in_threads(encoder.many, tails + heads)
    for group, head in zip(groups, encoded[len(texts) :], strict=True):
        for i in group:
            encoded[i] = head + encoded[i]
    return encoded[: len(texts)]


def _in_threads(
    encode: Callable[[list[str]], list[array]], texts: list[str], least_average: int = 0
) -> list[array]:
    """Tokenizers let go of Python's lock as they work. That pays only in long calls."""
    lengths = np.array([len(text) for text in texts])
    shares = [texts[share] for share in packs(lengths, CHARACTERS_IN_A_SHARE)]
    threads = min(torch.get_num_threads(), 8, len(shares))
    if threads < 2 or lengths.mean() < least_average:
        return [ids for share in shares for ids in encode(share)]
    with Threads(threads) as pool:
        return [ids for encoded in pool.map(encode, shares) for ids in encoded]


def encode_prompts(tokenizer: Tokenizer, prompts: Mapping[str, str | array]) -> list[array]:
    """As `encode_all`, with the start token for an empty prompt."""
    encoded = encode_all(tokenizer, prompts)
    for i, name in enumerate(prompts):
        if not encoded[i]:
            encoded[i] = array("i", [tokenizer.start_token(f"give {name} some text")])
    return encoded
