"""GPT-2 with nanoGPT's interface, and the loop that generates from it.

It has three parts: the network, class for class as in nanoGPT; inference, from `Sampling` on; and
reading stored models. Comments mark steps 1, 2 and 4; step 3 is in engines.py and step 5 in
fused.py, so that this file needs only torch.

Shapes: B rows in the batch, T tokens a row, C channels, H heads of size D, S cache slots, V ids.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache as memoize
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

Cache = list[Tensor]  # for each layer, its keys and values: (2, B, H, S, D)


class Slots(NamedTuple):
    """Where a decode step writes to the cache, and what it may read."""

    row: Tensor  # (B,)
    pos: Tensor  # (B,)
    mask: Tensor  # (B, 1, 1, S): 0 up to and including pos, -inf beyond


class LayerNorm(nn.Module):
    def __init__(self, ndim: int, bias: bool, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(ndim))
        self.bias = nn.Parameter(torch.zeros(ndim)) if bias else None
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)


class CausalSelfAttention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.c_attn = Linear(config.n_embd, 3 * config.n_embd, bias=config.bias)
        self.c_proj = Linear(config.n_embd, config.n_embd, bias=config.bias)
        self.resid_dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cache: Tensor | None = None, slots: Slots | None = None) -> Tensor:
        return self.resid_dropout(self.c_proj(self.attend(self.c_attn(x), cache, slots)))

    def attend(self, qkv: Tensor, cache: Tensor | None, slots: Slots | None = None) -> Tensor:
        """(B, T, 3C) -> (B, T, C)"""
        B, T, _ = qkv.shape
        qkv = qkv.view(B, T, 3, self.config.n_head, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (B, H, T, D)
        mask = None
        # Step 2, the KV cache. A token's key and value never change, so they are kept.
        if cache is not None and slots is not None:  # decode: add one token, attend to them all
            cache[:, slots.row, :, slots.pos] = qkv[:, 0, 1:]
            k, v, mask = cache[0], cache[1], slots.mask
        elif cache is not None:  # prefill: slot t holds position t
            cache[:, :, :, :T] = qkv[:, :, 1:].permute(2, 0, 3, 1, 4)
        dropout = self.config.dropout if self.training else 0.0
        if mask is not None and q.is_cuda and B * q.size(1) >= 1024 and not dropout:
            # torch's kernel pads a lone query to a tile of 64. Over many rows, plain products win.
            scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT, out_dtype=torch.float32)
            scores = mask.add(scores.unflatten(0, (B, -1)), alpha=q.size(3) ** -0.5)
            y = scores.softmax(3).to(v.dtype) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None)
        return y.transpose(1, 2).reshape(B, T, -1)


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.n_inner or 4 * config.n_embd
        self.c_fc = Linear(config.n_embd, width, bias=config.bias)
        self.c_proj = Linear(width, config.n_embd, bias=config.bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = F.gelu(self.c_fc(x), approximate="tanh" if self.config.gelu == "tanh" else "none")
        return self.dropout(self.c_proj(x))


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.ln_1 = LayerNorm(config.n_embd, config.bias, config.eps)
        self.attn = CausalSelfAttention(config)
        self.ln_2 = LayerNorm(config.n_embd, config.bias, config.eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, cache: Tensor | None = None, slots: Slots | None = None) -> Tensor:
        x = x + self.attn(self.ln_1(x), cache, slots)
        return x + self.mlp(self.ln_2(x))


@dataclass
class GPTConfig:
    block_size: int = 1024
    vocab_size: int = 50304
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    dropout: float = 0.0
    bias: bool = True
    # The rest is not in nanoGPT, and defaults to what nanoGPT does.
    gelu: str = "exact"  # OpenAI's weights were trained with "tanh"
    eps: float = 1e-5  # of the layer norms
    n_inner: int | None = None  # the MLP's width, if not 4 * n_embd
    n_tokens: int | None = None  # ids from here up are padding, and are never drawn


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        if config.n_embd % config.n_head:
            raise ValueError(f"n_embd {config.n_embd} is not a multiple of n_head {config.n_head}")
        if config.gelu not in ("exact", "tanh"):
            raise ValueError(f"gelu must be 'exact' or 'tanh', not {config.gelu!r}")
        self.config = config
        C = config.n_embd
        wte = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, C), freeze=False)
        self.transformer: Any = nn.ModuleDict({
            "wte": wte,
            "wpe": nn.Embedding.from_pretrained(torch.empty(config.block_size, C), freeze=False),
            "drop": nn.Dropout(config.dropout),
            "h": nn.ModuleList(Block(config) for _ in range(config.n_layer)),
            "ln_f": LayerNorm(C, config.bias, config.eps),
        })
        self.lm_head = Linear(C, config.vocab_size, bias=False)
        self.lm_head.weight = wte.weight
        if not wte.weight.is_meta:  # on the meta device, weights are about to be loaded
            self._init_weights()

    def _init_weights(self) -> None:
        for name, p in self.named_parameters():
            if name.endswith("c_proj.weight"):  # 2 * n_layer of these add into the residual stream
                nn.init.normal_(p, std=0.02 / math.sqrt(2 * self.config.n_layer))
            elif p.dim() == 2:
                nn.init.normal_(p, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(p)

    def get_num_params(self, non_embedding: bool = True) -> int:
        """`non_embedding` leaves out wpe alone, since wte is also the output head."""
        left_out = self.transformer.wpe.weight if non_embedding else None
        return sum(p.numel() for p in self.parameters() if p is not left_out)

    def _blocks(self, idx: Tensor, cache: Cache | None = None, slots: Slots | None = None) -> Tensor:
        """The one forward pass, for training, prefill and decode: (B, T) ids -> (B, T, C)."""
        net, T = self.transformer, idx.size(1)
        if T > self.config.block_size:
            raise ValueError(f"{T} tokens do not fit in block_size {self.config.block_size}")
        x = net.drop(net.wte(idx) + (net.wpe(slots.pos[:, None]) if slots else net.wpe.weight[:T]))
        for i, block in enumerate(net.h):
            x = block(x, cache[i] if cache else None, slots)
        return x

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Logits and loss. Without targets: the last position's logits, (B, 1, V), and None."""
        x = self._blocks(idx)
        if targets is None:
            return self.lm_head(self.transformer.ln_f(x[:, -1:])), None
        logits = self.lm_head(self.transformer.ln_f(x))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)

    def prefill(self, idx: Tensor, pos: Tensor, cache: Cache | None) -> Tensor:
        """Run whole windows (B, T), filling the cache. Returns the logits (B, V) at `pos`.

        Rows are padded on the right, where causal attention hides the padding from real tokens.
        """
        x = self._blocks(idx, cache)
        return self._head(x[torch.arange(len(idx), device=idx.device), pos])

    def decode(self, idx: Tensor, pos: Tensor, cache: Cache) -> Tensor:
        """Run one token a row (B, 1), standing at `pos`, against the cache. Returns logits (B, V)."""
        unwritten = torch.arange(cache[0].size(3), device=idx.device) > pos.view(-1, 1, 1, 1)
        mask = cache[0].new_zeros(unwritten.shape).masked_fill_(unwritten, -math.inf)
        slots = Slots(torch.arange(len(idx), device=idx.device), pos, mask)
        return self._head(self._blocks(idx, cache, slots)[:, 0])

    def _head(self, x: Tensor) -> Tensor:
        logits = self.lm_head(self.transformer.ln_f(x))
        if self.config.n_tokens:
            logits[:, self.config.n_tokens :] = -math.inf
        return logits

    def crop_block_size(self, block_size: int) -> None:
        if not 0 < block_size <= self.config.block_size:
            raise ValueError(f"cannot crop block_size {self.config.block_size} to {block_size}")
        self.config.block_size = block_size
        self.transformer.wpe.weight = nn.Parameter(self.transformer.wpe.weight[:block_size].clone())

    @classmethod
    def from_weights(cls, config: GPTConfig, weights: dict[str, Tensor]) -> GPT:
        """A model that adopts the tensors of a state dict, without first filling random ones."""
        with torch.device("meta"):
            model = cls(config)
        for name, p in model.named_parameters():
            if name not in weights or weights[name].shape != p.shape:
                raise ValueError(f"expected GPT-2 weights with {name} of shape {tuple(p.shape)}")
        wte, wanted = weights["transformer.wte.weight"], model.state_dict()
        head = weights.get("lm_head.weight")
        if head is not None and not torch.equal(head.nan_to_num(), wte.nan_to_num()):
            raise ValueError("expected GPT-2 weights, whose lm_head is tied to wte")
        for name in weights:  # old checkpoints hold their causal masks; nothing else may be dropped
            if name not in wanted and not name.endswith((".attn.bias", ".attn.masked_bias")):
                raise ValueError(f"expected GPT-2 weights, but found {name}")
        model.load_state_dict({name: weights.get(name, wte) for name in wanted}, assign=True)
        model.lm_head.weight = model.transformer.wte.weight
        return model.float()

    @classmethod
    def from_pretrained(cls, model_type: str, override_args: dict[str, float] | None = None) -> GPT:
        """Any GPT-2 in Hugging Face's format: a name on the hub, or a folder."""
        if set(override_args or {}) - {"dropout"}:
            raise ValueError("override_args may set dropout only")
        config, weights = _pretrained_config(model_type), _pretrained_weights(model_type)
        config.dropout = (override_args or {}).get("dropout", 0.0)
        return cls.from_weights(config, weights)

    # train.py saves a fixed list of config fields, so a model fine-tuned from gpt2 would forget its
    # GELU. A state dict's metadata is saved along with it, and nanoGPT's own model ignores it.
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state: Any = super().state_dict(*args, **kwargs)
        if hasattr(state, "_metadata"):
            state._metadata["gpt"] = {"gelu": self.config.gelu}
        return state

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        self.config.gelu = saved_gelu(state_dict) or self.config.gelu
        return super().load_state_dict(state_dict, *args, **kwargs)

    def configure_optimizers(
        self, weight_decay: float, learning_rate: float, betas: tuple[float, float], device_type: str
    ) -> torch.optim.AdamW:
        """AdamW that decays matrices, but not biases or gains. Resuming relies on this order."""
        params = [p for p in self.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in params if p.dim() > 1], "weight_decay": weight_decay},
            {"params": [p for p in params if p.dim() == 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, learning_rate, betas, fused=device_type == "cuda" or None)

    def estimate_mfu(self, fwdbwd_per_iter: int, dt: float) -> float:
        """Training FLOP/s as a share of an A100's 312e12, by the PaLM paper's count."""
        c = self.config
        flops_per_token = 6 * self.get_num_params() + 12 * c.n_layer * c.n_embd * c.block_size
        return flops_per_token * c.block_size * fwdbwd_per_iter / dt / 312e12

    @torch.no_grad()
    def for_inference(self, device: str | torch.device, dtype: torch.dtype) -> GPT:
        """Move, cast, centre and pad the weights in place. Same distribution, but not for training."""
        wte, wpe = self.transformer.wte.weight, self.transformer.wpe.weight
        n_tokens = self.config.n_tokens or self.config.vocab_size
        # GPT-2's logits lie near -100, where floats are coarse. Moving the mean embedding from wte
        # to wpe leaves wte + wpe alone, and shifts all of a position's logits alike, to around zero.
        mean = wte[:n_tokens].mean(0)
        wte.data, wpe.data = wte - mean, wpe + mean
        if torch.device(device).type == "cuda":  # fast kernels want aligned rows of logits
            wte.data = F.pad(wte, (0, 0, 0, -len(wte) % 64))
            self.config.vocab_size, self.config.n_tokens = len(wte), n_tokens
        return self.to(device, dtype).eval()

    def generate(
        self,
        idx: Tensor,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        *,
        top_p: float | None = None,
        stride: int = 1,
        engine: Engine | None = None,
    ) -> Tensor:
        """(B, T) ids -> (B, T + max_new_tokens). By default with the cache, and graphs on CUDA."""
        decoder = Decoder(self, engine or Engine(cache=True, graphs=idx.is_cuda))
        sampling = Sampling(temperature, top_k, top_p)
        chunks = decoder.stream(idx.tolist(), max_new_tokens, sampling, stride)
        return torch.cat([idx.cpu(), *chunks], dim=1).to(idx.device)


class Linear(nn.Linear):
    """On x86 CPUs, inference takes oneDNN's product: with few rows it beats torch's default."""

    onednn = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()

    def forward(self, x: Tensor) -> Tensor:
        inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if self.onednn and inference and x.is_cpu and x.dtype == self.weight.dtype == torch.float32:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return F.linear(x, self.weight, self.bias)


# Inference: what to draw from, the state of a batch, and the loop.


@dataclass(frozen=True)
class Sampling:
    """The distribution that every engine draws from: temperature, then top-k, then top-p.

    Tokens with equal logits are kept or dropped together.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < 1e30:
            raise ValueError(f"temperature must be 0 (greedy) or positive, not {self.temperature}")
        if self.top_k is not None and self.top_k < 0:
            raise ValueError(f"top_k must be 0 (off) or positive, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5  # dividing by less would overflow

    def limits(self, vocab_size: int) -> tuple[int, float]:
        """top_k and top_p as plain numbers: `vocab_size` and 1.0 stand for no limit."""
        return min(self.top_k or vocab_size, vocab_size), max(self.top_p or 1.0, 1e-30)


class Batch:
    """Everything that changes from step to step. It lives on the device and is updated in place,
    because a graph replays fixed addresses, and would freeze a Python int at its captured value.
    """

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self.tokens = torch.zeros(rows, capacity, dtype=torch.long, device=device)
        self.length = self.tokens.new_zeros(rows)  # tokens in each row, the prompt included
        self.last = self.tokens.new_zeros(rows, 1)  # each row's newest token
        self.pos = self.tokens.new_zeros(rows)  # its position in the window, and so its cache slot
        self.seed = self.tokens.new_zeros(1)  # for samplers that do not use torch's generator

    def load(self, prompts: list[list[int]]) -> None:
        width = max(map(len, prompts))
        rows = torch.tensor([[len(p), *p, *[0] * (width - len(p))] for p in prompts])
        rows = rows.to(self.tokens.device)
        self.length.copy_(rows[:, 0])
        self.tokens[:, :width] = rows[:, 1:]
        self.seed.random_(2**62)

    def read(self, back: Tensor | int, n: int) -> Tensor:
        """(B, n) tokens, starting `back` from the end of each row. Past the end is padding."""
        at = (self.length - back)[:, None] + torch.arange(n, device=self.tokens.device)
        return self.tokens.gather(1, at.clamp_(max=self.tokens.size(1) - 1))

    def append(self, token: Tensor, logits: Tensor) -> None:
        """Add a token (B,) to each row. A row with broken logits records -1, for the host to see."""
        self.last.copy_(token[:, None])
        sound = logits.amax(1, keepdim=True).isfinite()
        self.tokens.scatter_(1, self.length[:, None], self.last.where(sound, -1))
        self.length += 1
        self.pos += 1


def sample_by_sorting(logits: Tensor, sampling: Sampling, batch: Batch) -> None:
    if sampling.greedy:
        return batch.append(logits.argmax(1), logits)
    k, p = sampling.limits(logits.size(1))
    x = logits.float() / sampling.temperature
    if k < x.size(1) or p < 1:
        ranked = x.topk(k).values  # (B, k), descending; without top-k, this sorts the vocabulary
        x = x.masked_fill(x < ranked[:, -1:], -math.inf)
        if p < 1:  # keep tokens up to the one that brings the running mass to p
            mass = (ranked - x.logsumexp(1, keepdim=True)).exp().cumsum(1)
            cut = ranked.gather(1, (mass[:, :-1] < p).sum(1, keepdim=True))
            x = x.masked_fill(x < cut, -math.inf)
    # Give each token a random time to run a distance of its probability: the fastest is a fair draw.
    # That is torch.multinomial without the checks that would make the host wait for the GPU.
    time = -torch.rand_like(x).clamp_(min=1e-30).log_()
    batch.append((x.softmax(1) / time).argmax(1), logits)


@dataclass(frozen=True)
class Engine:
    """What the loop is made of. The defaults are nanoGPT: step 1, the baseline."""

    cache: bool = False
    sampler: Callable[[Tensor, Sampling, Batch], None] = sample_by_sorting
    graphs: bool = False
    whole_cache: bool = False  # `decode` wants one shape at every length
    prefill: Callable[[GPT, Tensor, Tensor, Cache | None], Tensor] = GPT.prefill
    decode: Callable[[GPT, Tensor, Tensor, Cache], Tensor] = GPT.decode


# Not cuDNN, torch's first choice on Hopper: it plans for about 0.1 s at every new length, and its
# decode results change from run to run.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MAX_GRAPHS = 24
PREFILL_TOKENS = 16384  # in one pass, which bounds the memory for activations
READ_EVERY = 16  # steps between reads of the tokens, when graphs run ahead of the host
capture_stream = memoize(torch.cuda.Stream)  # one a device: cuBLAS keeps memory for every stream


class Decoder:
    """Generates with one engine. Owns the cache and the graphs that point into it; reuse it."""

    def __init__(self, model: GPT, engine: Engine) -> None:
        self.model, self.engine = model, engine
        self.device = model.lm_head.weight.device
        self.release()

    def release(self) -> None:
        self.graphs: dict[tuple, torch.cuda.CUDAGraph] = {}
        self.cache: Cache = []
        self.batch = Batch(0, 0, self.device)
        self.owner: object = None  # marks the one stream that may use all this

    def reserve(self, rows: int, length: int) -> None:
        """Make room for `rows` texts of `length` tokens. What is there stays, if it fits."""
        if rows == len(self.batch.tokens) and length <= self.batch.tokens.size(1):
            return
        self.release()
        c, length = self.model.config, round_up(length, 8)
        shape = (2, rows, c.n_head, min(length, c.block_size), c.n_embd // c.n_head)
        if self.engine.cache:  # zeros, since a NaN in a masked slot would still spread
            self.cache = [self.model.lm_head.weight.new_zeros(shape) for _ in range(c.n_layer)]
        self.batch = Batch(rows, length, self.device)

    def stream(
        self, prompts: Sequence[Sequence[int]], n: int, sampling: Sampling, stride: int = 1
    ) -> Iterator[Tensor]:
        """Yields `n` new tokens for each prompt, in (B, some) tensors on the CPU.

        A row that outgrows block_size drops its `stride` oldest tokens; 1 is what nanoGPT does.
        """
        windows = [list(prompt[-self.model.config.block_size :]) for prompt in prompts]
        self._check(windows, n, stride)
        self.reserve(len(windows), max(map(len, windows)) + n)
        self.batch.load(windows)
        self.owner = me = object()
        steps = self._steps(windows, sampling, stride)
        done, late = 0, None
        while done < n:
            if self.owner is not me:
                raise RuntimeError("a Decoder runs one stream at a time, and has begun another")
            # With graphs, read one chunk late: the GPU then has work queued while the host waits.
            ahead = self.engine.graphs and done > 0
            count = min(READ_EVERY, n - done) if ahead else 1
            for _ in range(count):
                next(steps)
            done, chunk = done + count, self._read_later(count)
            if late:
                yield late()
            late = chunk if ahead and done < n else None
            if not late:
                yield chunk()

    def _steps(self, prompts: list[list[int]], sampling: Sampling, stride: int) -> Iterator[None]:
        """The generation loop. Each turn adds one token to every row of the batch."""
        block, lengths = self.model.config.block_size, {len(prompt) for prompt in prompts}
        # If the prompts come in runs of, say, ten equal rows, one of each ten needs a prefill.
        copies = math.gcd(*(len(list(run)) for _, run in itertools.groupby(prompts)))
        width = 0  # tokens in the longest window
        for step in itertools.count():
            if self.cache and 0 < width < block:
                width += 1
                slots = block if self.engine.whole_cache else self._bucket(width, 64)
                self._run(self._decode, sampling, slots)
            else:  # the first token, the baseline, or a window that slid and so moved every position
                width = max(window_size(length + step, block, stride) for length in lengths)
                self._run(self._prefill, sampling, self._bucket(width, 16), stride, copies)
                copies = 1
            yield

    def _check(self, prompts: list[list[int]], n: int, stride: int) -> None:
        c = self.model.config
        if not prompts or not all(prompts):
            raise ValueError("generation needs at least one prompt, and a token in each")
        if min(map(min, prompts)) < 0 or max(map(max, prompts)) >= c.vocab_size:
            raise ValueError(f"token ids must be from 0 to {c.vocab_size - 1}")
        if n < 0:
            raise ValueError(f"max_new_tokens must not be negative, but is {n}")
        if not 1 <= stride <= c.block_size:
            raise ValueError(f"stride must be from 1 to block_size {c.block_size}, not {stride}")

    def _prefill(self, sampling: Sampling, width: int, stride: int, copies: int) -> None:
        """Run each row's whole window. Of `copies` equal rows side by side, only the first runs."""
        batch, block = self.batch, self.model.config.block_size
        size = window_size(batch.length, block, stride)
        batch.pos.copy_(size - 1)
        idx = batch.read(size, width).clamp_(min=0)
        group = copies * max(1, PREFILL_TOKENS // width) if self.cache else len(idx)
        parts = []
        for first in range(0, len(idx), group):
            rows = slice(first, first + group, copies)
            cache = [kv[:, rows] for kv in self.cache] or None
            parts.append(self.engine.prefill(self.model, idx[rows], batch.pos[rows], cache))
        logits = torch.cat(parts) if len(parts) > 1 else parts[0]
        if copies > 1:  # hand each first row's results to its copies
            logits = logits.repeat_interleave(copies, dim=0)
            for kv in self.cache:
                runs = kv[:, :, :, :width].unflatten(1, (-1, copies))  # (2, B / copies, copies, ...)
                runs[:, :, 1:] = runs[:, :, :1]
        self.engine.sampler(logits, sampling, batch)

    def _decode(self, sampling: Sampling, width: int) -> None:
        """Run each row's newest token alone."""
        cache = [kv[:, :, :, :width] if width < kv.size(3) else kv for kv in self.cache]
        logits = self.engine.decode(self.model, self.batch.last, self.batch.pos, cache)
        self.engine.sampler(logits, sampling, self.batch)

    def _run(self, step: Callable[..., None], *args: Any) -> None:
        """Step 4, CUDA graphs. Record a step's kernels once, then launch them all with one call."""
        key = (step.__name__, *args)
        if key in self.graphs:
            return self.graphs[key].replay()
        with (
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),  # it would cast weights at every step
            torch.cuda.device(self.device if self.device.type == "cuda" else -1),
            sdpa_kernel(ATTENTION),
        ):
            step(*args)  # the real step is also the warm-up, and capture runs nothing: no undoing
            if self.engine.graphs:
                if len(self.graphs) == MAX_GRAPHS:
                    del self.graphs[next(iter(self.graphs))]
                # Results are left in the batch and the cache, so graphs can share scratch memory.
                pool = next((graph.pool() for graph in self.graphs.values()), None)
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, capture_stream(self.device)):
                    step(*args)
                self.graphs[key] = graph

    def _bucket(self, width: int, least: int) -> int:
        """A graph has one shape. Rounding widths up to powers of two lets a few graphs serve all."""
        if self.engine.graphs:
            width = max(least, 1 << (width - 1).bit_length())
        return min(width, self.batch.tokens.size(1), self.model.config.block_size)

    def _read_later(self, n: int) -> Callable[[], Tensor]:
        """Queue a copy of the newest `n` tokens to the host. Call the result to wait for them."""
        cuda = self.device.type == "cuda"
        tokens = self.batch.read(n, n).to("cpu", non_blocking=cuda)
        copied = torch.cuda.current_stream(self.device).record_event() if cuda else None

        def wait() -> Tensor:
            if copied is not None:
                copied.synchronize()
            if tokens.min() < 0:
                self.release()  # the cache may hold NaN
                dtype = self.model.lm_head.weight.dtype
                remedy = "use bfloat16 or float32" if dtype == torch.half else "check the weights"
                raise FloatingPointError(f"the logits are NaN or infinite in {dtype}: {remedy}")
            return tokens

        return wait


