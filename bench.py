"""Measure the engines. `python bench.py --help` lists the settings."""

from nanogpt_inference.terminal import command

if __name__ == "__main__":
    command.quiet_ctrl_c()

import ctypes
import gc
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from configurator import parse, setting
from model import GPT, GPTConfig, Sampling
from nanogpt_inference import engines
from nanogpt_inference.batching.memory import number_in
from nanogpt_inference.benchmark import floor as bench_floor
from nanogpt_inference.benchmark import report as bench_report
from nanogpt_inference.benchmark.runners import PEERS, Runner, make_runner
from nanogpt_inference.loading import checkpoint
from sample import ENGINES

SIZES = {  # n_layer, n_head, n_embd
    "gpt2": (12, 12, 768),
    "gpt2-medium": (24, 16, 1024),
    "gpt2-large": (36, 20, 1280),
    "gpt2-xl": (48, 25, 1600),
}


@dataclass
class Settings:
    """Measure decode speed, time to first token and memory, by engine and batch size."""

    engines: str = setting(",".join(ENGINES), f"also: {', '.join(PEERS)}")
    batch_sizes: str = setting("auto", "a list; auto: 1,8,32,128,512 on a GPU, else 1,4")
    prompt_length: int = setting(32, "tokens in each prompt")
    max_new_tokens: int = setting(100, "tokens made for each prompt")
    top_k: int | None = setting(200, "as in sample.py; the temperature is 1")
    top_p: float | None = setting(0.9, "as in sample.py")
    init_from: str = setting("gpt2", "a GPT-2 hub name or folder; resume if out_dir is given", path=True)
    out_dir: str = setting("out", "the folder with nanoGPT's ckpt.pt", path=True)
    random_weights: bool = setting(False, f"no download: init_from is one of {', '.join(SIZES)}")
    device: str = setting("auto", "as in sample.py")
    dtype: str = setting("auto", "as in sample.py")
    repeats: int = setting(5, "timed runs in each row")
    seconds: float = setting(20.0, "a row that has run for this long starts no more repeats")
    profile: bool = setting(False, "also show where a step's time goes, kernel by kernel")
    results_dir: str = setting("results", "where results.json and bench.png go", path=True)
    plot: str = setting("", "measure nothing: redraw bench.png beside this results file", path=True)

    def sampling(self) -> Sampling:
        return Sampling(1.0, self.top_k, self.top_p)


def load_model(s: Settings) -> GPT:
    if not s.random_weights:
        return checkpoint.load(s.init_from, s.out_dir, s.device, s.dtype)[0]
    if s.init_from not in SIZES:
        raise ValueError(f"with --random_weights, --init_from must be one of {', '.join(SIZES)}")
    device, dtype = checkpoint.placement(s.device, s.dtype)
    torch.manual_seed(0)
    with device:
        model = GPT(GPTConfig(1024, 50257, *SIZES[s.init_from], gelu="tanh"))
    return model.for_inference(device, dtype)


@torch.no_grad()
def greedy_tokens_agree(model: GPT, prompts: Tensor, tokens: Tensor) -> bool:
    """Is each token the best by a plain forward pass over the text before it, up to rounding?"""
    w = model.lm_head.weight
    for row in {0, len(prompts) // 2, len(prompts) - 1}:
        text = torch.cat([prompts[row], tokens[row]]).to(w.device)[None]
        logits = model(text[:, :-1], text[:, 1:])[0][0, -tokens.size(1) :, : model.config.n_tokens]
        shortfall = logits.amax(1) - logits.gather(1, text[0, -tokens.size(1) :, None])[:, 0]
        rounding = max(4 * torch.finfo(w.dtype).eps, 2e-5) * logits.abs().amax(1)
        if not (shortfall <= rounding).all():
            return False
    return True


def timed(run: Runner, prompts: Tensor, n: int, sampling: Sampling) -> tuple[float, float]:
    """Seconds until the first token is on the host, and from then until the last is."""
    marks = [time.perf_counter()]
    run(prompts, n, sampling, lambda: marks.append(time.perf_counter()))
    return marks[1] - marks[0], time.perf_counter() - marks[1]


def measure(name: str, model: GPT, batch_size: int, s: Settings) -> dict[str, Any]:
    """One row's figures, or a status that says why there are none."""
    n, vocab = s.max_new_tokens, model.config.n_tokens or model.config.vocab_size
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(vocab, (batch_size, s.prompt_length), generator=generator)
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
        "step_us": step * 1e6,
        "spread": (max(steps) - min(steps)) / step if len(runs) > 1 else None,
        "repeats": len(runs),
        "ttft_ms": statistics.median(first for first, _ in runs) * 1e3,
        "peak_memory_gb": peak and peak / 1e9,
        "startup_s": startup,
    }
    if s.profile:
        from nanogpt_inference.benchmark.profile import profile_step

        return row | {"profile": profile_step(run, prompts, n, s.sampling(), model)}
    return row


