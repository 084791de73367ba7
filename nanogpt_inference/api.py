"""The front door: `load`, and what it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor, nn

from nanogpt_inference import engines
from nanogpt_inference.backends.quantization import int8_of, update_twin
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.outputs import Sample, TextStream
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.runner import drop_cached_tokens
from nanogpt_inference.loading import checkpoint, half, live
from nanogpt_inference.loading.texts import Text, is_list, is_tokenised, one_text, without_padding
from nanogpt_inference.model import Decoder, Sampling
from nanogpt_inference.scoring.scoring import Score, Scoring
from nanogpt_inference.terminal.progress import results_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["LanguageModel", "Sample", "Score", "load"]

Path = str | os.PathLike[str]
Processor = Callable[[Tensor, Tensor], Tensor]  # (input_ids, scores) -> scores


class Options(TypedDict, total=False):
    """sample.py's flags, and two more. The defaults are one sample, and a new seed each time."""

    num_samples: int
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    repetition_penalty: float
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str]
    stop_at_eot: bool
    window: int | None
    stride: int
    batch_size: int | None
    seed: int | None
    logprobs: bool
    top_logprobs: int
    stop_token_ids: Sequence[int] | None
    include_stop: bool
    logits_processor: Processor | Sequence[Processor] | None
    cache_prompt: bool


def load(
    name: Path | nn.Module = "gpt2",
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    engine: str = "auto",
    tokenizer: Path | None = None,
    draft: Path | nn.Module | None = None,
) -> LanguageModel:
    """A GPT-2 by its hub name, any folder or file that sample.py takes, or a copy of a live model.

    `tokenizer` is a folder, a meta.pkl or a hub name, in place of the one that the model has.
    `draft` is a smaller model with the same token ids, for speculative decoding.
    """
    dtype = str(dtype).removeprefix("torch.")
    return LanguageModel(name, str(device), dtype, engine, tokenizer, draft)


class LanguageModel:
    """A model with its tokenizer and engine. It keeps its cache and graphs between calls."""

    _draft: Decoder | None = None

    def __init__(
        self,
        name: Path | nn.Module,
        device: str,
        dtype: str,
        engine: str,
        tokenizer: Path | None = None,
        draft: Path | nn.Module | None = None,
    ) -> None:
        self.name = type(live.unwrapped(name)).__name__ if isinstance(name, nn.Module) else name
        self.model, self.tokenizer = checkpoint.load(name, None, device, dtype, tokenizer)
        self._chosen, parts = engines.choose(engine, self.model)
        self._dtype = dtype
        if dtype == "auto":
            half.use_half_weights(self.model, store=self._chosen == "fused")
        self.decoder = Decoder(self.model, parts)
        if draft is not None:
            self._draft = engines.load_draft(draft, self.model, self.tokenizer, parts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _chosen=state.get("_chosen") or state["engine"])  # as in 0.3.0

    @property
    def engine(self) -> str:
        """The name of the engine that ran last."""
        return engines.name_of(self.decoder.engine, self._chosen)

    def __repr__(self) -> str:
        device = str(self.decoder.device)
        return f"LanguageModel({str(self.name)!r}, device={device!r}, engine={self.engine!r})"

    def update(self, model: nn.Module | Mapping[str, Tensor]) -> None:
        """Take new weights from a model or a state dict, in place: the graphs stay."""
        with self.decoder.lock:
            if int8_of(self.model):
                self.decoder.check_model()  # which refuses one that is no longer plain
            if not (isinstance(model, nn.Module) and live.unwrapped(model) is self.model):
                live.update(self.model, model)
                if self._dtype == "auto":
                    half.use_half_weights(self.model, store=False)
            elif int8_of(self.model):
                update_twin(self.model, round_model=True)
            drop_cached_tokens(self.decoder)

    def generate(
        self, prompts: Text | Sequence[Text], *, progress: bool = True, **options: Unpack[Options]
    ) -> list[Sample]:
        """`num_samples` samples for each prompt, in order."""
        job = self._job(_as_list(prompts), {**options})
        return list(results_of(job, progress))

    def iterate(
        self, prompts: Text | Sequence[Text], *, progress: bool = False, **options: Unpack[Options]
    ) -> Iterator[Sample]:
        """The samples of `generate`, each as soon as it and those before it have ended."""
        job = self._job(_as_list(prompts), {**options})
        job.plan()  # so that a refusal comes now, and not with the first sample
        return results_of(job, progress)

    def stream(self, prompt: Text, **options: Unpack[Options]) -> Iterator[str]:
        """One sample's text, in pieces as it is made."""
        if one_text(prompt) is None:
            kind = type(prompt).__name__
            raise ValueError(f"stream's prompt must be a string or one text's ids, not this {kind}")
        self.tokenizer.encode("")  # which fails if there is no tokenizer
        job = self._job([prompt], {**options})
        job.plan()  # so that a refusal comes now, and not with the first piece
        if job.total > 1:
            raise ValueError("stream makes one sample: use generate for `num_samples`")
        return _pieces(job)

    def score(
        self,
        prompts: Text | Sequence[Text],
        continuations: Text | Sequence[Text | Sequence[Text] | None] | None = None,
        *,
        window: int | None = None,
        overlap: int | None = None,
        top_logprobs: int = 0,
        words: bool = False,
        bos: bool = False,
        entropy: bool = False,
        delimiter: str = "",
        progress: bool = True,
    ) -> list[Score]:
        """Log-probabilities of each continuation after its prompt, or else of the prompt itself.

        A list in the place of one continuation holds choices, and each of those gets a score.
        """
        scoring = Scoring(
            self.decoder,
            self.tokenizer,
            _as_list(prompts),
            _for_each_prompt(continuations, one_prompt=one_text(prompts) is not None),
            window=window,
            overlap=overlap,
            top_logprobs=top_logprobs,
            words=words,
            bos=bos,
            entropy=entropy,
            delimiter=delimiter,
        )
        return list(results_of(scoring, progress))

    def _job(self, prompts: Any, options: dict[str, Any]) -> Job:
        known = Options.__annotations__.keys()
        if unknown := options.keys() - known:
            raise TypeError(f"unknown keyword {min(unknown)!r}: choose from {', '.join(known)}")
        sampling = Sampling(
            options.pop("temperature", 0.8), options.pop("top_k", 200), options.pop("top_p", None)
        )
        request = Request(sampling=sampling, **options)
        return Job(self.decoder, self.tokenizer, prompts, request, plan=False, draft=self._draft)


def _as_list(texts: Any) -> Any:
    text = one_text(texts)
    return texts if text is None else [text]


def _for_each_prompt(continuations: Any, one_prompt: bool) -> Any:
    """After one prompt, several continuations are its choices, and an empty list has no tokens."""
    endings = _as_list(continuations)
    if is_tokenised(endings):
        endings = without_padding(endings)
    return [endings] if one_prompt and is_list(endings) and len(endings) != 1 else endings


def _pieces(job: Job) -> Iterator[str]:
    stream = None
    for (sample,) in job.growing():
        stream = stream or TextStream(sample, job.request)
        if piece := stream.read():
            yield piece
