"""A whole job of mixed lengths. It needs no text, so it runs on random weights too."""

from __future__ import annotations

import statistics
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nanogpt_inference.api import LanguageModel
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.common import device_of
from nanogpt_inference.engines.choice import LoadOptions
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import GPT

if TYPE_CHECKING:
    from nanogpt_inference.bench import Settings


def measure_ragged(name: str, model: GPT, s: Settings) -> dict[str, Any]:
    """Lengths are log-normal around the workload's, with a sigma of 1, up to half a block."""
    c = model.config
    random = np.random.default_rng(0)
    vocab = c.unpadded_vocab_size
    count = s.ragged or (8000 if device_of(model).type == "cuda" else 16)
    medians = np.array([[s.prompt_length], [s.max_new_tokens]])
    drawn = medians * random.lognormal(0, 1, (2, count))
    lengths = drawn.round().clip(1, c.block_size // 2).astype(int)  # of prompts, and of samples
    ids = [random.integers(vocab, size=n).tolist() for n in lengths[0]]
    tokenizer = Tokenizer(lambda text: ids[int(text)], [b"word"] * vocab)  # a prompt is its number
    request = Request(sampling=s.sampling(), seed=0)
    own = {i: replace(request, max_new_tokens=n) for i, n in enumerate(lengths[1].tolist())}
    gpt = LanguageModel(model, tokenizer, LoadOptions(s.dtype, name))

    runs: list[float] = []
    while not runs or (len(runs) <= s.repeats and sum(runs) < s.seconds):
        began = time.perf_counter()
        job = Job(gpt, [str(i) for i in range(count)], request, own)
        tokens = sum(len(sample.tokens) for sample in job)
        runs.append(time.perf_counter() - began)
    # The first run is warm-up, unless it used up the time.
    seconds = statistics.median(runs[1:] or runs)
    return {
        "engine": name,
        "prompts": count,
        "slots": job.batch_size,
        "prompt_tokens": int(lengths[0].sum()),
        "tokens": tokens,
        "tokens_per_s": tokens / seconds,
        "kept_share": tokens / job.row_steps,
    }
