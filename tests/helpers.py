import json
import math
import os
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nanogpt_inference import LanguageModel
from nanogpt_inference.backends.cpu import CpuBackend
from nanogpt_inference.backends.rows import Rows, values_of
from nanogpt_inference.backends.sampling import draw_by_key
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.checks import Unavailable
from nanogpt_inference.engines import choice
from nanogpt_inference.loading.hub import pretrained_file
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import GPT, Decoder, Engine, GPTConfig, Sampling

ROOT = Path(__file__).parent.parent
GPT2 = os.environ.get("NANOGPT_TEST_GPT2", "gpt2")  # a folder, on a machine without the hub
CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
ALPHABET = "\n abcdefghijklmnopqrstuvwxyzNE=123.,é你好🙂"
SEPARATOR = "\n---------------\n"
GREEDY = Sampling(0)
NUMBERS = Tokenizer(
    lambda text: list(map(int, text.split())), [b"%d " % i for i in range(65)], eot=64
)

needs_gpu = pytest.mark.skipif(not CUDA, reason="needs a CUDA GPU")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
LESSON = ["baseline", "kv_cache", "sampling", "cuda_graphs"]
# Without a GPU, its fused engine runs in Triton's interpreter, and "fused_cpu" is the C kernel.
INTERPRETED = pytest.param("fused", marks=[needs_triton, pytest.mark.slow])
KERNELS = ["fused"] if CUDA else [INTERPRETED, "fused_cpu"]
ENGINES = [*LESSON, *KERNELS]
# Those with a cache, but for the GPU's fused engine where it would be slow, in the interpreter.
FUSED = "fused" if CUDA else "fused_cpu"
CACHED = ["kv_cache", "sampling", "cuda_graphs", FUSED]


def tiny_model(seed=0, device=DEVICE, dtype=torch.float32, **config):
    """Weights far from their initial values, so that every position, bias and gain shows."""
    torch.manual_seed(seed)
    sizes = {"block_size": 24, "vocab_size": 65, "n_layer": 2, "n_head": 2, "n_embd": 64}
    model = GPT(GPTConfig(**sizes | config))
    for name, p in model.named_parameters():
        is_gain = "ln_" in name and name.endswith("weight")
        p.data.normal_(float(is_gain), 2 * p.size(-1) ** -0.5 if p.dim() == 2 else 0.2)
    return model.to(device, dtype).eval()


def random_model(pick, seed):
    """Of sizes that `pick` draws."""
    heads, block, vocab = pick.randint(1, 3), pick.randint(2, 14), pick.choice([11, 40, 65])
    return tiny_model(
        seed,
        block_size=block,
        vocab_size=vocab,
        n_layer=pick.randint(1, 2),
        n_head=heads,
        n_embd=heads * pick.choice([8, 20, 32] if CUDA else [4, 6]),
        bias=pick.random() < 0.5,
        gelu=pick.choice(["exact", "tanh"]),
    )


class OnStandIns(LanguageModel):
    """Runs a GPU's engine without one: on stand-ins, or in Triton's interpreter."""

    def follow_model(self, *args, **kwargs):
        def fused_backend(model):
            from nanogpt_inference.backends.gpu import GpuBackend

            return GpuBackend

        with mock.patch.multiple(choice, obstacle=lambda *_: None, fused_backend=fused_backend):
            super().follow_model(*args, **kwargs)


def owner(name, model, tokenizer=None, dtype="float32"):
    """A `LanguageModel` of this very model. Without a GPU, `cuda_graphs` samples by sorting."""
    pieces = [b"%d " % i for i in range(max(65, model.config.vocab_size))]
    tokenizer = tokenizer or replace(NUMBERS, pieces=pieces)
    wish = "fused" if name == "fused_cpu" else name
    if name == "cuda_graphs" and not CUDA:
        wish = Engine(cache=True, graphs=True)
    needs_a_gpu = name in ("sampling", "fused") or getattr(wish, "graphs", False)
    kind = OnStandIns if needs_a_gpu and not CUDA else LanguageModel
    gpt = kind(model, tokenizer, choice.LoadOptions(dtype, wish))
    try:
        gpt.follow_model(quietly=True)
    except Unavailable as error:
        pytest.skip(str(error))
    return gpt


def lesson_engine(name, model):
    """One of sample.py's, for model.py's own loop."""
    return owner(name, model).backend.engine


def graphs_of(gpt):
    return {} if isinstance(gpt.backend, CpuBackend) else gpt.backend.graphs.captured


