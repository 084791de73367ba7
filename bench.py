"""Measure the engines. `python bench.py --help` lists the settings."""

from nanogpt_inference.terminal import command

if __name__ == "__main__":
    command.quiet_ctrl_c()  # during the slow imports too

import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from configurator import parse, setting
from model import GPT, Sampling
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
    model_for,
    on_gpu,
    plan,
)
from sample import ENGINES


@dataclass
class Settings:
    """Measure decode speed, time to first token and memory, by engine and batch size."""

    engines: str = setting(",".join(ENGINES), f"also: {', '.join(PEERS)}")
    batch_sizes: str = setting("auto", "a list; auto: 1,8,32,128,512 on a GPU, else 1,4")
    prompt_length: int = setting(32, "tokens in each prompt")
    max_new_tokens: int = setting(100, "tokens made for each prompt; without a GPU, 32")
    top_k: int | None = setting(200, "as in sample.py; the temperature is 1")
    top_p: float | None = setting(0.9, "as in sample.py")
    init_from: str = setting(
        "gpt2", "a hub name, folder or file; resume if out_dir is given", path=True
    )
    out_dir: str = setting("out", "the folder with nanoGPT's ckpt.pt", path=True)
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


def timed(run: Runner, prompts: Tensor, n: int, sampling: Sampling) -> tuple[float, float]:
    """Seconds until the first token is on the host, and from then until the last is."""
    marks = [time.perf_counter()]
    run(prompts, n, sampling, lambda: marks.append(time.perf_counter()))
    return marks[1] - marks[0], time.perf_counter() - marks[1]


def measure(name: str, model: GPT, batch_size: int, s: Settings) -> dict[str, Any]:
    """One row's figures, or a status that says why there are none."""
    n, vocab = s.max_new_tokens, model.config.n_tokens or model.config.vocab_size
    prompts = torch.randint(
        vocab, (batch_size, s.prompt_length), generator=torch.Generator().manual_seed(0)
    )
    peak_memory = watch_memory(model.lm_head.weight.device)
    began = time.perf_counter()
    run = make_runner(name, model, batch_size, s.prompt_length + n)
    timed(run, prompts, 2, s.sampling())
    startup = time.perf_counter() - began
    if not greedy_tokens_agree(model, prompts, run(prompts, min(n, 16), Sampling(0), lambda: None)):
        return {"status": "wrong tokens"}

    runs: list[tuple[float, float]] = []
    while not runs or (len(runs) <= s.repeats and sum(map(sum, runs)) < s.seconds):
        runs.append(timed(run, prompts, n, s.sampling()))
    runs = runs[1:] or runs  # the first full run is warm-up, unless it used up the time
    steps = [rest / (n - 1) for _, rest in runs]
    step, peak = statistics.median(steps), peak_memory()
    if peak and name.startswith("transformers"):  # it has its own weights; ours are bystanders
        peak -= sum(p.nbytes for p in model.parameters())
    row = {
        "decode_tokens_per_s": batch_size / step,
        "gb_per_s": floor.step_bytes(model, batch_size, s.prompt_length, n) / step / 1e9,
        "step_us": step * 1e6,
        "spread": (max(steps) - min(steps)) / step if len(runs) > 1 else None,
        "repeats": len(runs),
        "ttft_ms": statistics.median(first for first, _ in runs) * 1e3,
        "peak_memory_gb": peak and peak / 1e9,
        "startup_s": startup,
    }
    if s.profile:
        return row | {"profile": profile_step(run, prompts, n, s.sampling(), model)}
    return row


def sweep(s: Settings) -> None:
    names, sizes = plan(s)
    results = report.Results(Path(s.results_dir))
    model = load_model(s)
    fit_workload(s, Settings(), model.config.block_size)
    results.begin(describe(model, s))
    for name in names:
        model = model_for(name, model, s)
        for size in sizes:
            command.notice(
                f"[{len(results.rows) + 1}/{len(names) * len(sizes)}] {name}, batch {size}"
            )
            with results.row(name, size, floor.step_us(model, size, results.setup)) as row:
                row |= measure(name, model, size, s)
    ran = [name for name in ENGINES if results.has_figures(name)]
    if ran and (
        s.ragged or (s.ragged is None and ran[-1] == ("fused" if on_gpu(s) else "kv_cache"))
    ):
        command.notice(f"the ragged job, on {ran[-1]}")
        results.add_ragged(measure_ragged(ran[-1], model_for(ran[-1], model, s), s))
    report.plot(results.path)


def main() -> None:
    with command.one_line_errors():
        given = parse(Settings, sys.argv[1:])
        if "out_dir" in given:
            given.setdefault("init_from", "resume")
        if given.get("plot"):
            return report.plot(Path(given["plot"]))
        if not on_gpu(Settings(**given)):
            given = CPU_DEFAULTS | given
        sweep(Settings(**given))


if __name__ == "__main__":
    main()
