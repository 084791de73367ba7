import json
import math
import os
import shutil
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from model import GPT, Decoder, Engine, GPTConfig, Sampling, sample_by_sorting
from nanogpt_inference import engines
from nanogpt_inference.backends import cpu
from nanogpt_inference.backends.sampling import draw_by_key
from nanogpt_inference.loading.hub import pretrained_file
from nanogpt_inference.loading.tokenizer import Tokenizer

ROOT = Path(__file__).parent.parent
GPT2 = os.environ.get("NANOGPT_TEST_GPT2", "gpt2")  # a folder, on a machine without the hub
CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
ALPHABET = "\n abcdefghijklmnopqrstuvwxyzNE=123.,é你好🙂"
GREEDY = Sampling(0)
NUMBERS = Tokenizer(
    lambda text: list(map(int, text.split())), [b"%d " % i for i in range(65)], eot=64
)

needs_gpu = pytest.mark.skipif(not CUDA, reason="needs a CUDA GPU")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
ENGINES = [
    "baseline",
    "kv_cache",
    "sampling",
    "cuda_graphs",
    pytest.param("fused", marks=needs_triton),
] + ["fused_cpu"] * (not CUDA)
# Those with a cache, but for the GPU's fused engine where it would be slow, in the interpreter.
CACHED = ["kv_cache", "sampling", "cuda_graphs", "fused" if CUDA else "fused_cpu"]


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
    """Without a GPU, the fused kernels run in Triton's interpreter, and so without graphs.

    `sampling` and `cuda_graphs` then run on stand-ins, the latter with sorting.
    """
    if name == "sampling" and not CUDA:
        return engines.table()[name]()
    if name == "cuda_graphs" and not CUDA:
        return Engine(cache=True, graphs=True)
    if name == "fused" and not CUDA:
        return replace(engines.table()[name](), graphs=False)
    try:
        return engines.choose(name.removesuffix("_cpu"), model)[1]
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
    log = model.transformer.wpe.weight.new_zeros(rows, n, model.config.vocab_size)
    lengths = torch.tensor([len(p) for p in prompts[:rows]], device=log.device)
    index = torch.arange(rows, device=log.device)

    def recording(logits, sampling, batch):
        log[index, batch.length[:rows] - lengths] = logits[:rows]
        engine.sampler(logits, sampling, batch)

    return collect(Decoder(model, replace(engine, sampler=recording)), prompts, n, sampling), log


def copy_gpt2_vocabulary(folder):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(pretrained_file(GPT2, name), folder)


def records(out):
    return [json.loads(line) for line in out.splitlines()]


def say(model, script):
    """Make a model follow position t with script[t], whatever came before."""
    net = model.transformer
    for name, p in model.named_parameters():
        if "c_proj" in name or "ln_f" in name:
            p.data.fill_(name == "transformer.ln_f.weight")
    net.wte.weight.data.copy_(
        torch.nn.functional.layer_norm(net.wte.weight.data, [model.config.n_embd])
    )
    net.wpe.weight.data[: len(script)] = 100 * net.wte.weight.data[script]
    return model


def scripted_checkpoint(out_dir, text):
    saved = torch.load(out_dir / "ckpt.pt")
    model = say(tiny_model(device="cpu", **saved["model_args"]), [ALPHABET.index(c) for c in text])
    torch.save(saved | {"model": model.state_dict()}, out_dir / "ckpt.pt")


def spelled(prompts):
    return [NUMBERS.decode(prompt) for prompt in prompts]


def alone(plain, job, number):
    """(tokens, data, finish_reason) of a job's sample, made by the plain loop with the same key.

    It ends the sample by the definition, a token at a time, and shares nothing with the job's way.
    """
    sequence, e, pieces = job._sequence(number), job.decoder.engine, job.tokenizer.pieces
    request, plain.engine = sequence.request, replace(e, sampler=keyed(e.sampler))
    KEY.fill_(sequence.key - len(sequence.ids))  # both loops add the text's length to it
    tokens, data = [], b""
    for chunk in plain.stream(
        [sequence.ids], request.max_new_tokens, request.sampling, job.request.stride
    ):
        for token in chunk[0].tolist():
            if request.stop_at_eot and token == job.tokenizer.eot:
                return tokens, data, "stop"
            tokens.append(token)
            for byte in pieces[token]:
                data += bytes([byte])
                if found := [stop for stop in request.stops if data.endswith(stop)]:
                    data = data[: -max(map(len, found))]
                    starts = [len(job.tokenizer.to_bytes(tokens[:i])) for i in range(len(tokens))]
                    return tokens[: sum(start < len(data) for start in starts)], data, "stop"
    return tokens, data, "length"


def assert_as_alone(job, name):
    samples, plain = list(job), Decoder(job.decoder.model, job.decoder.engine)
    assert [(s.prompt_index, s.sample_index) for s in samples] == [
        divmod(number, job.request.num_samples) for number in range(job.total)
    ]
    for number, sample in enumerate(samples):
        assert (sample.tokens, sample.data, sample.finish_reason) == alone(plain, job, number), (
            name,
            number,
        )


KEY = torch.zeros(1, dtype=torch.long, device=DEVICE)


@cache
def keyed(sampler):
    def with_key(logits, sampling, batch):
        if sampler in (sample_by_sorting, cpu.sample) and not sampling.greedy:
            p = exact(logits[0], sampling)[None]
            return batch.append(draw_by_key(p.log().float(), KEY + batch.length), logits)
        batch.seed.copy_(KEY)
        return sampler(logits, sampling, batch)

    return with_key


def exact(logits, sampling):
    """The definition, in float64: a token stays if fewer than k, weighing under p, are likelier."""
    x = logits.double()
    likelier = (x[None, :] > x[:, None]).double()
    p = (x / sampling.temperature).softmax(0) * (likelier.sum(1) < (sampling.top_k or math.inf))
    p = p * (
        likelier @ p / p.sum()
        < (math.inf if sampling.top_p is None else max(sampling.top_p, 1e-30))
    )
    return p / p.sum()


def assert_fits(tokens, p):
    """Pearson's test, with neighbours pooled to 10 expected draws. False alarms: 1 in 10^5."""
    counts = torch.bincount(torch.tensor(tokens).flatten(), minlength=len(p)).double()
    assert counts[p == 0].sum() == 0
    cells = [[0.0, 0.0]]
    for i in p.argsort(descending=True)[: (p > 0).sum()].tolist():
        if cells[-1][1] >= 10:
            cells.append([0.0, 0.0])
        cells[-1][0] += counts[i]
        cells[-1][1] += p[i] * counts.sum()
    statistic = sum((seen - expected) ** 2 / max(expected, 10) for seen, expected in cells)
    assert (
        torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2).double(), statistic / 2) > 1e-5
    )


def assert_refused(result, *words):
    status, out, err = result
    assert (status, out, len(err)) == (2, "", 1), result
    assert all(word in err[0] for word in words), err
