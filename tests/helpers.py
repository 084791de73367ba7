import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from model import GPT, Decoder, GPTConfig, Sampling
from nanogpt_inference import engines

ROOT = Path(__file__).parent.parent
GPT2 = os.environ.get("NANOGPT_TEST_GPT2", "gpt2")  # a folder, on a machine without the hub
CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
ALPHABET = "\n abcdefghijklmnopqrstuvwxyzNE=123.,é你好🙂"
GREEDY = Sampling(0)

needs_gpu = pytest.mark.skipif(not CUDA, reason="needs a CUDA GPU")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
ENGINES = [
    "baseline",
    "kv_cache",
    pytest.param("sampling", marks=needs_gpu),
    pytest.param("cuda_graphs", marks=needs_gpu),
    pytest.param("fused", marks=needs_triton),
]


def tiny_model(seed=0, device=DEVICE, dtype=torch.float32, **config):
    """Weights far from their initial values, so that every position, bias and gain shows."""
    torch.manual_seed(seed)
    sizes = {"block_size": 24, "vocab_size": 65, "n_layer": 2, "n_head": 2, "n_embd": 64}
    model = GPT(GPTConfig(**sizes | config))
    for name, p in model.named_parameters():
        is_gain = "ln_" in name and name.endswith("weight")
        p.data.normal_(float(is_gain), 2 * p.size(-1) ** -0.5 if p.dim() == 2 else 0.2)
    return model.to(device, dtype).eval()


def engine(name, model):
    """Without a GPU, the fused kernels run in Triton's interpreter, and so without graphs."""
    if name == "fused" and not CUDA:
        return replace(engines.ENGINES[name](), graphs=False)
    try:
        return engines.choose(name, model)[1]
    except engines.Unavailable as error:
        pytest.skip(str(error))


def decoder(name, model):
    return Decoder(model, engine(name, model))


def collect(decoder, prompts, n, sampling=GREEDY, stride=1):
    return torch.cat(list(decoder.stream(prompts, n, sampling, stride)), dim=1).tolist()


def random_prompts(lengths, vocab_size=65, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab_size, (n,), generator=generator).tolist() for n in lengths]


@torch.no_grad()
def plain_greedy(model, prompt, n, stride=1):
    """One row and one forward pass a token, sharing nothing with the generation loop."""
    block = model.config.block_size
    window, new = prompt[-block:], []
    for _ in range(n):
        new.append(model(torch.tensor([window], device=DEVICE))[0][0, -1].argmax().item())
        window = [*window, new[-1]]
        if len(window) > block:
            window = window[stride:]
    return new


def with_logits(model, engine, prompts, n, sampling, rows):
    """The tokens of a run, and for its first `rows` rows the logits (rows, n, V) behind them."""
    log = model.lm_head.weight.new_zeros(rows, n, model.config.vocab_size)
    lengths = torch.tensor([len(p) for p in prompts[:rows]], device=log.device)
    index = torch.arange(rows, device=log.device)

    def recording(logits, sampling, batch):
        log[index, batch.length[:rows] - lengths] = logits[:rows]
        engine.sampler(logits, sampling, batch)

    return collect(Decoder(model, replace(engine, sampler=recording)), prompts, n, sampling), log


def assert_refused(result, *words):
    status, out, err = result
    assert (status, out, len(err)) == (2, "", 1), result
    assert all(word in err[0] for word in words), err
