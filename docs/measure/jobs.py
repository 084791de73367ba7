"""Time whole calls of `gpt.generate` and `gpt.score` on gpt2, with prompts cut from a text.

    python docs/measure/jobs.py TEXT_FILE [JOB ...]

A job runs once on a tenth of its prompts, and then three times. The median counts.
"""

import functools
import gc
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).resolve().parents[2]))

from nanogpt_inference import load
from nanogpt_inference.model import GPT

WORDS = Path(sys.argv[1]).read_text(encoding="utf-8").split()
ON_A_GPU = torch.cuda.is_available()
pick = random.Random(0)
gpt = load("gpt2")


def text(least: int, most: int | None = None) -> str:
    """A run of so many words."""
    n = pick.randint(least, most or least)
    first = pick.randrange(len(WORDS) - n)
    return " ".join(WORDS[first : first + n])


def texts(count: int, least: int, most: int | None = None) -> list[str]:
    return [text(least, most) for _ in range(count)]


# ---- What is timed. Each returns its number of tokens. ----


def generate(prompts: list[str], **options: Any) -> int:
    options = {"temperature": 1, "top_p": 0.9, "seed": 1, "stop_at_eot": False} | options
    samples = gpt.generate(prompts, progress=False, **options)
    return sum(len(sample.tokens) for sample in samples if sample.text is not None)


def score(prompts: Any, **options: Any) -> int:
    return sum(len(found.logprobs) for found in gpt.score(prompts, progress=False, **options))


def score_choices(questions: list[tuple[str, list[str]]]) -> int:
    prompts, choices = zip(*questions, strict=True)
    return score(prompts, continuations=choices, delimiter=" ")


@functools.cache
def peer(compile: bool) -> Any:
    model = GPT(gpt.model.config).to("cuda" if ON_A_GPU else "cpu").eval()
    model.load_state_dict(gpt.model.state_dict())
    return torch.compile(model, dynamic=False) if compile else model


@torch.no_grad()
def loss(windows: torch.Tensor, compile: bool) -> int:
    """The peer of a score: nanoGPT's loss, as its train.py takes it."""
    for some in windows.to("cuda" if ON_A_GPU else "cpu").split(32):
        with torch.autocast("cuda", torch.bfloat16, enabled=ON_A_GPU):
            peer(compile)(some, some)[1].item()
    return windows.numel()


def tokens_per_second(run: Callable[..., int], prompts: Any, **options: Any) -> float:
    run(prompts[: max(2, len(prompts) // 10)], **options)
    speeds = []
    for _ in range(3):
        gc.collect()  # or a full collection, of 0.1 s, would fall into some runs
        began_at = time.perf_counter()
        tokens = run(prompts, **options)
        speeds.append(tokens / (time.perf_counter() - began_at))
    return statistics.median(speeds)


EXAMPLES = text(450) + " "
WINDOWS = torch.randint(50257, (1280 if ON_A_GPU else 2, 1024), generator=torch.manual_seed(0))
JOBS: dict[str, tuple] = {
    "short": (generate, texts(10_000, 3, 20), {"max_new_tokens": 100}),
    "paragraphs": (generate, texts(4000, 3, 20), {"max_new_tokens": 900, "stop": "\n"}),
    "mixed": (generate, texts(4000, 2, 200), {"max_new_tokens": 64}),
    "few_shot": (generate, [EXAMPLES + text(15) for _ in range(4000)], {"max_new_tokens": 16}),
    "best_of_16": (generate, texts(256, 450), {"max_new_tokens": 64, "num_samples": 16}),
    "top_logprobs": (generate, texts(4000, 3, 20), {"max_new_tokens": 100, "top_logprobs": 5}),
    "documents": (score, texts(3000, 20, 700), {}),
    "sentences": (score, texts(100_000, 5, 12), {}),
    "choices": (score_choices, [(EXAMPLES + text(30), texts(4, 20)) for _ in range(2500)], {}),
    "windows": (score, WINDOWS, {}),
    "loss": (loss, WINDOWS, {"compile": False}),
    "compiled_loss": (loss, WINDOWS, {"compile": True}),
}

if __name__ == "__main__":
    for name in sys.argv[2:] or JOBS:
        run, prompts, options = JOBS[name]
        print(f"{name:16}{tokens_per_second(run, prompts, **options):12,.0f} tokens/s", flush=True)
