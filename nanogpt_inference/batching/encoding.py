"""Check and tokenise a job's texts."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from nanogpt_inference.batching.request import check_text
from nanogpt_inference.loading.tokenizer import Tokenizer

MAX_PROMPT_CHARACTERS = 1_000_000


def named(prompts: Sequence[str] | Mapping[str, str], what: str = "prompt") -> Mapping[str, str]:
    """Each text under the name that messages give it."""
    if (
        not isinstance(prompts, Mapping)
        and isinstance(prompts, Iterable)
        and not isinstance(prompts, str)
    ):
        prompts = {f"{what} {i}": prompt for i, prompt in enumerate(prompts)}
    if not isinstance(prompts, Mapping) or not prompts:
        raise ValueError(f"{what}s must be a list of one or more strings")
    return prompts


def encode_all(tokenizer: Tokenizer, texts: Mapping[str, str]) -> list[list[int]]:
    for name, text in texts.items():
        check_text(name, text)
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"{name} is over {MAX_PROMPT_CHARACTERS:,} characters: shorten it")

    def encode(share: list[tuple[str, str]]) -> list[list[int]]:
        encoded = []
        for name, text in share:
            try:
                encoded.append(tokenizer.encode(text))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return encoded

    # Tokenizers let go of Python's lock as they work. On short texts, taking it back costs more.
    items, average = list(texts.items()), sum(map(len, texts.values())) // max(1, len(texts))
    threads = min(torch.get_num_threads(), 8, average // 100, len(items) // 64)
    if threads < 2:
        return encode(items)
    shares = [items[first : first + 64] for first in range(0, len(items), 64)]
    with ThreadPoolExecutor(threads) as pool:
        return [ids for share in pool.map(encode, shares) for ids in share]


def encode_prompts(tokenizer: Tokenizer, prompts: Mapping[str, str]) -> list[list[int]]:
    """As `encode_all`, with end-of-text for an empty prompt."""
    encoded = encode_all(tokenizer, prompts)
    for name, ids in zip(prompts, encoded, strict=True):
        if not ids:
            if tokenizer.eot is None:
                raise ValueError(
                    f"{name} is empty, and this model has no end-of-text: give it text"
                )
            ids.append(tokenizer.eot)
    return encoded
