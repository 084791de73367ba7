"""The flags that sample.py has beyond nanoGPT's, and the rules that tie them all together."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.batching.request import request_for
from nanogpt_inference.configurator import parse, setting
from nanogpt_inference.engines import choice
from nanogpt_inference.fork import names_a_fork
from nanogpt_inference.scoring.scoring import Score
from nanogpt_inference.terminal.output import FORMATS
from nanogpt_inference.terminal.ranks import Ranks

if TYPE_CHECKING:
    from nanogpt_inference.sample import Settings

FOR_RECORDS = ("per_prompt", "prompt_field", "continuation_field", "label_field", "keep")
FOR_SCORING = "overlap continuation_field label_field words bos entropy delimiter".split()
FOR_GENERATING = (
    "num_samples max_new_tokens temperature top_k top_p repetition_penalty stop stop_at_eot "
    "include_stop window stride batch_size seed logprobs top_logprobs"
).split()
FOR_JSON_LINES = ("logprobs", "top_logprobs", "score", "output", "keep")


@dataclasses.dataclass
class MoreSettings:
    prompts: str = setting("", "a file: text, JSON, CSV or val.bin; - for stdin", path=True)
    interactive: bool = setting(False, "load once, then answer each line of standard input")
    top_p: float | None = setting(None, "after top_k, keep the likeliest that add up to this")
    stop: str | list[str] = setting("", "end a sample here; may be repeated; \\n is a newline")
    stop_at_eot: bool = setting(True, "end a sample at end-of-text")
    stride: int = setting(1, "past block_size, drop this many old tokens at once; more is faster")
    format: str = setting("text", "text, jsonl for one object a sample, or none")
    batch_size: int | None = setting(None, "samples made at once; None: what fits, up to 1,024")
    engine: str = setting("auto", "baseline, kv_cache, sampling, cuda_graphs, traced or fused")
    repetition_penalty: float = setting(1.0, "above 1, tokens in the text become less likely")
    logprobs: bool = setting(False, "write JSON Lines, with each token's log-probability")
    score: bool = setting(False, "generate nothing: score each line's continuation, or its prompt")
    prompt_field: str = setting("prompt", "the field or column with the prompt; a.b is nested")
    per_prompt: bool | None = setting(None, "apply each line's own length, sampling, stop and seed")
    output: str = setting("", "write JSON Lines to this file, or go on where it stops", path=True)
    window: int | None = setting(None, "use at most this many positions; None: block_size")
    overlap: int | None = setting(None, "tokens that windows share; None: half, or 0 for val.bin")
    continuation_field: str | list[str] = setting("continuation", "the field to score; repeatable")
    keep: str | list[str] = setting("", "fields to copy to each line's rows, like label,topic")
    top_logprobs: int = setting(0, "also give this many likeliest tokens at each position")
    logit_bias: str | list[str] = setting("", "ID:BIAS, added to that logit; may be repeated")
    tokenizer: str = setting("", "a folder, meta.pkl or hub name; else the model's", path=True)
    label_field: str = setting("label", "the field with a question's right answer, for accuracy")
    delimiter: str | None = setting(None, "put this before each continuation, like a space")
    bos: bool = setting(False, "put the start token first, so that all of a text is scored")
    words: bool = setting(False, "add each word's log-probability to a score")
    entropy: bool = setting(False, "add the model's entropy at each position to a score")
    stop_token_ids: str | list[str] = setting("", "end a sample at these ids, like 198,13")
    include_stop: bool = setting(False, "keep the stop string or end token in the sample")
    draft: str = setting("", "a smaller model that guesses: faster, with the same text", path=True)
    model: str = setting("auto", "a fork's model.py, to run its code; empty: GPT-2", path=True)

    GROUPS = {  # for --help
        "As in nanoGPT": "init_from out_dir start num_samples max_new_tokens temperature top_k "
        "seed device dtype compile",
        "Speed": "engine batch_size draft stride window",
        "Sampling": "top_p repetition_penalty logit_bias",
        "Stopping": "stop stop_at_eot stop_token_ids include_stop",
        "Input": "prompts prompt_field per_prompt interactive tokenizer model",
        "Output": "format output keep logprobs top_logprobs",
        "Scoring": "score continuation_field label_field delimiter bos words entropy overlap",
    }


def read(settings: type[Settings], argv: list[str], ranks: Ranks) -> Settings:
    given = parse(settings, argv)
    s = settings(**given)
    if s.init_from == "auto":
        is_named = "out_dir" in given or names_a_fork(s.model)
        has_checkpoint = is_named or any(Path(s.out_dir).glob("ckpt*.pt"))
        s.init_from = "resume" if has_checkpoint else "gpt2"
    if (s.interactive or s.draft) and "num_samples" not in given:
        s.num_samples = 1
    _check_the_input(s, given)
    _settle_the_output(s, given, ranks)
    if s.engine != "auto" and s.engine not in choice.names():
        raise ValueError(f"--engine must be one of auto, {', '.join(choice.names())}")
    request_for(**options_of(s))  # which checks them
    s.stop = stops_of(s.stop)
    s.delimiter = s.delimiter and unescaped(s.delimiter)
    if ranks.size > 1 and s.device in ("auto", "cuda") and torch.cuda.is_available():
        s.device = f"cuda:{ranks.local_rank}"
    return s


def options_of(s: Settings) -> dict[str, Any]:
    """The flags as keywords of `gpt.generate`."""
    return {name: getattr(s, name) for name in FOR_GENERATING} | {
        "logit_bias": logit_bias_of(s.logit_bias),
        "stop_token_ids": token_ids_of(s.stop_token_ids),
    }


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
    if not s.prompt_field and not (s.score and any(each_of(s.continuation_field))):
        raise ValueError("an empty --prompt_field needs --score and a --continuation_field")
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
        taken.add("logprob")
        taken -= {name for name in ("words", "entropy") if not getattr(s, name)}
    else:
        taken = taken - {"data"} | {"text"}  # a sample's row has its data as text
    if clashes := taken.intersection(kept_fields(s)):
        raise ValueError(f"rows have a field {min(clashes)} of their own: leave it out of --keep")


def unescaped(text: str) -> str:
    """Neither a shell's quotes nor a table's cell turn \\n into a newline."""
    return text.replace("\\n", "\n").replace("\\r", "\r").replace("\\t", "\t")


def stops_of(given: str | list[str]) -> str | list[str]:
    """Each as it is typed, since code may hold that, and as it may be meant."""
    meant = [unescaped(stop) for stop in each_of(given) if unescaped(stop) != stop]
    return each_of(given) + meant if meant else given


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
