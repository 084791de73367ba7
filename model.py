"""GPT-2 for inference: nanoGPT's model, with a KV cache and CUDA graphs. It needs only torch.

    1. The model      nanoGPT's classes and methods, in its order
    2. The KV cache   run one token a step instead of the whole text
    3. Sampling       temperature, top-k and top-p; sample.py does the same without a sort
    4. CUDA graphs    record a step once, then launch it with one call
       The loop       puts those together. docs/walkthrough.md adds them one diff at a time

Our sample.py runs the model and the sampler as you edit them here, with a loader and a loop of its
own. `from_pretrained`, and `generate` with its loop, serve nanoGPT's scripts and yours.

Shapes: B rows in the batch, T tokens a row, C channels, H heads of size D, V token ids.
"""

from __future__ import annotations

import functools
import math
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

GELUS = {"gelu": "exact", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh"}

# ---- 1. The model ----
#
# Each token becomes a vector of C channels. Every block adds to that vector twice: attention brings
# in what earlier tokens hold, and the MLP works on each token alone. The head turns the last vector
# into a logit for every token id that could come next.


class LayerNorm(nn.LayerNorm):
    def __init__(self, ndim: int, bias: bool, eps: float = 1e-5) -> None:
        super().__init__(ndim, eps, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class CausalSelfAttention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd, bias=config.bias)
        self.resid_dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cache: Any = None, pos: Any = None, mask: Any = None) -> Tensor:
        """Each token looks at itself and the tokens before it: (B, T, C) -> (B, T, C)."""
        B, T, C = x.shape
        qkv = self.c_attn(x).view(B, T, 3, self.config.n_head, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # queries, keys and values: (B, H, T, D) each
        if cache is not None:  # part 2 explains `cache`, `pos` and `mask`; training has none
            k, v = remember(cache, pos, k, v)  # now those of all tokens so far
        dropout = self.config.dropout if self.training else 0.0
        causal = pos is None  # a token that is being decoded is the newest: none comes after it
        y = F.scaled_dot_product_attention(q, k, v, mask, dropout_p=dropout, is_causal=causal)
        y = y.transpose(1, 2).reshape(B, T, C)  # the heads side by side again
        return self.resid_dropout(self.c_proj(y))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.n_inner or 4 * config.n_embd
        self.c_fc = nn.Linear(config.n_embd, width, bias=config.bias)
        self.c_proj = nn.Linear(width, config.n_embd, bias=config.bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.c_fc(x)
        x = F.gelu(x, approximate="tanh" if self.config.gelu == "tanh" else "none")
        return self.dropout(self.c_proj(x))


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.ln_1 = LayerNorm(config.n_embd, config.bias, config.eps)
        self.attn = CausalSelfAttention(config)
        self.ln_2 = LayerNorm(config.n_embd, config.bias, config.eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, **for_attention: Any) -> Tensor:
        x = x + self.attn(self.ln_1(x), **for_attention)
        return x + self.mlp(self.ln_2(x))


@dataclass
class GPTConfig:
    block_size: int = 1024  # the most tokens that the model sees at once
    vocab_size: int = 50304
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    dropout: float = 0.0
    bias: bool = True
    # nanoGPT's fields end here. The rest default to what it does.
    gelu: str = "exact"  # OpenAI's weights were trained with "tanh"
    eps: float = 1e-5  # of the layer norms
    n_inner: int | None = None  # the MLP's width, if not 4 * n_embd
    n_tokens: int | None = None  # ids from here up are padding, and are never drawn

    @property
    def unpadded_vocab_size(self) -> int:
        return self.n_tokens or self.vocab_size


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        if config.n_embd % config.n_head:
            raise ValueError(f"n_embd must be a multiple of n_head: {config}")
        if config.gelu not in ("exact", "tanh"):
            raise ValueError(f"gelu must be 'exact' or 'tanh': {config}")
        self.config = config
        self.transformer: Any = nn.ModuleDict()
        self.transformer.wte = nn.Embedding(config.vocab_size, config.n_embd)  # of token ids
        self.transformer.wpe = nn.Embedding(config.block_size, config.n_embd)  # of positions
        self.transformer.drop = nn.Dropout(config.dropout)
        self.transformer.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.transformer.ln_f = LayerNorm(config.n_embd, config.bias, config.eps)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.lm_head.weight = self.transformer.wte.weight  # one matrix serves both ends
        self._init_weights()

    def get_num_params(self, non_embedding: bool = True) -> int:
        count = sum(p.numel() for p in self.parameters())
        if non_embedding:  # wte still counts, because it is also the head
            count -= self.transformer.wpe.weight.numel()
        return count

    def _init_weights(self) -> None:
        for name, p in self.named_parameters():
            if name.endswith("c_proj.weight"):  # smaller, since 2 * n_layer of these add up
                nn.init.normal_(p, std=0.02 / (2 * self.config.n_layer) ** 0.5)
            elif p.dim() == 2:
                nn.init.normal_(p, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(p)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, last: Tensor | None = None, **cached: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The logits and the loss. Only `prefill` and `decode` pass more than nanoGPT does."""
        x = self.hidden(idx, **cached)  # (B, T, C)
        if targets is None:  # then only the last token's logits are wanted
            x = x[:, -1:] if last is None else x.take_along_dim(last.view(-1, 1, 1), dim=1)
        logits = self.head(x)  # (B, T, V), or (B, 1, V)
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)

    def crop_block_size(self, block_size: int) -> None:
        if not 1 <= block_size <= self.config.block_size:
            raise ValueError(f"block_size must be from 1 to {self.config.block_size}")
        self.config.block_size = block_size
        wpe = self.transformer.wpe
        wpe.weight = nn.Parameter(wpe.weight[:block_size].clone())

    @classmethod
    def from_pretrained(cls, model_type: str, override_args: dict[str, Any] | None = None) -> GPT:
        from transformers import GPT2LMHeadModel

        if set(override_args or {}) - {"dropout"}:
            raise ValueError("override_args may set dropout only")
        try:
            theirs, report = GPT2LMHeadModel.from_pretrained(model_type, output_loading_info=True)
        except Exception as error:  # the hub and each file format have errors of their own
            raise ValueError(f"expected a GPT-2 in {model_type}: {error}") from error
        c = theirs.config
        tied = torch.equal(theirs.lm_head.weight, theirs.transformer.wte.weight)
        plain_attention = c.scale_attn_weights and not c.scale_attn_by_inverse_layer_idx
        if report["missing_keys"] or not tied or not plain_attention:
            raise ValueError(f"expected all weights, a tied head, plain attention in {model_type}")
        fields = {"eps": c.layer_norm_epsilon, "n_inner": c.n_inner, **(override_args or {})}
        fields["gelu"] = GELUS.get(c.activation_function, c.activation_function)
        config = GPTConfig(c.n_positions, c.vocab_size, c.n_layer, c.n_head, c.n_embd, **fields)
        model = cls(config)
        # Their blocks store matrices as (in, out), and nn.Linear wants (out, in).
        weights = {key: w.t() if ".c_" in key else w for key, w in theirs.state_dict().items()}
        model.load_state_dict(weights)
        return model

    def configure_optimizers(
        self, weight_decay: float, learning_rate: float, betas: tuple, device_type: str
    ) -> torch.optim.AdamW:
        """Only matrices decay. A resumed run relies on the order of the parameters."""
        params = [p for p in self.parameters() if p.requires_grad]
        matrices = {"params": [p for p in params if p.dim() > 1], "weight_decay": weight_decay}
        vectors = {"params": [p for p in params if p.dim() == 1], "weight_decay": 0.0}
        fused = True if device_type == "cuda" else None
        return torch.optim.AdamW([matrices, vectors], learning_rate, betas, fused=fused)

    def estimate_mfu(self, fwdbwd_per_iter: int, dt: float) -> float:
        """FLOPs by the PaLM paper's count, as a share of an A100's 312e12 a second."""
        c = self.config
        flops_per_token = 6 * self.get_num_params() + 12 * c.n_layer * c.n_embd * c.block_size
        return flops_per_token * c.block_size * fwdbwd_per_iter / dt / 312e12

    def generate(
        self,
        idx: Tensor,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        *,
        top_p: float | None = None,
        stride: int = 1,  # how many of its oldest tokens a text drops when it outgrows block_size
        engine: Engine | None = None,
    ) -> Tensor:
        """The prompts `idx` (B, T), each followed by `max_new_tokens` new tokens."""
        if idx.numel() == 0 or max_new_tokens < 0:
            raise ValueError("generate needs a prompt, and max_new_tokens of 0 or more")
        sampling = Sampling(temperature, top_k, top_p)
        length = idx.size(1) + max_new_tokens
        decoder = Decoder(self, engine or default_engine(self, length), len(idx), length)
        chunks = decoder.loop(idx, max_new_tokens, sampling, stride)
        return torch.cat([idx, *chunks], dim=1)

    def hidden(self, idx: Tensor, cache: Cache | None = None, pos: Tensor | None = None) -> Tensor:
        """The first half of `forward`: token ids (B, T) -> vectors (B, T, C)."""
        net = self.transformer
        T = idx.size(1)
        if T > self.config.block_size:
            raise ValueError(f"{T} tokens do not fit in block_size {self.config.block_size}")
        positions = torch.arange(T, device=idx.device)[None]  # (1, T)
        if pos is not None:  # decode: the one token stands at pos, and not at 0
            positions = positions + pos[:, None]
        x = net.drop(net.wte(idx) + net.wpe(positions))
        mask = mask_after(pos, cache) if cache and pos is not None else None
        for layer, block in enumerate(net.h):
            x = block(x, cache=cache[layer], pos=pos, mask=mask) if cache else block(x)
        return x

    def head(self, x: Tensor) -> Tensor:
        """The second half: vectors (..., C) -> logits (..., V)."""
        logits = self.lm_head(self.transformer.ln_f(x))
        if self.config.n_tokens:
            logits[..., self.config.n_tokens :] = -torch.inf
        return logits

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """nanoGPT's train.py does not save our config fields, but it saves this metadata."""
        state = super().state_dict(*args, **kwargs)
        fields = {name: getattr(self.config, name) for name in ("gelu", "eps", "n_inner")}
        getattr(state, "_metadata", {})["gpt"] = fields
        return state

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Apply those fields, since train.py builds the model without them when it resumes."""
        config, net = self.config, self.transformer
        n_inner = config.n_inner
        vars(config).update(getattr(state_dict, "_metadata", {}).get("gpt", {}))
        net.ln_f.eps = config.eps
        for block in net.h:
            block.ln_1.eps = block.ln_2.eps = config.eps
            if config.n_inner != n_inner:
                block.mlp = MLP(config).to(net.ln_f.weight).train(self.training)
        return super().load_state_dict(state_dict, *args, **kwargs)

    # ---- 2. The KV cache ----
    #
    # A token never looks at later ones, so its key and value never change, and they are all that
    # later tokens need of it. So keep them. The prompt runs once and fills the cache: that is the
    # prefill. From then on each step runs only the newest token: that is decoding.
    # Both call `forward`, so an edit reaches both. It gets a `pos` only when decoding.

    def new_cache(self, rows: int, length: int) -> Cache:
        c, net = self.config, self.transformer
        S = min(length, c.block_size)  # slots in a row: one for each position
        D = c.n_embd // c.n_head
        # Zeros, not empty: a masked slot gets the weight 0, but 0 * NaN would still be NaN.
        return list(net.ln_f.weight.new_zeros(len(net.h), 2, rows, c.n_head, S, D))

    def prefill(self, idx: Tensor, pos: Tensor, cache: Cache) -> Tensor:
        """Run whole texts (B, T), fill the cache, and return the last token's logits (B, V)."""
        logits, _ = self(idx, cache=cache, last=pos)  # each text ends at `pos`; padding may follow
        return logits[:, 0]

    def decode(self, idx: Tensor, pos: Tensor, cache: Cache) -> Tensor:
        """Run one token a row (B, 1), which stands at `pos` (B,), and return its logits (B, V)."""
        logits, _ = self(idx, cache=cache, pos=pos)
        return logits[:, 0]


Cache = list[Tensor]  # one tensor (2, B, H, S, D) for each layer: its keys, then its values


def remember(cache: Tensor, pos: Tensor | None, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Store a layer's new keys and values (B, H, T, D), and return those of all tokens so far."""
    keys, values = cache.unbind()  # (B, H, S, D) each
    if pos is None:  # prefill: there are no earlier tokens
        T = k.size(2)
        keys[:, :, :T] = k
        values[:, :, :T] = v
        return k, v
    slot = pos.view(-1, 1, 1, 1).expand_as(k)
    keys.scatter_(2, slot, k)  # for each row b: keys[b, :, pos[b]] = k[b]
    values.scatter_(2, slot, v)
    return keys, values  # all S slots, since part 4 needs fixed shapes; the mask hides empty ones


def mask_after(pos: Tensor, cache: Cache) -> Tensor:
    """What attention adds to its scores (B, 1, 1, S): 0 up to each row's `pos`, then -inf."""
    S = cache[0].size(3)
    is_later = torch.arange(S, device=pos.device) > pos.view(-1, 1, 1, 1)
    return cache[0].new_zeros(is_later.shape).masked_fill_(is_later, -torch.inf)


# ---- 3. Sampling ----
#
# Top-k keeps the k likeliest tokens. Top-p keeps the fewest likeliest tokens whose probabilities
# add up to at least p. The plain way to find those is to sort, which is slow for 50,257 ids a row.
# So the sampler is a part that can be swapped, and sample.py has one that needs no sort.


@dataclass(frozen=True)
class Sampling:
    """The settings, in the order in which they apply. Equal logits are kept or dropped together."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and (self.top_k or 0) >= 0 and 0 <= (self.top_p or 0) <= 1):
            raise ValueError(f"no setting may be negative, and top_p may not be over 1: {self}")

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5  # dividing by less would overflow

    def limits(self, vocab_size: int) -> tuple[int, float]:
        """top_k and top_p as plain numbers. `vocab_size` and 1 keep every token."""
        k = min(self.top_k or vocab_size, vocab_size)
        p = 1.0 if self.top_p is None else self.top_p
        return k, max(p, 1e-30)  # even p = 0 keeps the likeliest token


def sample_by_sorting(logits: Tensor, sampling: Sampling, batch: Batch) -> Tensor:
    """Draw each row's next token (B,) from its logits (B, V)."""
    if sampling.greedy:
        return logits.argmax(1)
    V = logits.size(1)
    k, p = sampling.limits(V)
    x = logits.float() / sampling.temperature
    if k < V or p < 1:
        best, ids = x.topk(k)  # (B, k), likeliest first; with k = V this sorts the whole row
        x.masked_fill_(x < best[:, -1:], -torch.inf)
    if p < 1:
        probs = x.softmax(1).gather(1, ids)  # (B, k), such as 0.5, 0.3, 0.15, 0.05
        total = probs.cumsum(1)  # 0.5, 0.8, 0.95, 1
        last = (total[:, :-1] < p).sum(1, keepdim=True)  # for p = 0.9: index 2, the 0.15
        x.masked_fill_(x < best.gather(1, last), -torch.inf)
    return batch.draw(x)  # as torch.multinomial would; `Batch` is in part 4


# ---- 4. CUDA graphs ----
#
# Each torch operation starts a kernel: a small program on the GPU. A decode step has about 150, and
# Python takes longer to start one than the GPU takes to run it. A graph records them once, and then
# replays them all with one call, in which no Python runs. So a step must keep whatever changes in a
# tensor, keep its tensors' addresses and shapes, and never wait for a result.

READ_EVERY = 128  # replays between two reads of the new tokens


class Batch:
    """What changes from step to step, in tensors that are updated in place."""

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self.tokens = torch.zeros(rows, capacity, dtype=torch.long, device=device)
        self.length = self.tokens.new_zeros(rows)  # how many of those each row has filled
        self.last = self.tokens.new_zeros(rows, 1)  # each row's newest token
        self.pos = self.tokens.new_zeros(rows)  # that token's position in the window
        self.seed = self.tokens.new_zeros(1)  # for the sampler in sample.py

    def load(self, idx: Tensor) -> None:
        self.tokens[:, : idx.size(1)] = idx
        self.length.fill_(idx.size(1))
        self.seed.random_(2**62)

    def newest(self, n: int) -> Tensor:
        """The last `n` tokens of each row (B, n)."""
        columns = self.length[:, None] + torch.arange(-n, 0, device=self.tokens.device)
        return self.tokens.gather(1, columns)

    def draw(self, x: Tensor) -> Tensor:
        """A token (B,) for each row of logits: torch.multinomial, without its slow checks."""
        probs = x.softmax(1)
        # Divided by such a random number, each probability has just that chance to be the largest.
        exponential = -torch.rand_like(probs).clamp_(min=1e-30).log_()
        return probs.div_(exponential).argmax(1)

    def append(self, token: Tensor) -> None:
        self.last.copy_(token.view(-1, 1))
        self.tokens.scatter_(1, self.length[:, None], self.last)  # at tokens[b, length[b]]
        self.length += 1
        self.pos += 1


def capture(step: Callable[[], None], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Take `step` once, and return a graph that takes it again whenever it is replayed."""
    graph = torch.cuda.CUDAGraph()
    # A stream is a queue of GPU work. The default one cannot record, so we use a second.
    stream = _second_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # runs for real and makes a token, while the libraries set themselves up
        with torch.cuda.graph(graph, pool, stream, "thread_local"):  # waits for it, then records
            step()  # Python runs, but the kernels are only recorded: no second token is made
    return graph


@functools.cache  # always the same one, since torch sets memory aside for each
def _second_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


# ---- The loop ----


@dataclass(frozen=True)
class Engine:
    """The parts of the loop that can be swapped. The defaults are nanoGPT's."""

    cache: bool = False
    sampler: Callable[[Tensor, Sampling, Batch], Tensor] = sample_by_sorting
    graphs: bool = False


class Decoder:
    """Makes `rows` texts of up to `length` tokens. It owns their cache, and the graphs."""

    @torch.inference_mode(False)  # or a graph could not update these tensors
    def __init__(self, model: GPT, engine: Engine, rows: int, length: int) -> None:
        self.model = model
        self.engine = engine
        self.device = next(model.parameters()).device
        slots = 8 * math.ceil(length / 8)  # attention is fastest on a multiple of 8
        self.cache = model.new_cache(rows, slots) if engine.cache else []
        self.batch = Batch(rows, length, self.device)
        self.nan_check = torch.zeros(rows, dtype=torch.float32, device=self.device)
        self.graphs: dict[tuple, torch.cuda.CUDAGraph] = {}  # they point into those tensors

    def loop(self, idx: Tensor, n: int, sampling: Sampling, stride: int = 1) -> Iterator[Tensor]:
        """Yield the `n` tokens that follow the prompts `idx` (B, T), in chunks of (B, some)."""
        block_size = self.model.config.block_size
        if not 1 <= stride <= block_size:
            raise ValueError(f"stride must be from 1 to {block_size}")
        self.batch.load(idx)
        window = min(idx.size(1), block_size)  # the window is the tokens that the model sees
        read_every = READ_EVERY if self.engine.graphs else 1
        unread = 0
        for step in range(n):
            if self.cache and step > 0 and window <= block_size:
                # Each width of the cache needs a graph of its own, so have few: 64, 128, 256...
                width = max(64, 2 ** math.ceil(math.log2(window)))
                self.run(self._decode, sampling, width)
            else:
                # The first step, or a full window drops its `stride` oldest tokens. That gives
                # every token a new position, and so a new key and value: all of them run again.
                if window > block_size:
                    window -= stride
                self.run(self._prefill, sampling, window)
            window += 1
            # Reading waits for the GPU, which then idles until the next launch. So read seldom.
            unread += 1
            if step % read_every == 0 or step == n - 1:
                if not self.nan_check.cpu().isfinite().all():
                    raise FloatingPointError("the logits overflow: try bfloat16 or float32")
                yield self.batch.newest(unread)
                unread = 0

    def _prefill(self, sampling: Sampling, window: int) -> None:
        """Run each row's whole window, and add a token."""
        idx = self.batch.newest(window)
        self.batch.pos.fill_(window - 1)
        if self.cache:
            logits = self.model.prefill(idx, self.batch.pos, self.cache)
        else:
            logits = self.model(idx)[0][:, -1]  # as in nanoGPT
        self._add_token(logits, sampling)

    def _decode(self, sampling: Sampling, width: int) -> None:
        """Run each row's newest token against the first `width` slots, and add a token."""
        cache = [kv[:, :, :, :width] for kv in self.cache]  # views: writes reach the real cache
        logits = self.model.decode(self.batch.last, self.batch.pos, cache)
        self._add_token(logits, sampling)

    def _add_token(self, logits: Tensor, sampling: Sampling) -> None:
        self.nan_check += logits.amax(1)  # a graph cannot raise an error, but a NaN stays in a sum
        self.batch.append(self.engine.sampler(logits, sampling, self.batch))

    def run(self, step: Callable[..., None], *args: Any) -> None:
        """Take a step. With graphs, record it the first time, and replay it from then on."""
        key = (step.__name__, *args)  # a graph freezes these arguments, so others need another
        if key in self.graphs:
            self.graphs[key].replay()
            return
        with generating(self.device, self.engine.graphs):
            if self.engine.graphs:
                pool = next((g.pool() for g in self.graphs.values()), None)  # all share memory
                self.graphs[key] = capture(lambda: step(*args), pool)
            else:
                step(*args)


# The ways in which torch may attend. Its first choice on an H100, cuDNN, stalls at each new length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def generating(device: torch.device, graphs: bool = False) -> Iterator[None]:
    """torch's settings for a step."""
    with (
        torch.inference_mode(not graphs),  # which is a little faster, but is unsafe to capture in
        torch.no_grad(),
        sdpa_kernel(ATTENTION) if device.type == "cuda" else nullcontext(),
        torch.autocast(device.type, enabled=False),  # it would cast every weight at every step
        torch.cuda.device(device if device.type == "cuda" else -1),
    ):
        yield


# ---- The lesson ends here. What follows keeps it right on a model that you have changed. ----
#
# An edit can be right for whole texts and wrong for one token: positions that come from
# arange(T), say, when T is 1. So `generate` tries the cache before it relies on it.


def default_engine(model: GPT, length: int) -> Engine:
    """The fastest engine that gives what `forward` gives, on texts of this length."""
    device = next(model.parameters()).device
    T = min(max(length, 3), model.config.block_size)
    special = [1, 0, -1, 50256]  # ids that an edit may treat apart; -1 will become the last id
    ids = special + [i**3 for i in range(T)]  # and then ids from all over the vocabulary
    text = torch.tensor([ids[:T]], device=device) % model.config.unpadded_vocab_size
    if cache_is_right(without_hooks(model), text):
        return Engine(cache=True, graphs=device.type == "cuda" and not runs_other_python(model))
    warnings.warn("going on without the KV cache: it changes this model's logits", stacklevel=3)
    return Engine()


def cache_is_right(model: GPT, text: Tensor) -> bool:
    """Compare a cached step with an uncached one, at the last token but one of `text` (1, T)."""
    pos = text.new_tensor([text.size(1) - 2])
    with generating(text.device):
        try:
            cache = model.new_cache(1, text.size(1))  # the last slot stays empty, to try the mask
            model.prefill(text[:, :-2], pos - 1, cache)
            cached = model.decode(text[:, -2:-1], pos, cache)
        except Exception:  # such as from a layer that takes no cache
            return False
        return within_rounding(cached[0], model(text[:, :-1])[0][0, -1])


def within_rounding(logits: Tensor, exact: Tensor) -> bool:
    """Could rounding alone explain how one token's logits (V,) differ from the exact ones?"""
    in_tf32 = exact.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    precision = max(torch.finfo(exact.dtype).eps, 1e-3 if in_tf32 else 2e-5)
    possible = ~(logits.isneginf() & exact.isneginf())
    logits, exact = logits[possible].float(), exact[possible].float()
    error = (logits - exact).std(correction=0)
    size = 8 * exact.std(correction=0) + exact.mean().abs() / 2  # larger logits round more coarsely
    return bool(error <= precision * size)


def without_hooks(module: Any) -> Any:
    """A twin with the same weights, in which no hook and no dropout runs."""
    twin = object.__new__(type(module))
    children = {name: without_hooks(m) for name, m in module._modules.items() if m is not None}
    vars(twin).update(vars(module), _modules=module._modules | children, training=False)
    twin._call_impl = twin.forward  # torch's own calls the hooks around it
    return twin


def runs_other_python(model: GPT) -> bool:
    """Has it an edit, a hook, or a layer of someone else's? A replay would skip their Python."""
    with open(__file__, encoding="utf-8") as file:
        lesson, _, _ = file.read().partition("# ---- The lesson ends")
    if zlib.crc32(lesson.encode()) != 0xBC9905E6:  # the checksum of the lesson as we wrote it
        return True
    for m in model.modules():
        sources = {type(m).__module__, m.forward.__module__} - {__name__}
        if m._forward_hooks or m._forward_pre_hooks or any("torch.nn." not in s for s in sources):
            return True
    everywhere = nn.modules.module
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)
