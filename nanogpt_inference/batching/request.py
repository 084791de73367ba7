"""What is asked of each prompt."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nanogpt_inference.checks import (
    MAX_TOP_LOGPROBS,
    check,
    check_switches,
    check_text,
    checked_sampling,
)
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Sampling

MAX_NEW_TOKENS = 1_000_000
MAX_BATCH_SIZE = 16_384


@dataclass(frozen=True)
class Request:
    """The settings for a job's prompts, like vLLM's SamplingParams.

    `sample.py --help` explains the fields, and docs/reference.md the last two.
    """

    num_samples: int = 1
    max_new_tokens: int = 500
    sampling: Sampling = field(default_factory=Sampling)
    stop: str | Sequence[str] = ""
    stop_at_eot: bool = True
    stride: int = 1
    batch_size: int | None = None
    seed: int | None = None  # None: drawn from torch's generator when the job starts
    repetition_penalty: float = 1.0
    logprobs: bool = False
    window: int | None = None  # None: the model's block_size
    top_logprobs: int = 0
    logit_bias: Any = None  # a mapping from ids to biases, which is kept as sorted pairs
    stop_token_ids: Sequence[int] = ()
    include_stop: bool = False
    logits_processor: Any = ()  # a function (input_ids, scores) -> scores, or several
    cache_prompt: bool = False

    def __post_init__(self) -> None:
        check("num_samples", self.num_samples, 1)
        check("max_new_tokens", self.max_new_tokens, 0, MAX_NEW_TOKENS)
        check("stride", self.stride, 1)
        if self.batch_size is not None:
            check("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        if self.seed is not None:
            check("seed", self.seed, -(2**63), 2**63 - 1)
        check("repetition_penalty", self.repetition_penalty, 1e-6, 1e6, whole=False)
        check_switches(self)
        if isinstance(self.stop, list):  # so that a request can be hashed
            object.__setattr__(self, "stop", tuple(self.stop))
        for stop in self._stop_strings():
            check_text("`stop`", stop)
        check("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        object.__setattr__(self, "logit_bias", _as_sorted_pairs(self.logit_bias))
        object.__setattr__(self, "stop_token_ids", _as_ids(self.stop_token_ids))
        object.__setattr__(self, "logits_processor", _as_functions(self.logits_processor))

    def end_tokens(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        return (*(tokenizer.ends if self.stop_at_eot else ()), *self.stop_token_ids)

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    def _stop_strings(self) -> tuple:
        return self.stop if isinstance(self.stop, tuple) else (self.stop,)

    @cached_property
    def stops(self) -> tuple[bytes, ...]:
        return tuple(stop.encode() for stop in self._stop_strings() if stop)


def request_for(
    temperature: float = 0.8, top_k: int | None = 200, top_p: float | None = None, **others: Any
) -> Request:
    """From the keywords of `generate`."""
    return Request(sampling=checked_sampling(temperature, top_k, top_p), **others)


def _as_sorted_pairs(logit_bias: Any) -> tuple[tuple[int, float], ...]:
    if logit_bias is None:
        return ()
    if not isinstance(logit_bias, Mapping | tuple):
        raise ValueError(f"`logit_bias` must map token ids to numbers, not {logit_bias!r}")
    pairs = []
    for token, bias in dict(logit_bias).items():
        check("a token id in `logit_bias`", token, 0)
        check("a bias in `logit_bias`", bias, -math.inf, 1e30, whole=False)
        pairs.append((int(token), float(bias)))
    return tuple(sorted(pairs))


def _as_ids(ids: Any) -> tuple[int, ...]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    given = ids if isinstance(ids, Iterable) else () if ids is None else [ids]
    return tuple(sorted({int(check("an id in `stop_token_ids`", token, 0)) for token in given}))


def _as_functions(processor: Any) -> tuple[Callable, ...]:
    if processor is None:
        return ()
    functions = tuple(processor) if isinstance(processor, list | tuple) else (processor,)
    if not all(map(callable, functions)):
        expected = "a function (input_ids, scores) -> scores, or a list of them"
        raise ValueError(f"`logits_processor` must be {expected}, not {processor!r}")
    return functions