def collect(gpt, prompts, n, sampling=GREEDY, **options):
    """The `n` tokens that follow each prompt. The seed comes from torch."""
    request = Request(1, n, sampling, stop_at_eot=False, **options)
    return [sample.tokens for sample in Job(gpt, prompts, request)]


class Passes(TorchFunctionMode):
    """Notes the shape of the ids in each pass of torch's code. A hook would change the engine."""

    def __init__(self, model):
        super().__init__()
        self.wte = model.transformer.wte
        self.shapes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.embedding and args[1] is self.wte.weight:
            self.shapes.append(tuple(args[0].shape))
        return function(*args, **kwargs or {})

    @property
    def tokens(self):
        return [math.prod(shape) for shape in self.shapes]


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


@torch.no_grad()
def own_logprobs(model, ids):
    """Of each token but the first, by one call of the model's `forward`."""
    idx = torch.tensor([ids], device=DEVICE)
    logits = model(idx, idx)[0][0, :-1].float()
    return logits.log_softmax(1).gather(1, idx[0, 1:, None])[:, 0].tolist()


def with_logits(gpt, prompts, n, sampling, rows, **options):
    """The tokens of a run, and for its first `rows` rows the logits (rows, n, V) behind them.

    Unless an option looks at the logits, each token's may all be shifted alike.
    """
    backend, V = gpt.backend, gpt.model.config.unpadded_vocab_size
    log = torch.zeros(rows, n + 1, V, device=backend.device)
    index, sample = torch.arange(rows, device=backend.device), backend.sample

    def recording(logits, batch):
        log[index[: len(logits)], n - batch.left[:rows]] = logits[:rows, :V].float()
        sample(logits, batch)

    with mock.patch.object(backend, "sample", recording):
        backend.use_caches(gpt.runner.caches if gpt.runner else [])  # which drops its graphs
        made = collect(gpt, prompts, n, sampling, batch_size=len(prompts), **options)
    return made, log[:, :n]


def centred(logits):
    return logits - logits.mean(-1, keepdim=True)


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
    net.wte.weight.data.copy_(F.layer_norm(net.wte.weight.data, [model.config.n_embd]))
    net.wpe.weight.data[: len(script)] = 100 * net.wte.weight.data[script]
    return model


def scripted_checkpoint(out_dir, text):
    saved = torch.load(out_dir / "ckpt.pt")
    model = say(tiny_model(device="cpu", **saved["model_args"]), [ALPHABET.index(c) for c in text])
    torch.save(saved | {"model": model.state_dict()}, out_dir / "ckpt.pt")


def spelled(prompts):
    return [NUMBERS.decode(prompt) for prompt in prompts]


def alone(job, number):
    """(tokens, data, finish_reason) of a job's sample, made by model.py's loop with the same key.

    It ends the sample by the definition, a token at a time, and shares nothing with the job's way.
    """
    sequence, pieces = job._sequence(number), job.tokenizer.pieces
    request, idx = sequence.request, torch.tensor([sequence.ids], device=DEVICE)
    sampler = keyed(job.gpt.backend, sequence.key - idx.size(1))
    plain = Decoder(job.gpt.model, Engine(True, sampler), 1, idx.size(1) + request.max_new_tokens)
    tokens, data = [], b""
    for chunk in plain.loop(idx, request.max_new_tokens, request.sampling, job.request.stride):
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


def assert_as_alone(job):
    samples = list(job)
    assert [s.place for s in samples] == [job.place_of(number) for number in range(job.total)]
    for number, sample in enumerate(samples):
        assert (sample.tokens, sample.data, sample.finish_reason) == alone(job, number), number


def keyed(backend, key):
    """A sampler for one row, with a job's random numbers: those of `key` + the text's length."""

    def sampler(logits, sampling, batch):
        if sampling.greedy:
            return logits.argmax(1)
        if isinstance(backend, CpuBackend) or not backend.is_fused:
            p = exact(logits[0], sampling)[None]
            return draw_by_key(p.log().float(), key + batch.length)
        rows = rows_for(1, sampling, key + batch.length)  # the GPU's kernel has its own generator
        backend.sample(logits, rows)
        return rows.made[:, 0]

    return sampler


def rows_for(size, sampling, key, device=DEVICE):
    """Rows that are ready for a back end's `sample`."""
    rows = Rows(size, 64, torch.device(device))
    rows.temperature[:], rows.top_k[:], rows.top_p[:] = values_of(sampling)
    rows.key[:], rows.left[:], rows.end[:] = key, 32, -1
    rows.samplings = (sampling,)
    return rows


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
