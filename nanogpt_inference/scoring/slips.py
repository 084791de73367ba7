"""Notices about texts that can be scored, but probably not as their owner meant."""

from array import array

from nanogpt_inference.loading.texts import mention, some_of
from nanogpt_inference.loading.tokenizer import Tokenizer


def mention_spaces(tokenizer: Tokenizer, names: list[str], prompts: list, endings: list) -> None:
    """Where a prompt meets its continuation, a space belongs to the continuation."""
    spaced = []
    glued = []
    for name, prompt, ending in zip(names, prompts, endings, strict=True):
        if isinstance(ending, str) and isinstance(prompt, str):
            if prompt.endswith(" ") and ending[:1].strip():
                spaced.append(name)
            elif prompt[-1:].strip() and ending[:1].isalnum():
                glued.append(name)
    if (spaced or glued) and any(len(p) > 1 and p.startswith(b" ") for p in tokenizer.pieces):
        reason = "this model's words begin with their space"
        mention(spaced, f"the prompt ends in a space, but {reason}: move it to the continuation")
        remedy = "if it is a new word, set `delimiter`=' '"
        mention(glued, f"the continuation follows its prompt with no space: {remedy}")


def mention_delimiter(delimiter: str, names: list[str], prompts: list, endings: list) -> None:
    """`endings` begin with it."""
    doubled = []
    apart = []
    for name, prompt, ending in zip(names, prompts, endings, strict=True):
        if isinstance(ending, array):
            apart.append(name)
        elif ending and delimiter == " " and (prompt[-1:] == " " or ending.startswith("  ")):
            doubled.append(name)
    mention(doubled, "it has a space already, and `delimiter` adds a second")
    mention(apart, "before token ids, `delimiter` is a token of its own, and no part of a word")
    if not any(endings):
        mention(names, "there is no continuation for `delimiter` to go before")


def mention_changes(
    tokenizer: Tokenizer, texts: dict[str, tuple[str, array]], refuse: bool
) -> None:
    """A text that is scored whole may gain a first token or a space, but nothing else."""
    changed = [
        name
        for name, (text, ids) in texts.items()
        if not f" {text}".encode().endswith(tokenizer.to_bytes(ids[1:]))
    ]
    problem = "the tokenizer changes this text, so the scores are of another"
    if changed and refuse:
        raise ValueError(f"{some_of(changed)}: {problem}; for `words`, give it as token ids")
    mention(changed, problem)