def watch_memory(device: torch.device) -> Callable[[], float | None]:
    """Start a new peak, and return its reader: tensors on a GPU, the whole process on a CPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        return lambda: torch.cuda.max_memory_allocated(device)
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # give back what earlier rows freed
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:  # only Linux, with glibc, can restart the peak
        return lambda: None
    return lambda: (number_in("/proc/self/status", "VmHWM:") or 0) * 1024


def describe(model: GPT, s: Settings) -> dict[str, Any]:
    w, versions = model.lm_head.weight, {"python": sys.version.split()[0]}
    for package in ("torch", "triton", "flashinfer-python", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    workload = {k: getattr(s, k) for k in ("prompt_length", "max_new_tokens", "top_k", "top_p")}
    return {
        "device_name": bench_floor.device_name(w.device),
        "model": Path(s.out_dir if s.init_from == "resume" else s.init_from).name,
        "random_weights": s.random_weights,
        "dtype": str(w.dtype).removeprefix("torch."),
        "versions": versions,
        "workload": workload | {"temperature": 1.0},
        "ceilings": bench_floor.ceilings(w.device, w.dtype),
    }


def plan(s: Settings) -> tuple[list[str], list[int]]:
    """The engines and batch sizes, with every setting checked before the model loads."""
    names = [name.strip() for name in s.engines.split(",")]
    if unknown := set(names) - {*ENGINES, *PEERS}:
        raise ValueError(f"unknown --engines {unknown}: use {', '.join([*ENGINES, *PEERS])}")
    on_gpu = checkpoint.placement(s.device, s.dtype)[0].type == "cuda"
    sizes = ("1,8,32,128,512" if on_gpu else "1,4") if s.batch_sizes == "auto" else s.batch_sizes
    if not re.fullmatch(r" *[1-9]\d*( *, *[1-9]\d*)* *", sizes):
        raise ValueError(f"--batch_sizes must be positive numbers like 1,8, not {sizes!r}")
    if s.prompt_length < 1 or s.max_new_tokens < 2 or s.repeats < 1:
        raise ValueError("--prompt_length and --repeats must be at least 1, --max_new_tokens 2")
    s.sampling()
    return names, [int(size) for size in sizes.split(",")]


def sweep(s: Settings) -> None:
    names, sizes = plan(s)
    path = Path(s.results_dir, "results.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    model = load_model(s)
    if s.prompt_length + s.max_new_tokens > model.config.block_size:
        block = model.config.block_size
        raise ValueError(f"--prompt_length plus --max_new_tokens must be at most block_size, {block}")
    setup, rows = describe(model, s), []
    print(bench_report.header(setup), flush=True)
    for i, (name, size) in enumerate((name, size) for name in names for size in sizes):
        command.notice(f"[{i + 1}/{len(names) * len(sizes)}] {name}, batch {size}")
        row = {"engine": name, "batch_size": size, "status": "ok"} | bench_report.NO_FIGURES
        row["floor_us"] = bench_floor.step_us(model, size, setup)
        try:
            row |= measure(name, model, size, s)
        except engines.Unavailable as error:
            row["status"] = f"skipped: {error}"
        except RuntimeError as error:  # torch has an error class for this on the GPU only
            if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
                raise
            row["status"] = "out of memory"
        rows.append(row)
        path.write_text(json.dumps({"setup": setup, "rows": rows}, indent=1) + "\n")
        print(bench_report.line(row), flush=True)
    bench_report.plot(path)


def main() -> None:
    with command.one_line_errors():
        given = parse(Settings, sys.argv[1:])
        if "out_dir" in given:
            given.setdefault("init_from", "resume")
        s = Settings(**given)
        if s.plot:
            bench_report.plot(Path(s.plot))
        else:
            sweep(s)


if __name__ == "__main__":
    main()