def window_size(length: Any, block_size: int, stride: int) -> Any:
    """How many of its last tokens a text shows the model, for an int or a tensor of lengths.

    With block_size 8 and stride 3, lengths 7, 8, 9, 10, 11, 12 give 7, 8, 6, 7, 8, 6.
    """
    return length - (length > block_size) * round_up(length - block_size, stride)


def round_up(n: Any, multiple: int) -> Any:
    return -(-n // multiple) * multiple


# Reading stored models. Hugging Face's files are read directly, because importing transformers
# takes longer than most runs.


def saved_gelu(state_dict: Any) -> str | None:
    return getattr(state_dict, "_metadata", {}).get("gpt", {}).get("gelu")


def pretrained_file(name: str, *choices: str) -> Path:
    """The first of `choices` that a model has. A cached copy is used without asking the hub."""
    if Path(name).is_dir():
        for file in choices:
            if Path(name, file).is_file():
                return Path(name, file)
    else:
        from huggingface_hub import errors, hf_hub_download

        for cached in (True, False):
            for file in choices:
                try:
                    return Path(hf_hub_download(name, file, local_files_only=cached))
                except (errors.EntryNotFoundError, errors.HfHubHTTPError, ValueError) as error:
                    if not cached and not isinstance(error, errors.RemoteEntryNotFoundError):
                        why = f"{name} is no folder, and the Hugging Face hub did not supply it"
                        raise ValueError(f"{why}: check the name and the network") from error
    raise ValueError(f"expected a GPT-2 model in {name}, but it has no {' or '.join(choices)}")


def read_json(file: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    raise ValueError(f"expected a JSON object in {file}")


def _pretrained_config(name: str) -> GPTConfig:
    hf = read_json(pretrained_file(name, "config.json"))
    supported: dict[str, list[Any]] = {
        "model_type": ["gpt2"],
        "activation_function": ["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu"],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
    }
    for key, values in supported.items():
        if hf.get(key, values[0]) not in values:
            raise ValueError(f"expected a GPT-2 with {key}={values[0]}, but {name} has {hf[key]}")
    return GPTConfig(
        block_size=hf.get("n_positions", 1024),
        vocab_size=hf.get("vocab_size", 50257),
        gelu="exact" if hf.get("activation_function") == "gelu" else "tanh",
        eps=hf.get("layer_norm_epsilon", 1e-5),
        **{key: hf[key] for key in ("n_layer", "n_head", "n_embd", "n_inner") if key in hf},
    )


def _pretrained_weights(name: str) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    kinds = ("model.safetensors", "pytorch_model.bin")
    files = [pretrained_file(name, *(k + end for k in kinds for end in ("", ".index.json")))]
    if files[0].suffix == ".json":
        shards = set(read_json(files[0])["weight_map"].values())
        files = [pretrained_file(name, shard) for shard in shards]
    weights = {}
    for file in files:
        try:
            state = torch.load(file, "cpu", weights_only=True) if file.suffix == ".bin" else load_file(file)
        except Exception as error:  # each format has errors of its own
            raise ValueError(f"expected plain weights in {file}, but they cannot be read") from error
        for key, w in state.items():
            full_key = key if key.startswith(("transformer.", "lm_head.")) else f"transformer.{key}"
            # The blocks' matrices are stored (in, out), and nn.Linear wants (out, in). The rest is
            # copied too, or the whole file would stay mapped.
            weights[full_key] = w.T.contiguous() if ".c_" in key and w.dim() == 2 else w.clone()
    return weights
