"""Our engines and their peers behind one interface, for the benchmark."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from nanogpt_inference.api import LanguageModel
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.checks import Unavailable
from nanogpt_inference.common import device_of, dtype_of
from nanogpt_inference.engines.choice import LoadOptions, for_machine, table
from nanogpt_inference.fork import Fork
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import ATTENTION, GPT, Decoder, Engine, Sampling

# (prompts (B, T), n, sampling, a function to call once the first token is made) -> n tokens a row
Runner = Callable[[Tensor, int, Sampling, Callable[[], Any]], list[list[int]]]
PEERS = ("compiled", "transformers", "transformers_static")


def make_runner(
    name: str, model: GPT, tokenizer: Tokenizer, dtype: str, rows: int, length: int
) -> Runner:
    if name in PEERS:
        torch.compiler.reset()  # so that each row compiles for its own shape, as a user's run does
        if dtype == "int8":
            raise Unavailable(f"{name} cannot run int8, as only fused can")
    is_fork = isinstance(model, Fork)
    if name.startswith("transformers"):
        if is_fork:
            raise Unavailable(f"{name} runs only plain GPT-2")
        return _transformers(model, length if name == "transformers_static" else None)
    if name == "compiled":
        options = LoadOptions(dtype, "traced" if is_fork else "cuda_graphs", compile=True)
        return _package(LanguageModel(model, tokenizer, options))
    if name in table() and not is_fork:
        engine: Any = for_machine(model, LoadOptions(dtype, name)).engine
        return _lesson(model, engine, rows, length)
    return _package(LanguageModel(model, tokenizer, LoadOptions(dtype, name)))


def _lesson(model: GPT, engine: Engine, rows: int, length: int) -> Runner:
    """model.py's loop. One `Decoder` serves every run, and so do its graphs."""
    decoder = Decoder(model, engine, rows, length)

    def run(prompts: Tensor, n: int, sampling: Sampling, first_token: Callable[[], Any]) -> list:
        chunks = decoder.loop(prompts, n, sampling)
        first = next(chunks)
        first_token()
        return torch.cat([first, *chunks], dim=1).tolist()

    return run


def _package(gpt: LanguageModel) -> Runner:
    """What `gpt.generate` and sample.py run, from the checks to the finished samples."""

    def run(prompts: Tensor, n: int, sampling: Sampling, first_token: Callable[[], Any]) -> list:
        request = Request(1, n, sampling, stop_at_eot=False, batch_size=len(prompts))
        job = Job(gpt, prompts, request)
        batches = job.batches(range(job.total))
        first = next(batches)  # which follows the first step
        first_token()
        return [sample.tokens for batch in (first, *batches) for sample in batch]

    return run


def as_transformers(model: GPT) -> Any:
    """A GPT2LMHeadModel with a copy of this model's weights, less the vocabulary's padding."""
    from transformers import GPT2Config, GPT2LMHeadModel

    c = model.config
    config = GPT2Config(
        vocab_size=c.unpadded_vocab_size,
        n_positions=c.block_size,
        n_embd=c.n_embd,
        n_layer=c.n_layer,
        n_head=c.n_head,
        n_inner=c.n_inner,
        layer_norm_epsilon=c.eps,
        activation_function="gelu_new" if c.gelu == "tanh" else "gelu",
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.device("meta"):
        peer = GPT2LMHeadModel(config)
    ours = model.state_dict()
    weights = {}
    for name, wanted in peer.named_parameters():
        found = ours.get(name, torch.zeros(wanted.shape))  # our model may have no biases
        found = found.T if ".c_" in name and found.dim() == 2 else found[: len(wanted)]
        found = found.to(device_of(model), dtype_of(model))
        weights[name] = found.clone(memory_format=torch.contiguous_format)
    peer.load_state_dict(weights, strict=False, assign=True)
    peer.lm_head.weight = peer.transformer.wte.weight
    return peer.eval()


def _transformers(model: GPT, static_length: int | None) -> Runner:
    """Its own `generate`. Given a static cache on a GPU, that compiles the step and uses graphs."""
    from transformers import StaticCache

    device = device_of(model)
    if static_length and device.type != "cuda":
        raise Unavailable("transformers_static needs a CUDA GPU")
    peer = as_transformers(model)
    cache = StaticCache(peer.config, max_cache_len=static_length) if static_length else None
    cache_keyword = "cache" if "cache" in signature(peer.forward).parameters else "past_key_values"

    def run(prompts: Tensor, n: int, sampling: Sampling, first_token: Callable[[], Any]) -> list:
        def after_token(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            if ids.size(1) == prompts.size(1) + 1:
                ids[:, -1].cpu()
                first_token()
            return never

        never = torch.zeros(len(prompts), dtype=torch.bool, device=device)
        options: dict[str, Any] = {
            "do_sample": not sampling.greedy,
            "stopping_criteria": [after_token],
        }
        if not sampling.greedy:
            options |= {"top_k": sampling.top_k or 0, "top_p": sampling.top_p or 1.0}
        if cache is not None:
            cache.reset()
            options[cache_keyword] = cache
        ids = prompts.to(device)
        with sdpa_kernel(ATTENTION):  # spare it cuDNN's planning, as we do ourselves
            out = peer.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=n, **options
            )
        return out[:, prompts.size(1) :].tolist()

    return run
