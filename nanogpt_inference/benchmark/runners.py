"""Our engines and their peers behind one interface, for the benchmark."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from nanogpt_inference import engines
from nanogpt_inference.backends.quantization import int8_of
from nanogpt_inference.model import ATTENTION, GPT, Decoder, Sampling, device_of, dtype_of

# (prompts (B, T), n, sampling, a function to call once the first token is made) -> tokens (B, n)
Runner = Callable[[Tensor, int, Sampling, Callable[[], Any]], Tensor]
PEERS = ("compiled", "transformers", "transformers_static")


def make_runner(name: str, model: GPT, rows: int, length: int) -> Runner:
    if name in PEERS:
        torch.compiler.reset()  # so that each row compiles for its own shape, as a user's run does
        if int8_of(model):
            raise engines.Unavailable(f"{name} cannot run int8, as only fused can")
    if name.startswith("transformers"):
        return _transformers(model, length if name == "transformers_static" else None)
    compiled = name == "compiled"
    decoder = Decoder(
        model, engines.choose("cuda_graphs" if compiled else name, model, compiled)[1]
    )
    decoder.reserve(rows, length)

    def run(prompts: Tensor, n: int, sampling: Sampling, first_token: Callable[[], Any]) -> Tensor:
        chunks = decoder.stream(prompts.tolist(), n, sampling)
        first = next(chunks)
        first_token()
        return torch.cat([first, *chunks], dim=1)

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
        raise engines.Unavailable("transformers_static needs a CUDA GPU")
    peer = as_transformers(model)
    cache = StaticCache(peer.config, max_cache_len=static_length) if static_length else None
    cache_keyword = "cache" if "cache" in signature(peer.forward).parameters else "past_key_values"

    def run(prompts: Tensor, n: int, sampling: Sampling, first_token: Callable[[], Any]) -> Tensor:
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
        with sdpa_kernel(
            ATTENTION
        ):  # spare it cuDNN's planning at every length, as we do ourselves
            out = peer.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=n, **options
            )
        return out[:, prompts.size(1) :].cpu()

    return run
