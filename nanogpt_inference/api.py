"""The front door: `load`, and what it returns."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from nanogpt_inference import cpu, engines
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request, Sample, TextStream, check_text
from nanogpt_inference.batching.scoring import Score, Scoring
from nanogpt_inference.loading import checkpoint
from nanogpt_inference.model import Decoder, Sampling

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["LanguageModel", "Sample", "Score", "load"]


class Options(TypedDict, total=False):
    """sample.py's flags. Two defaults differ: one sample a prompt, and a new seed each time."""

    num_samples: int
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    repetition_penalty: float
    stop: str | Sequence[str]
    stop_at_eot: bool
    stride: int
    batch_size: int | None
    seed: int | None
    logprobs: bool


def load(
    name: str | os.PathLike[str] = "gpt2",
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    engine: str = "auto",
) -> LanguageModel:
    """A GPT-2 by its hub name, or any folder or checkpoint file that sample.py takes."""
    return LanguageModel(name, str(device), str(dtype).removeprefix("torch."), engine)


class LanguageModel:
    """A model with its tokenizer and engine. It keeps its cache and graphs between calls."""

    def __init__(self, name: str | os.PathLike[str], device: str, dtype: str, engine: str) -> None:
        self.name = name
        self.model, self.tokenizer = checkpoint.load(name, device=device, dtype=dtype)
        self.engine, parts = engines.choose(engine, self.model)
        if dtype == "auto":
            cpu.use_half_weights(self.model, store=self.engine == "fused")
        self.decoder = Decoder(self.model, parts)

    def __repr__(self) -> str:
        device = str(self.decoder.device)
        return f"LanguageModel({str(self.name)!r}, device={device!r}, engine={self.engine!r})"

    def generate(self, prompts: str | Sequence[str], **options: Unpack[Options]) -> list[Sample]:
        """`num_samples` samples for each prompt, in order."""
        return list(self._job(_as_list(prompts), {**options}))

    def stream(self, prompt: str, **options: Unpack[Options]) -> Iterator[str]:
        """One sample's text, in pieces as it is made."""
        check_text("prompt", prompt)
        job = self._job([prompt], {**options})
        if job.total > 1:
            raise ValueError("stream makes one sample: use generate for `num_samples`")
        return _pieces(job)

    def score(
        self, prompts: str | Sequence[str], continuations: str | Sequence[str | None] | None = None
    ) -> list[Score]:
        """Log-probabilities of each continuation after its prompt, or else of the prompt itself."""
        return list(
            Scoring(self.decoder, self.tokenizer, _as_list(prompts), _as_list(continuations))
        )

    def _job(self, prompts: Sequence[str], options: dict[str, Any]) -> Job:
        known = Options.__annotations__.keys()
        if unknown := options.keys() - known:
            raise TypeError(f"unknown keyword {min(unknown)!r}: choose from {', '.join(known)}")
        temperature, top_k = options.pop("temperature", 0.8), options.pop("top_k", 200)
        sampling = Sampling(temperature, top_k, options.pop("top_p", None))
        return Job(self.decoder, self.tokenizer, prompts, Request(sampling=sampling, **options))


def _as_list(texts: Any) -> Any:
    return [texts] if isinstance(texts, str) else texts


def _pieces(job: Job) -> Iterator[str]:
    stream = None
    for (sample,) in job.growing():
        stream = stream or TextStream(sample, job.request)
        if piece := stream.read():
            yield piece
