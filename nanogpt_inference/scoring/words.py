"""From the log-probabilities of tokens to those of words.

A word is a run of characters other than white space. A token belongs to the first word that ends
after the token begins, so white space goes with the word after it. Tokens may cut a character in
two, so this counts in bytes.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

WORD = re.compile(r"\S+")


def words_of(data: bytes, token_lengths: list[int], logprobs: list[float]) -> list[dict[str, Any]]:
    """`data` is the text. The scored tokens spell its end, and have these lengths in bytes."""
    scored_from = len(data) - sum(token_lengths)
    token_starts = list(accumulate(token_lengths[:-1], initial=scored_from))
    words = []
    first_byte = first_token = 0
    found = WORD.finditer(data.decode(errors="replace"))
    for word, end_byte in zip(found, _ends_in_bytes(data), strict=True):
        end_token = bisect_left(token_starts, end_byte)
        logprob = sum(logprobs[first_token:end_token], 0.0) if first_byte >= scored_from else None
        words.append(
            {"text": word[0], "start": word.start(), "end": word.end(), "logprob": logprob}
        )
        first_byte, first_token = end_byte, end_token
    return words


def _ends_in_bytes(data: bytes) -> Iterator[int]:
    text = data.decode(errors="surrogateescape")  # in which an invalid byte stays one byte
    characters = end = 0
    for word in WORD.finditer(text):
        end += len(text[characters : word.end()].encode(errors="surrogateescape"))
        characters = word.end()
        yield end
