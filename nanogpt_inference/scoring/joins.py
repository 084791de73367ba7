"""Where a prompt meets its continuation. Most tokenizers keep a word's space in front of it."""

from array import array
from typing import Any

import regex

from nanogpt_inference.loading.tokenizer import Tokenizer

# As in: four, Answer:, (so), 2 + 2 =
ENDS_A_WORD = regex.compile(r"(?:[\w\p{Terminal_Punctuation}\p{Pe}\p{Pf}]| \p{Sm})\Z")
# As in: legs, $5, (A), "yes", -5
BEGINS_A_WORD = regex.compile(r'[\p{Sc}\p{Ps}\p{Pi}"]?[^\W_]|[-+]\d')
WITHOUT_SPACES = regex.compile(r"[\p{Line_Break=ID}\p{Line_Break=SA}\p{Line_Break=CJ}\p{Tibetan}]")


def joined(tokenizer: Tokenizer, prompt: Any, endings: list, delimiter: str) -> tuple[Any, list]:
    """The prompt and its continuations, with the delimiter in front of each that is a string.

    The prompt's last spaces move there too, as in lm-evaluation-harness.
    """
    ends_in_a_space = prompt[-1:] == " "
    gap = delimiter
    if delimiter == " ":  # it never adds a second space
        endings = [text.removeprefix(" ") if isinstance(text, str) else text for text in endings]
        gap = "" if ends_in_a_space else " "
    if ends_in_a_space and tokenizer.has_spaced_words and all(isinstance(t, str) for t in endings):
        words = prompt.rstrip(" ")
        gap = prompt[len(words) :] + gap
        prompt = words
    return prompt, [gap + text if isinstance(text, str) else text for text in endings]


def refuse_glued(tokenizer: Tokenizer, prompts: list, endings: list) -> None:
    """Data sets leave the space out. But a few continuations may well finish a word."""
    pairs = [pair for pair in zip(prompts, endings, strict=True) if isinstance(pair[1], str)]
    glued = [pair for pair in pairs if pair[1][:1] != " " and _is_glued(tokenizer, *pair)]
    if 2 * len(glued) > len(pairs) and tokenizer.has_spaced_words:
        prompt, ending = glued[0]
        raise ValueError(
            f"the continuations would be glued to their prompts, as in "
            f"{tokenizer.as_text(prompt[-20:]) + ending[:20]!r}: "
            'give `delimiter`=" " for a space, or `delimiter`="" if you mean that'
        )


def _is_glued(tokenizer: Tokenizer, prompt: str | array, ending: str) -> bool:
    end = tokenizer.as_text(prompt[-4:])
    has_spaces = not WITHOUT_SPACES.search(end[-1:] + ending[:1])
    return bool(has_spaces and ENDS_A_WORD.search(end) and BEGINS_A_WORD.match(ending))
