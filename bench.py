"""Measure the engines. `python bench.py --help` lists the settings."""

import statistics
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nanogpt_inference.benchmark import floor, report
from nanogpt_inference.benchmark.peak import watch_memory
from nanogpt_inference.benchmark.profile import profile_step
from nanogpt_inference.benchmark.ragged import measure_ragged
from nanogpt_inference.benchmark.runners import PEERS, Runner, make_runner
from nanogpt_inference.benchmark.setup import (
    CPU_DEFAULTS,
    SIZES,
    describe,
    fit_workload,
    greedy_tokens_agree,
    load_model,
    on_gpu,
    plan,
    store_weights_for,
)
from nanogpt_inference.common import device_of
from nanogpt_inference.configurator import parse, setting
from nanogpt_inference.fork import Fork, names_a_fork
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import GPT, Sampling
from nanogpt_inference.sample import ENGINES
from nanogpt_inference.terminal import command

NAMES = [*ENGINES, "fused"]  # the first four run in model.py's loop, and fused as sample.py runs it
FOR_A_FORK = ["baseline", "traced"]


@dataclass
class Settings:
    """Measure decode speed, time to first token and memory, by engine and batch size."""

    engines: str = setting(",".join(NAMES), f"also: traced, {', '.join(PEERS)}")
    batch_sizes: str = setting("auto", "a list; auto: 1,8,32,128,512 on a GPU, else 1,4")
    prompt_length: int = setting(32, "tokens in each prompt")
    max_new_tokens: int = setting(100, "tokens made for each prompt; without a GPU, 32")
    top_k: int | None = setting(200, "as in sample.py; the temperature is 1")
    top_p: float | None = setting(0.9, "as in sample.py")
    init_from: str = setting(
        "gpt2", "a hub name, folder or file; resume if out_dir is given", path=True
    )
    out_dir: str = setting("out", "the folder with nanoGPT's ckpt.pt", path=True)
    model: str = setting("auto", "as in sample.py; a fork gets baseline and traced", path=True)
    random_weights: bool = setting(False, f"no download: init_from is one of {', '.join(SIZES)}")
    device: str = setting("auto", "as in sample.py")
    dtype: str = setting("auto", "as in sample.py")
    repeats: int = setting(5, "timed runs in each row")
    seconds: float = setting(
        20.0, "a row that has run this long starts no more repeats; without a GPU, 5"
    )
    profile: bool = setting(False, "also show where a step's time goes, kernel by kernel")
    results_dir: str = setting("results", "where results.json and bench.png go", path=True)
    plot: str = setting("", "measure nothing: redraw bench.png beside this results file", path=True)
    ragged: int | None = setting(
        None, "prompts in a job of mixed lengths, on the last engine; 0: no job"
    )

    def sampling(self) -> Sampling:
        return Sampling(1.0, self.top_k, self.top_p)


# ---- The measurement ----
#
# Generating has two phases with different limits, so we time them apart. The prefill decides the
# time to the first token. The decode steps decide the tokens a second. Python queues work and
# moves on before the GPU has done it, so we read the clock only after a token is copied back.


def timed(run: Runner, prompts: Tensor, n: int, sampling: Sampling) -> tuple[float, float]:
    """Seconds until the first token has come back, and from then until the last has."""
    first_token_at = 0.0

    def on_first_token() -> None:
        nonlocal first_token_at
        first_token_at = time.perf_counter()

    began_at = time.perf_counter()
    run(prompts, n, sampling, on_first_token)
    ended_at = time.perf_counter()
    return first_token_at - began_at, ended_at - first_token_at


def repeated(run: Runner, prompts: Tensor, s: Settings) -> tuple[list[float], list[float]]:
    """For each timed run: the seconds to the first token, and the seconds of one decode step."""
    first_tokens = []
    steps = []
    spent = 0.0
    for _ in range(1 + s.repeats):
        first_token, rest = timed(run, prompts, s.max_new_tokens, s.sampling())
        first_tokens.append(first_token)
        steps.append(rest / (s.max_new_tokens - 1))
        spent += first_token + rest
        if spent >= s.seconds:
            break
    if len(steps) == 1:  # the one run used up the time, so it has to count
        return first_tokens, steps
    return first_tokens[1:], steps[1:]  # the first was a warm-up: it captured the graphs


