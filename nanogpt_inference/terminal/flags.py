"""Settle sample.py's settings that depend on each other, and check the rest."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanogpt_inference import engines
from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.loading.devices import placement
from nanogpt_inference.scoring.scoring import Score
from nanogpt_inference.terminal.command import notice
from nanogpt_inference.terminal.output import FORMATS
from nanogpt_inference.terminal.ranks import Ranks

if TYPE_CHECKING:
    from sample import Settings

FOR_RECORDS = ("per_prompt", "prompt_field", "continuation_field", "label_field", "keep")
FOR_SCORING = (
    "overlap",
    "continuation_field",
    "label_field",
    "words",
    "bos",
    "entropy",
    "delimiter",
)
FOR_JSON_LINES = ("logprobs", "top_logprobs", "score", "output", "keep")


def resolve(s: Settings, given: dict[str, Any], ranks: Ranks) -> None:
    if s.init_from == "auto":
        has_checkpoint = "out_dir" in given or any(Path(s.out_dir).glob("ckpt*.pt"))
        s.init_from = "resume" if has_checkpoint else "gpt2"
    if (s.interactive or s.draft) and "num_samples" not in given:
        s.num_samples = 1
    _check_the_input(s, given)
    _settle_the_output(s, given, ranks)
    if s.engine not in ("auto", *engines.table()):
        raise ValueError(f"--engine must be one of auto, {', '.join(engines.table())}")
    s.request()  # which checks its settings
    for name in ("stop", "delimiter"):
        if any("\\n" in text for text in each_of(getattr(s, name))):
            taken = f"--{name} has a backslash and an n, taken as they are"
            notice(f"{taken}; for a newline, type --{name}=$'\\n'")
    if ranks.size > 1 and str(placement(s.device)[0]) == "cuda":
        s.device = f"cuda:{ranks.local_rank}"


def _check_the_input(s: Settings, given: dict[str, Any]) -> None:
    if ("start" in given) + ("prompts" in given) + s.interactive > 1:
        raise ValueError("give only one of --start, --prompts and --interactive")
    if "prompts" in given and not s.prompts:
        raise ValueError("--prompts needs a file, or - for standard input")
    if has_token_file(s) and not s.score:
        raise ValueError(f"{s.prompts} is a file of token ids, which can be scored: add --score")
    for name in FOR_RECORDS:
        if given.get(name) and (not s.prompts or has_token_file(s)):
            raise ValueError(f"--{name} is for a file of records: give one with --prompts")
    for name in FOR_SCORING:
        if str(given.get(name)) not in ("None", "False", "") and not s.score:
            raise ValueError(f"--{name} is for scoring: add --score")
    if s.compile and s.draft:
        raise ValueError("--draft runs on fused, which has nothing to compile: leave out --compile")
    if s.score and s.draft:
        raise ValueError("scoring generates nothing: leave out --draft")
    if s.score and s.logit_bias:
        raise ValueError("scores are the model's own: leave out --logit_bias")


def _settle_the_output(s: Settings, given: dict[str, Any], ranks: Ranks) -> None:
    if "output" in given and not s.output:
        raise ValueError("--output needs a file")
    if s.interactive and (ranks.size > 1 or s.output):
        problem = "--interactive runs in one process and prints"
        raise ValueError(f"{problem}: leave out torchrun and --output")
    for name in FOR_JSON_LINES:
        if getattr(s, name):
            s.format = given.get("format", "jsonl")
            if s.format == "text" or (name == "output" and s.format == "none"):
                raise ValueError(f"--{name} writes JSON Lines: leave out --format")
    if s.format not in FORMATS:
        raise ValueError(f"--format must be one of {', '.join(FORMATS)}")
    taken = {"run", *(field.name for field in dataclasses.fields(Score if s.score else Sample))}
    if s.score:
        taken -= {name for name in ("words", "entropy") if not getattr(s, name)}
    else:
        taken = taken - {"data"} | {"text"}  # a sample's row has its data as text
    if clashes := taken.intersection(kept_fields(s)):
        raise ValueError(f"rows have a field {min(clashes)} of their own: leave it out of --keep")


def has_token_file(s: Settings) -> bool:
    return s.prompts.lower().endswith((".bin", ".npy"))


def kept_fields(s: Settings) -> list[str]:
    names = ",".join(each_of(s.keep)).split(",")
    return [name.strip() for name in names if name.strip()]


def each_of(flags: str | list[str]) -> list[str]:
    """The values of a flag that may be repeated."""
    return [flags] if isinstance(flags, str) else flags


def logit_bias_of(flags: str | list[str]) -> dict[int, float]:
    """From --logit_bias=ID:BIAS, which may be repeated."""
    biases = {}
    for flag in filter(None, each_of(flags)):
        try:
            token, bias = str(flag).split(":")
            biases[int(token)] = float(bias)
        except ValueError:
            raise ValueError(f"--logit_bias must be ID:BIAS, like 198:-inf, not {flag!r}") from None
    return biases


def token_ids_of(flags: str | list[str]) -> list[int]:
    """From --stop_token_ids, which may have commas and be repeated."""
    text = ",".join(map(str, each_of(flags)))
    try:
        return [int(token) for token in text.strip("[]").split(",") if token.strip()]
    except ValueError:
        raise ValueError(f"--stop_token_ids must be ids, like 198,13, not {text!r}") from None
