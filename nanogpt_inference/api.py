"""The front door: `load`, and the `LanguageModel` that it returns."""

from __future__ import annotations

import operator
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor, nn

from nanogpt_inference.backends.interface import Backend
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.outputs import Sample, TextStream
from nanogpt_inference.batching.plan import Capacity
from nanogpt_inference.batching.request import request_for
from nanogpt_inference.batching.runner import ModelRunner
from nanogpt_inference.checks import Unavailable
from nanogpt_inference.common import device_of
from nanogpt_inference.engines.choice import Choice, LoadOptions, backend_for
from nanogpt_inference.engines.tracker import Tracker
from nanogpt_inference.fork import Fork
from nanogpt_inference.loading import checkpoint, half, live
from nanogpt_inference.loading.texts import Text, is_list, is_tokenised, one_text, without_padding
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.loading.weights import resize_vocabulary
from nanogpt_inference.model import GPT, Engine
from nanogpt_inference.scoring.scoring import Score, Scoring
from nanogpt_inference.terminal.progress import batches_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["LanguageModel", "Sample", "Score", "load"]

Path = str | os.PathLike[str]
Processor = Callable[[Tensor, Tensor], Tensor]  # (input_ids, scores) -> scores

_GPU_LOCKS: dict[torch.device, threading.RLock] = {}
IN_A_CALL = "a hook or a `logits_processor` may not generate with, or change, its own model"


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
    engine: str | Engine = "auto",
    tokenizer: Path | None = None,
    draft: Path | nn.Module | None = None,
    compile: bool = False,
    model: Path | None = None,
) -> LanguageModel:
    """A GPT-2 by its hub name, any folder or file that sample.py takes, or a copy of a live model.

    `model` is the file with a fork's code, which is then run. "" means plain GPT-2.
    `tokenizer` is a folder, a meta.pkl or a hub name, in place of the one that the model has.
    `draft` is a smaller model with the same token ids, for speculative decoding.
    """
    dtype = str(dtype).removeprefix("torch.")
    code = "auto" if model is None else str(model)
    loaded = checkpoint.load(name, str(device), dtype, tokenizer, code)
    gpt = LanguageModel(loaded.model, loaded.tokenizer, LoadOptions(dtype, engine, compile))
    gpt.store_weights()
    gpt.name = type(live.unwrapped(name)).__name__ if isinstance(name, nn.Module) else str(name)
    gpt.val_loss = loaded.val_loss
    gpt.follow_model(quietly=True)
    if draft is not None:
        gpt.draft = _load_draft(draft, gpt, "auto" if code else "")
    return gpt


def _load_draft(name: Path | nn.Module, target: LanguageModel, model: str) -> LanguageModel:
    """A model that guesses the target's tokens. It is in int8: its errors cost only speed."""
    if not target.backend.is_fused:
        raise Unavailable("`draft` needs the fused engine, and plain GPT-2: leave it out")
    try:
        draft = load(name, device=target.backend.device, dtype="int8", model=model)
    except ValueError as error:
        raise ValueError(f"`draft`: {error}") from error
    ours, its = target.tokenizer.pieces, draft.tokenizer.pieces
    V, its_V = (gpt.net.config.unpadded_vocab_size for gpt in (target, draft))
    has_text, common = any(ours) and any(its), min(V, its_V)
    if ours[:common] != its[:common] if has_text else V != its_V:
        raise ValueError("`draft` has other token ids than the model: give one with its tokenizer")
    if V != its_V:  # one has added tokens, such as for padding
        resize_vocabulary(draft.net, V)
        draft.tokenizer = target.tokenizer
        draft.follow_model()
    return draft


