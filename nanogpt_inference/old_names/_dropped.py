"""Released names that nothing in the project uses any more."""

from array import array
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from nanogpt_inference.batching.plan import bytes_of_rows, usable_bytes
from nanogpt_inference.loading import encoding
from nanogpt_inference.loading import texts as given_texts
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.loading.weights import saved_fields
from nanogpt_inference.model import Decoder
from nanogpt_inference.terminal.session import given_lines


def saved_gelu(state_dict: Any) -> str | None:
    return saved_fields(state_dict).get("gelu")


def given_prompts(s: Any) -> dict[str, Any]:
    return {place: line.prompt for place, line in given_lines(s).items()}


def rows_that_fit(decoder: Decoder, length: int, free: float | None = None) -> int:
    """How many rows of `length` slots fit in memory, or in `free` bytes."""
    free = usable_bytes(decoder) if free is None else free
    return bisect_right(range(1, 2**40), free, key=lambda n: bytes_of_rows(decoder, n, length))


def as_given(texts: Mapping[str, Any]) -> dict[str, str | array]:
    return {
        name: text if isinstance(text, str) else given_texts.as_ids(name, text)
        for name, text in texts.items()
    }


def encode_prompts(
    tokenizer: Tokenizer, prompts: Mapping[str, Any], any_length: bool = False
) -> list[array]:
    given = given_texts.as_given(tokenizer, prompts)
    if not any_length:
        given_texts.check_lengths(given)
    return encoding.encode_prompts(tokenizer, given)
