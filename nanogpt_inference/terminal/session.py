"""What sample.py does with its settings: check them, read the prompts, and run a job."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanogpt_inference import cpu, engines
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.ranks import Ranks
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.scoring import Scoring
from nanogpt_inference.loading import checkpoint
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Decoder
from nanogpt_inference.terminal import resume
from nanogpt_inference.terminal.command import Terminated, deferred_interrupts, notice
from nanogpt_inference.terminal.output import FORMATS, Output
from nanogpt_inference.terminal.prompts import SETTINGS, Line, read_lines, read_text

if TYPE_CHECKING:
    from sample import Settings


def resolve(s: Settings, given: dict[str, Any], ranks: Ranks) -> None:
    """Settle what depends on which settings were given, and check the rest."""
    if s.init_from == "auto":
        s.init_from = (
            "resume" if "out_dir" in given or any(Path(s.out_dir).glob("ckpt*.pt")) else "gpt2"
        )
    if s.interactive and "num_samples" not in given:
        s.num_samples = 1
    if ("start" in given) + ("prompts" in given) + s.interactive > 1:
        raise ValueError("give only one of --start, --prompts and --interactive")
    if "prompts" in given and not s.prompts:
        raise ValueError("--prompts needs a file, or - for standard input")
    if "output" in given and not s.output:
        raise ValueError("--output needs a file")
    if not s.prompts and (s.per_prompt or "prompt_field" in given):
        raise ValueError("--per_prompt and --prompt_field are for a file: give --prompts")
    if s.interactive and (ranks.size > 1 or s.output):
        raise ValueError(
            "--interactive runs in one process and prints: leave out torchrun and --output"
        )
    if s.logprobs or s.score or s.output:
        if given.get("format", "jsonl") != "jsonl":
            raise ValueError(
                "--logprobs, --score and --output write JSON Lines: leave out --format"
            )
        s.format = "jsonl"
    for name, choices in (("format", FORMATS), ("engine", ("auto", *engines.table()))):
        if getattr(s, name) not in choices:
            raise ValueError(f"--{name} must be one of {', '.join(choices)}")
    if any(b"\\n" in stop for stop in s.request().stops):
        notice(
            "--stop has a backslash and an n, taken as they are; for a newline, type --stop=$'\\n'"
        )
    if ranks.size > 1 and str(checkpoint.placement(s.device)[0]) == "cuda":
        s.device = f"cuda:{ranks.local_rank}"


def given_lines(s: Settings) -> dict[str, Line]:
    if s.prompts:
        return read_lines(s.prompts, s.prompt_field)
    if s.start.startswith("FILE:"):
        return {s.start[5:]: Line(read_text(os.path.expanduser(s.start[5:])), {})}
    return {"--start": Line(s.start, {})}


def choose_seed(s: Settings) -> int:
    """With none given: that of the run in the output file, or a new one."""
    for seed in (s.seed, resume.stored_seed(s.output) if s.output else None):
        if seed is not None:
            return seed
    return secrets.randbelow(2**31)


def make_job(
    s: Settings, decoder: Decoder, tokenizer: Tokenizer, lines: dict[str, Line], seed: int | None
) -> Job | Scoring:
    """Checked, and not yet planned."""
    prompts = {place: line.prompt for place, line in lines.items()}
    if s.score:
        continuations = [line.fields.get("continuation") for line in lines.values()]
        return Scoring(decoder, tokenizer, prompts, continuations)
    own, ignored = {}, set[str]()
    for i, (place, line) in enumerate(lines.items()):
        if settings := {name: value for name, value in line.fields.items() if name in SETTINGS}:
            if s.per_prompt:
                own[i] = _own_request(s, place, settings)
            else:
                ignored |= settings.keys()
    if ignored:
        notice(f"ignoring the prompts' own {', '.join(sorted(ignored))}: --per_prompt applies them")
    return Job(decoder, tokenizer, prompts, replace(s.request(), seed=seed), own, plan=False)


def _own_request(s: Settings, place: str, settings: dict[str, Any]) -> Request:
    for name in settings.keys() & {"max_new_tokens", "top_k", "seed"}:
        # pandas writes whole numbers as floats.
        if isinstance(settings[name], float) and settings[name].is_integer():
            settings[name] = int(settings[name])
    settings.setdefault("seed", None)  # which means the job's
    try:
        return replace(s, **settings).request()
    except ValueError as error:
        raise ValueError(f"{place}: {str(error).replace('`', '')}") from None


def answer(
    s: Settings, job: Job | Scoring, lines: dict[str, Line], engine: str, seed: int, ranks: Ranks
) -> None:
    with ExitStack() as stack:
        output, done = None, 0
        with ranks.together():
            if ranks.rank == 0:
                ids = {
                    i: line.fields["id"]
                    for i, line in enumerate(lines.values())
                    if "id" in line.fields
                }
                output = Output(job, s.format, engine, ids=ids)
            if output and s.output:
                output.file = stack.enter_context(resume.open_locked(s.output))
                facts = _facts(job, engine, ids)
                output.run = resume.run_name(0 if s.score else seed, job.decoder.model, facts)
                done = resume.catch_up(
                    output.file, output.run, 1 if s.score else s.num_samples, output.count
                )
                if done:
                    notice(f"{s.output} already has {done:,} of its {job.total:,} rows")
        check = stack.enter_context(deferred_interrupts())
        if output:
            stack.enter_context(output)
        ranks.run(job, output, ranks.gather(done)[0], check)
        if output:
            drawn = [f"seed {seed}"] if s.seed is None and not s.score else []
            output.remarks = cpu.remarks(job.decoder.model) + drawn


def _facts(job: Job | Scoring, engine: str, ids: dict[int, Any]) -> Iterator[Any]:
    """What decides the rows, besides the model and the seed. Batch size and ranks do not."""
    if engine == "fused" and job.decoder.device.type == "cpu":
        engine = "kv_cache"  # which draws the same random numbers
    yield from (engine, ids, *job.prompts, *job.ids)
    if isinstance(job, Scoring):
        yield job.continuations
    else:
        yield job.tokenizer.ends, list(job.own)
        for r in (job.request, *job.own.values()):
            sampling = float(r.sampling.temperature), r.sampling.top_k or 0, r.sampling.limits(1)[1]
            yield (
                r.num_samples,
                r.max_new_tokens,
                sampling,
                r.stops,
                r.stop_at_eot,
                r.stride,
                r.seed,
                float(r.repetition_penalty),
                r.logprobs,
            )


def converse(respond: Callable[[dict[str, Line]], None]) -> None:
    """Answer each line of standard input. A bad prompt or Ctrl-C ends only that answer."""
    while line := read_line():
        try:
            respond({"the prompt": Line(line.rstrip("\r\n").lstrip("\ufeff"), {})})
        except (ValueError, FloatingPointError) as error:
            notice(f"error: {error}")
        except Terminated:
            raise
        except KeyboardInterrupt:
            pass


def read_line() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.readline()
    if sys.platform != "win32":  # whose console edits lines itself
        import readline  # noqa: F401

    # input() edits only if standard output is the terminal too, and prints its prompt there.
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        return input("> ") + "\n"
    except EOFError:
        return ""
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