class LanguageModel:
    """The one owner of a model and its tokenizer, and of all that runs them.

    The back end has the graphs, and the runner has the KV cache. Both last from call to call, for
    as long as they suit the model. So each call begins with `follow_model`.
    """

    backend: Backend

    def __init__(self, net: GPT | Fork, tokenizer: Tokenizer, options: LoadOptions) -> None:
        self.net: Any = net  # what the package runs: `model` itself, or a `Fork` around it
        self.tokenizer = tokenizer
        self.options = options
        self.name = "GPT"
        self.val_loss: float | None = None  # that training recorded
        self.draft: LanguageModel | None = None
        self.engine = "none yet"  # the name of the one that ran last

        self.runner: ModelRunner | None = None
        self._tracker = Tracker(options)
        self._choice: Choice | None = None  # that the back end was made for
        self._last_notice = ""
        self._own_lock = threading.RLock()
        self._is_running = False

    @property
    def model(self) -> Any:
        """The torch module: our GPT, or a copy of a fork's."""
        return self.net.module if isinstance(self.net, Fork) else self.net

    @model.setter
    def model(self, module: Any) -> None:
        if isinstance(self.net, Fork):
            self.net.module = module
        else:
            self.net = module

    def __getstate__(self) -> dict[str, Any]:
        """None of the machinery: the next call makes it again."""
        kept = ("tokenizer", "name", "val_loss", "draft", "engine")
        state = {name: getattr(self, name) for name in kept}
        return state | {"model": self.net, "options": self.options._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        net, options = state.pop("model"), LoadOptions(**state.pop("options"))
        vars(self).update(vars(LanguageModel(net, state["tokenizer"], options)), **state)

    def __repr__(self) -> str:
        device = str(device_of(self.model))
        return f"LanguageModel({self.name!r}, device={device!r}, engine={self.engine!r})"

    def generate(
        self, prompts: Text | Sequence[Text], *, progress: bool = True, **options: Unpack[Options]
    ) -> list[Sample]:
        """`num_samples` samples for each prompt, in order."""
        job = self._job(_as_list(prompts), options)
        with self.lock:
            job.plan()
            job.check_room(job.total)
            return list(chain.from_iterable(batches_of(job, progress)))

    def iterate(
        self, prompts: Text | Sequence[Text], *, progress: bool = False, **options: Unpack[Options]
    ) -> Iterator[Sample]:
        """The samples of `generate`, each as soon as it and those before it have ended."""
        job = self._job(_as_list(prompts), options)
        with self.lock:
            job.plan()  # so that a refusal comes now, and not with the first sample
        with_samples = filter(None, batches_of(job, progress))
        return (sample for batch in job.in_turns(with_samples) for sample in batch)

    def stream(self, prompt: Text, **options: Unpack[Options]) -> Iterator[str]:
        """One sample's text, in pieces as it is made."""
        if one_text(prompt) is None:
            kind = type(prompt).__name__
            raise ValueError(f"stream's prompt must be a string or one text's ids, not this {kind}")
        self.tokenizer.encode("")  # which fails if there is no tokenizer
        job = self._job([prompt], options)
        if job.total > 1:
            raise ValueError("stream makes one sample: use generate for `num_samples`")
        with self.lock:
            job.plan()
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
        delimiter: str | None = None,
        progress: bool = True,
    ) -> list[Score]:
        """Log-probabilities of each continuation after its prompt, or else of the prompt itself.

        A list in the place of one continuation holds choices, and each of those gets a score.
        """
        scoring = Scoring(
            self,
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
        with self.lock:
            scoring.plan()
            scoring.check_room(all_at_once=True)
            return list(chain.from_iterable(batches_of(scoring, progress)))

    def update(self, model: nn.Module | Mapping[str, Tensor]) -> None:
        """Take new weights from a model or a state dict, in place: the graphs stay."""
        with self.lock:
            if self._is_running:
                raise ValueError(IN_A_CALL)
            if not (isinstance(model, nn.Module) and live.unwrapped(model) is self.model):
                other = live.update(self.net, model, self.tokenizer.ends)
                if other is not None:
                    self._go_on_with(other)
                elif self.options.dtype == "auto":
                    half.use_half_weights(self.net, store=False)
            self._tracker.invalidate_weights()

    def _go_on_with(self, module: nn.Module) -> None:
        """It computes something else than our model. That must not end a training run."""
        dtype, engine, compile = self.options
        self.net = checkpoint.load(module, str(device_of(self.net)), dtype, self.tokenizer).model
        if isinstance(self.net, Fork):  # so what was asked for GPT-2 may no longer be had
            dtype = "auto" if dtype == "int8" else dtype
            engine = engine if engine in ("baseline", "traced") else "auto"
        self.options = self._tracker.options = LoadOptions(dtype, engine, compile)
        self.store_weights()

    def _job(self, prompts: Any, options: Mapping[str, Any]) -> Job:
        known = Options.__annotations__.keys()
        if unknown := options.keys() - known:
            raise TypeError(f"unknown keyword {min(unknown)!r}: choose from {', '.join(known)}")
        return Job(self, prompts, request_for(**options))

    # ---- For the rest of the package ----

    def store_weights(self) -> None:
        """In float16 on a CPU, unless the options want them as they are."""
        if self.options.dtype in ("auto", "int8") and not self.options.compile:
            half.use_half_weights(self.net)

    @property
    def lock(self) -> threading.RLock:
        """Threads take turns here. A GPU's models share it: a capture needs the GPU to itself."""
        device = device_of(self.net)
        if device.type == "cuda":
            return _GPU_LOCKS.setdefault(device, self._own_lock)
        return self._own_lock

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within this, a user's hook or function may call us. It can score, and nothing else."""
        was_running, self._is_running = self._is_running, True
        try:
            yield
        finally:
            self._is_running = was_running

    @property
    def version(self) -> int:
        """It rises whenever the model is found changed."""
        return self._tracker.version

    @property
    def setup_seconds(self) -> float:
        return self.backend.setup_seconds + (self.draft.setup_seconds if self.draft else 0)

    def follow_model(
        self, length: int = 0, since: int | None = None, quietly: bool = False
    ) -> None:
        """Take the engine for the model as it is now, and drop whatever has gone stale.

        A job gives the `length` of its longest text, and the version that it last ran on.
        """
        if self._is_running:  # so a hook or a `logits_processor` is calling
            wants_to_generate = length > 0
            if wants_to_generate or self._tracker.has_changed(self.net):
                raise ValueError(IN_A_CALL)
            return
        if (theirs := live.with_their_flags(self.net)) is not None:
            self._go_on_with(theirs)
        self._drop_what_is_stale()
        has_changed_code = self._tracker.seen.change is not None or self.options.engine == "traced"
        if has_changed_code and length > 0 and self._tracker.is_untried(self.net, since):
            self._try_the_cache(length)
        choice = self._tracker.choice()
        if choice != self._choice:
            self._use(choice)
        # Whether changed code keeps the cache is known only once it has a job.
        if not (quietly and has_changed_code):
            self._give_notice(choice)

    def _drop_what_is_stale(self) -> None:
        changes = self._tracker.look_at(self.net)
        if changes.moved:
            self._choice = None
        elif changes.edited and self._choice:
            self.backend.follow_weights()
            if self.runner:
                self.runner.drop_cached_tokens()

        runs_on_torch = self._tracker.choice().engine is not None
        if runs_on_torch and (changes.edited or not self._choice):
            half.widen(self.net)
            self._tracker.accept(self.net)

    def _try_the_cache(self, length: int) -> None:
        # Changed code may depend on anything, so nothing that it has cached is kept.
        if self.runner and self._choice and self._choice.trace:
            self.runner.drop_cached_tokens()  # its graphs are as good as its trace
        else:
            self._drop_runner()
        with self.running():
            self._tracker.try_the_cache(self.net, length, self.tokenizer.ends)

    def _give_notice(self, choice: Choice) -> None:
        """Say why no faster engine runs, unless that was the last thing said."""
        is_new = choice.why != self._last_notice
        self._last_notice = choice.why
        if is_new and choice.why:
            warnings.warn(f"using engine {choice.name}: {choice.why}", stacklevel=3)

    def _use(self, choice: Choice) -> None:
        self._drop_runner()
        if self.draft and not choice.engine:
            self.draft.follow_model()
        self.backend = backend_for(choice, self.net, self.options)
        self._choice = choice
        self.engine = choice.name

    def runner_for(self, capacity: Capacity) -> ModelRunner:
        """The present one, if it has this capacity, or else a new one."""
        if self.runner and all(map(operator.ge, self.runner.capacity, capacity)):
            return self.runner
        began_at = time.perf_counter()
        self._drop_runner()
        torch.cuda.empty_cache()  # or small tensors would settle in the old cache, and pin it
        self.runner = ModelRunner(self.net, self.backend, capacity)
        self.backend.use_caches(self.runner.caches)
        self.backend.setup_seconds += time.perf_counter() - began_at
        return self.runner

    def _drop_runner(self) -> None:
        if self.runner:
            self.runner = None
            self.backend.use_caches([])  # its graphs point into the runner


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
    for ended in job.in_turns(job.batches(range(1), is_shown=True)):
        (sample,) = ended or job.running
        stream = stream or TextStream(sample, job.request)
        if piece := stream.read():
            yield piece