def measure(name: str, model: GPT, tokenizer: Tokenizer, batch_size: int, s: Settings) -> dict:
    """The figures of one engine at one batch size, or a status that says why there are none."""
    n = s.max_new_tokens
    int8 = s.dtype == "int8"
    generator = torch.Generator().manual_seed(0)  # every engine gets the same prompts
    shape = (batch_size, s.prompt_length)
    prompts = torch.randint(model.config.unpadded_vocab_size, shape, generator=generator)
    peak_memory = watch_memory(device_of(model))

    # Imports and compiling happen once, so they get a figure of their own.
    began_at = time.perf_counter()
    run = make_runner(name, model, tokenizer, s.dtype, batch_size, s.prompt_length + n)
    timed(run, prompts, 2, s.sampling())
    startup = time.perf_counter() - began_at

    # An engine that is wrong gets no speed.
    greedy_tokens = run(prompts, min(n, 16), Sampling(temperature=0), lambda: None)
    if not greedy_tokens_agree(model, int8, prompts, greedy_tokens):
        return {"status": "wrong tokens"}

    first_tokens, steps = repeated(run, prompts, s)
    step = statistics.median(steps)  # unlike the mean, it ignores a run that was disturbed
    step_bytes = floor.step_bytes(model, int8, batch_size, s.prompt_length, n)
    peak = peak_memory()
    if peak and name.startswith("transformers"):  # it has a copy of the weights: leave out ours
        peak -= sum(p.nbytes for p in model.parameters())
    row = {
        "decode_tokens_per_s": batch_size / step,
        "gb_per_s": step_bytes / step / 1e9,
        "step_us": step * 1e6,
        "spread": (max(steps) - min(steps)) / step if len(steps) > 1 else None,
        "repeats": len(steps),
        "ttft_ms": statistics.median(first_tokens) * 1e3,
        "peak_memory_gb": peak / 1e9 if peak else None,
        "startup_s": startup,
    }
    if s.profile:
        return row | {"profile": profile_step(run, prompts, n, s.sampling(), model)}
    return row


# ---- The sweep ----


def sweep(s: Settings, given: Collection[str]) -> None:
    names, sizes = plan(s)
    results = report.Results(Path(s.results_dir))
    model, tokenizer = load_model(s)
    if isinstance(model, Fork) and "engines" not in given:
        names = FOR_A_FORK
    fit_workload(s, given, model.config.block_size)
    results.begin(describe(model, s))
    total = len(names) * len(sizes)
    for name in names:
        store_weights_for(name, model, s)
        for size in sizes:
            command.notice(f"[{len(results.rows) + 1}/{total}] {name}, batch {size}")
            with results.row(name, size, floor.step_us(model, size, results.setup)) as row:
                row |= measure(name, model, tokenizer, size, s)
    if name_for_job := ragged_engine(results, s):
        command.notice(f"a job of mixed lengths, on {name_for_job}")
        store_weights_for(name_for_job, model, s)
        results.add_ragged(measure_ragged(name_for_job, model, s))
    report.plot(results.path)


def ragged_engine(results: report.Results, s: Settings) -> str | None:
    """The fastest engine that ran. Unless the job was asked for, only the fused engine takes it."""
    ran = [name for name in [*ENGINES, "traced", "fused"] if results.has_figures(name)]
    if not ran or s.ragged == 0:
        return None
    return ran[-1] if s.ragged or ran[-1] == "fused" else None


def main() -> None:
    with command.one_line_errors():
        given = parse(Settings, sys.argv[1:])
        if "out_dir" in given or names_a_fork(given.get("model", "")):
            given.setdefault("init_from", "resume")
        if given.get("plot"):
            return report.plot(Path(given["plot"]))
        defaults: dict = {} if on_gpu(Settings(**given)) else CPU_DEFAULTS
        sweep(Settings(**defaults | given), given)


if __name__ == "__main__":
    main()
