"""GPT-2 for inference: nanoGPT's model, with a KV cache and CUDA graphs. It needs only torch.

Read it from top to bottom:

    1. The model      nanoGPT's classes and methods, in its order
    2. The KV cache   run one token a step instead of the whole text
    3. Sampling       temperature, top-k and top-p; sample.py does the same without a sort
    4. CUDA graphs    record a step once, then launch it with one call
       The loop       puts those three together

The lesson ends there. After it come guards, tuning, checkpoints and old names.

This is the finished file, so the lesson's part also serves prompts of different lengths and
`stride`. docs/walkthrough.md teaches it without them, one diff at a time. To get that shorter file:

    python docs/steps/run.py --step=4 --folder=stage4

Shapes: B rows in the batch, T tokens a row, C channels, H heads of size D, V token ids.
The cache has S slots a row, one for each position.
"""

from __future__ import annotations

import functools
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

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

    def forward(self, x: Tensor, cache: Tensor | None = None, slots: Slots | None = None) -> Tensor:
        qkv = self.c_attn(x)  # each token's query, key and value, side by side
        y = self.attend(qkv, cache, slots)
        y = self.c_proj(y)
        if slots is not None and self.training:  # a decode step drops nothing
            return y
        return self.resid_dropout(y)

    def attend(self, qkv: Tensor, cache: Tensor | None, slots: Slots | None = None) -> Tensor:
        """Each token looks at itself and the tokens before it: (B, T, 3C) -> (B, T, C)."""
        if cache is not None and slots is not None:  # decode: those tokens are in the cache
            return slots.attend(qkv, cache)
        B, T, _ = qkv.shape
        heads = qkv.view(B, T, 3, self.config.n_head, -1)  # (B, T, 3, H, D)
        q, k, v = heads.permute(2, 0, 3, 1, 4)  # (B, H, T, D) each
        if cache is not None:  # prefill: keep the keys and values for the steps to come
            cache[0, :, :, :T] = k  # this layer's cache is (2, B, H, S, D)
            cache[1, :, :, :T] = v
        dropout = self.config.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return y.transpose(1, 2).reshape(B, T, -1)  # the heads side by side again


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.n_inner or 4 * config.n_embd
        self.c_fc = nn.Linear(config.n_embd, width, bias=config.bias)
        self.c_proj = nn.Linear(width, config.n_embd, bias=config.bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, dropout: bool = True) -> Tensor:
        x = self.c_fc(x)
        x = F.gelu(x, approximate="tanh" if self.config.gelu == "tanh" else "none")
        x = self.c_proj(x)
        return self.dropout(x) if dropout else x


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.ln_1 = LayerNorm(config.n_embd, config.bias, config.eps)
        self.attn = CausalSelfAttention(config)
        self.ln_2 = LayerNorm(config.n_embd, config.bias, config.eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, cache: Tensor | None = None, slots: Slots | None = None) -> Tensor:
        x = x + self.attn(self.ln_1(x), cache, slots)
        decoding_in_training = slots is not None and self.training
        return x + self.mlp(self.ln_2(x), dropout=not decoding_in_training)


@dataclass
class GPTConfig:
    block_size: int = 1024  # the most tokens that the model sees at once: its window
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
        _check_config(config)
        self.config = config
        self.transformer: Any = nn.ModuleDict()
        self.transformer.wte = _empty_embedding(config.vocab_size, config.n_embd)  # of token ids
        self.transformer.wpe = _empty_embedding(config.block_size, config.n_embd)  # of positions
        self.transformer.drop = nn.Dropout(config.dropout)
        self.transformer.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.transformer.ln_f = LayerNorm(config.n_embd, config.bias, config.eps)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.lm_head.weight = self.transformer.wte.weight  # one matrix serves both ends
        if not self.lm_head.weight.is_meta:  # on the meta device, weights are about to be loaded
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

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        x = self.hidden(idx)  # (B, T, C)
        if targets is None:  # then only the last position's logits are wanted: (B, 1, V)
            return self.head(x[:, -1:]), None
        logits = self.head(x)  # (B, T, V)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
        return logits, loss

    def crop_block_size(self, block_size: int) -> None:
        check("block_size", block_size, 1, self.config.block_size)
        self.config.block_size = block_size
        wpe = self.transformer.wpe
        wpe.weight = nn.Parameter(wpe.weight[:block_size].clone())

    @classmethod
    def from_pretrained(cls, model_type: str, override_args: dict[str, Any] | None = None) -> GPT:
        overrides = override_args or {}
        if overrides.keys() - {"dropout"}:
            raise ValueError("override_args may set dropout only")
        fields, weights = _read_with_transformers(model_type)
        model = cls(GPTConfig(**fields, **overrides))
        model.load_state_dict(weights)
        return model

    def configure_optimizers(
        self,
        weight_decay: float,
        learning_rate: float,
        betas: tuple[float, float],
        device_type: str,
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
        tokens_per_second = c.block_size * fwdbwd_per_iter / dt
        return flops_per_token * tokens_per_second / 312e12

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
        """The prompts `idx` (B, T), each followed by `max_new_tokens` new tokens."""
        sampling = Sampling(temperature, top_k, top_p)
        decoder = Decoder(self, engine or Engine(cache=True, graphs=idx.is_cuda))
        chunks = decoder.stream(idx.tolist(), max_new_tokens, sampling, stride)  # runs the loop
        return torch.cat([idx.cpu(), *chunks], dim=1).to(idx.device)

    def hidden(self, idx: Tensor, cache: Cache | None = None, slots: Slots | None = None) -> Tensor:
        """The one pass through the blocks: token ids (B, T) -> vectors (B, T, C)."""
        net = self.transformer
        T = idx.size(1)
        if T > self.config.block_size:
            raise ValueError(f"{T} tokens do not fit in block_size {self.config.block_size}")
        if idx.is_cpu and torch.is_grad_enabled():
            widen(self)
        if slots is None:  # whole texts, which begin at position 0
            x = net.drop(net.wte(idx) + net.wpe(torch.arange(T, device=idx.device)))
        else:  # decode: one token a row, so the T dimension goes, and x is (B, C)
            x = net.wte(idx)[:, 0] + net.wpe(slots.pos)
            x = x if self.training else net.drop(x)
        for layer, block in enumerate(net.h):
            x = block(x, cache[layer] if cache else None, slots)
        return x

    def head(self, x: Tensor) -> Tensor:
        """Vectors (..., C) -> logits (..., V)."""
        logits = self.lm_head(self.transformer.ln_f(x))
        if self.config.n_tokens:
            logits[..., self.config.n_tokens :] = -torch.inf
        return logits

    # ---- 2. The KV cache ----
    #
    # A token never looks at later ones, so its key and value never change, and they are all that
    # later tokens need of it. So keep them. The prompt runs once and fills the cache: that is the
    # prefill. From then on each step runs only the newest token: that is decoding.

    def new_cache(self, rows: int, length: int) -> Cache:
        c = self.config
        S = min(length, c.block_size)
        D = c.n_embd // c.n_head
        # Zeros, not empty: a masked slot gets the weight 0, but 0 * NaN would still be NaN.
        return list(self.transformer.wpe.weight.new_zeros(c.n_layer, 2, rows, c.n_head, S, D))

    def prefill(self, idx: Tensor, pos: Tensor, cache: Cache | None) -> Tensor:
        """Run whole texts (B, T), fill the cache, and return the last token's logits (B, V).

        Each text ends at its own `pos` (B,). What follows is padding, which no real token looks at.
        """
        rows = torch.arange(len(idx), device=idx.device)
        x = self.hidden(idx, cache)  # (B, T, C)
        return self.head(x[rows, pos])

    def decode(self, idx: Tensor, pos: Tensor, cache: Cache) -> Tensor:
        """Run one token a row (B, 1), which stands at `pos` (B,), and return its logits (B, V)."""
        rows = torch.arange(len(idx), device=idx.device)
        # The cache may be wider than the text, so hide the slots that come after the new token.
        S = cache[0].size(3)  # the same in every layer
        unwritten = torch.arange(S, device=idx.device) > pos.view(-1, 1, 1, 1)  # (B, 1, 1, S)
        mask = cache[0].new_zeros(unwritten.shape)
        mask.masked_fill_(unwritten, -torch.inf)
        return self.head(self.hidden(idx, cache, Slots(rows, pos, mask)))

    # These are no part of the lesson. Their code is at the end of the file.

    centre = torch.tensor(0.0, device="cpu")  # what `for_inference` took out of wte

    def for_inference(self, device: str | torch.device, dtype: torch.dtype) -> GPT:
        return _prepare_for_inference(self, torch.device(device), dtype)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return _with_our_fields(self, super().state_dict(*args, **kwargs))

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        _take_our_fields(self, state_dict)
        state_dict, centre = _centred_like(self, state_dict)
        result = super().load_state_dict(state_dict, *args, **kwargs)
        self.centre = centre
        return result

    @classmethod
    def from_weights(cls, config: GPTConfig, weights: dict[str, Tensor]) -> GPT:
        from nanogpt_inference.loading.weights import adopt

        return adopt(config, weights, cls)


Cache = list[Tensor]  # one tensor (2, B, H, S, D) for each layer: its keys, then its values


class Slots(NamedTuple):
    """Where in the cache a decode step puts each row's new key and value."""

    row: Tensor  # (B,): 0, 1, 2 and so on
    pos: Tensor  # (B,): the new token's position, which is also its slot
    mask: Tensor  # (B, 1, 1, S), added to the scores: 0 up to and including pos, -inf beyond

    def attend(self, qkv: Tensor, cache: Tensor) -> Tensor:
        """Store the new key and value, and let the new query look at all: (B, 3C) -> (B, C)."""
        _, B, H, _, D = cache.shape
        q, new = qkv.view(B, 3, H, D).split_with_sizes([1, 2], dim=1)  # new is (B, 2, H, D)
        cache[:, self.row, :, self.pos] = new  # for each b: cache[:, b, :, pos[b]] = new[b]
        q = q.transpose(1, 2)  # (B, H, 1, D)
        k, v = cache.unbind()  # (B, H, S, D) each
        if _matmuls_are_faster(q):
            y = _attend_by_matmuls(q, k, v, self.mask)
        else:
            y = F.scaled_dot_product_attention(q, k, v, attn_mask=self.mask)  # (B, H, 1, D)
        return y.reshape(*qkv.shape[:-1], H * D)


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
        _check_sampling(self)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5  # dividing by less would overflow

    def limits(self, vocab_size: int) -> tuple[int, float]:
        """top_k and top_p as plain numbers. `vocab_size` and 1 keep every token."""
        k = min(self.top_k or vocab_size, vocab_size)
        p = 1.0 if self.top_p is None else self.top_p
        return k, max(p, 1e-30)  # even p = 0 keeps the likeliest token


def sample_by_sorting(logits: Tensor, sampling: Sampling, batch: Batch) -> None:
    """Draw each row's next token from its logits (B, V), and append it to the batch."""
    if sampling.greedy:
        return batch.append(logits.argmax(1), logits)
    V = logits.size(1)
    k, p = sampling.limits(V)
    x = logits.float() / sampling.temperature
    if k < V or p < 1:
        best, ids = x.topk(k)  # (B, k), likeliest first; with k = V this sorts the whole row
        x.masked_fill_(x < best[:, -1:], -torch.inf)
        if p < 1:
            x.masked_fill_(x < lowest_in_top_p(x, ids, p), -torch.inf)
    token = batch.draw(x)
    batch.append(token, logits)


def lowest_in_top_p(x: Tensor, ids: Tensor, p: float | Tensor) -> Tensor:
    """The lowest of the logits `x` that top-p keeps: (B, 1). `ids` (B, k) are likeliest first."""
    probs = x.softmax(1).gather(1, ids)  # (B, k), such as 0.5, 0.3, 0.15, 0.05
    total = probs.cumsum(1)  # 0.5, 0.8, 0.95, 1
    last = (total[:, :-1] < p).sum(1, keepdim=True)  # for p = 0.9: index 2, the 0.15
    return x.gather(1, ids.gather(1, last))


# ---- 4. CUDA graphs ----
#
# A decode step is about 150 small kernels, and Python takes longer to launch each one than the GPU
# takes to run it. A graph records the launches once, with their arguments, and then repeats them
# all with one call. Python does not run in a replay. So a step must keep whatever changes in a
# tensor, keep its tensors' addresses and shapes, and never wait for a result.

READ_EVERY = 128  # replays between two reads of the new tokens


class Batch:
    """What changes from step to step, in tensors that are updated in place."""

    appends = 0  # that Python has made, so without replays

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self.tokens = torch.zeros(rows, capacity, dtype=torch.long, device=device)
        self.length = self.tokens.new_zeros(rows)  # how many of those each row has filled
        self.last = self.tokens.new_zeros(rows, 1)  # each row's newest token
        self.pos = self.tokens.new_zeros(rows)  # that token's position in the window
        self.seed = self.tokens.new_zeros(1)  # for FlashInfer's random numbers

    def load(self, prompts: list[list[int]]) -> Tensor:
        """Begin with these prompts. Return them as a tensor (B, T), padded on the right."""
        idx, lengths = _padded(prompts)
        self.tokens[:, : idx.size(1)] = idx
        self.length[:] = lengths
        torch.sub(self.length, 1, out=self.pos)
        self.seed.random_(2**62)
        return idx

    def read(self, back: Tensor | int, n: int) -> Tensor:
        """`n` tokens of each row (B, n), beginning `back` tokens before that row's end."""
        first = self.length - back  # (B,)
        columns = first[:, None] + torch.arange(n, device=first.device)  # (B, n)
        columns.clamp_(max=self.tokens.size(1) - 1)  # what lies past a row's end is only padding
        return self.tokens.gather(1, columns)

    def draw(self, x: Tensor) -> Tensor:
        """A token (B,) for each row of logits. A subclass may seed each row apart."""
        return _multinomial(x.softmax(1))

    def append(self, token: Tensor, logits: Tensor) -> None:
        """Add a token (B,) to each row. `logits` are those that it was drawn from."""
        self.appends += 1
        self.last.copy_(token[:, None])
        # A graph cannot raise an error, so a row whose logits overflowed records -1 instead.
        finite = logits.amax(1, keepdim=True).abs() < torch.inf
        recorded = self.last.where(finite, -1)
        self.tokens.scatter_(1, self.length[:, None], recorded)  # at tokens[b, length[b]]
        self.length += 1
        self.pos += 1


def capture(step: Callable[[], None], stream: torch.cuda.Stream, pool: Any) -> torch.cuda.CUDAGraph:
    """Take `step` once, and return a graph that takes it again whenever it is replayed."""
    graph = torch.cuda.CUDAGraph()
    # A stream is a queue of GPU work. The default one cannot record, so we use another.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # runs for real and makes a token, while the libraries set themselves up
        with torch.cuda.graph(graph, pool, stream, CAPTURE_MODE):  # waits for it, then records
            step()  # Python runs, but the kernels are only recorded: no second token is made
    return graph


# ---- The loop ----


@dataclass(frozen=True)
class Engine:
    """The parts of the loop that can be swapped. The defaults are nanoGPT's."""

    cache: bool = False
    sampler: Callable[[Tensor, Sampling, Batch], Tensor | None] = sample_by_sorting
    graphs: bool = False
    # For fused kernels and torch.compile, which replace the model's two passes:
    whole_cache: bool = False  # `decode` wants the same cache shape at every length
    prefill: Callable[[GPT, Tensor, Tensor, Cache | None], Tensor] = GPT.prefill
    decode: Callable[[GPT, Tensor, Tensor, Cache], Tensor] = GPT.decode

    def sample(self, logits: Tensor, sampling: Sampling, batch: Batch) -> None:
        """Call the sampler. It appends a token to each row, or returns them for us to append."""
        appends = batch.appends
        token = self.sampler(logits, sampling, batch)
        if token is not None and batch.appends == appends:
            token = torch.as_tensor(token, device=logits.device).flatten()
            if len(token) != len(logits) or token.is_floating_point():
                raise ValueError(f"the sampler must return {len(logits)} token ids, one a row")
            batch.append(token, logits)

    def new_cache(self, decoder: Decoder, rows: int, length: int) -> Cache:
        return decoder.model.new_cache(rows, length)

    def for_model(self, model: GPT) -> Engine:
        """An engine that does not run the model's code may hand a changed model to another."""
        return self


class Decoder:
    """Generates text with one engine. Keep it: it owns the cache, and the graphs that use it."""

    batch: Batch
    cache: Cache  # empty if the engine has none
    graphs: dict[tuple, torch.cuda.CUDAGraph]  # they point into the batch and the cache

    def __init__(self, model: GPT, engine: Engine) -> None:
        self.model = model
        self.engine = engine
        self._set_up_guards()
        self.release()  # no batch, cache or graphs yet

    def loop(self, lengths: set[int], n: int, sampling: Sampling, stride: int) -> Iterator[Tensor]:
        """Yield `n` new tokens a row, in chunks of (B, some). `stream` loads the prompts first.

        `lengths` are those of the rows' windows. The loop keeps count of them itself, because
        asking the GPU would mean waiting for it. A full window drops its `stride` oldest tokens.
        """
        block_size = self.model.config.block_size
        read_every = READ_EVERY if self.engine.graphs else 1
        unread = 0
        for step in range(n):
            if self.cache and step > 0 and max(lengths) <= block_size:
                self.run(self._decode, sampling, self.decode_width(max(lengths)))
            else:
                # The first step, or the window is full and slides. A slide moves every token to a
                # new position, which changes its key and value, so the whole window runs again.
                lengths = {t - stride if t > block_size else t for t in lengths}
                self.run(self._prefill, sampling, self.bucket(max(lengths), least=16), stride)
            lengths = {t + 1 for t in lengths}
            # Reading waits for the GPU, which then idles until the next launch. So read seldom.
            unread += 1
            if step % read_every == 0 or step == n - 1:
                yield self.batch.read(back=unread, n=unread).cpu()  # the newest: (B, unread)
                unread = 0

    def _prefill(self, sampling: Sampling, width: int, stride: int) -> None:
        """Run each row's whole window, padded to `width`, and add a token."""
        batch = self.batch
        # A token that has no position left moves back by `stride`, and its window with it.
        outside = batch.pos == self.model.config.block_size  # (B,)
        batch.pos -= stride * outside
        width = min(width, batch.tokens.size(1))
        idx = batch.read(back=batch.pos + 1, n=width)  # each row's window: (B, width)
        idx.clamp_(min=0)  # the -1 of a row that overflowed is no token id
        logits = self.engine.prefill(self.model, idx, batch.pos, self.cache)
        self.engine.sample(logits, sampling, batch)

    def _decode(self, sampling: Sampling, width: int) -> None:
        """Run each row's newest token against the first `width` slots, and add a token."""
        cache = [kv[:, :, :, :width] for kv in self.cache]  # views: writes reach the real cache
        logits = self.engine.decode(self.model, self.batch.last, self.batch.pos, cache)
        self.engine.sample(logits, sampling, self.batch)

    def bucket(self, width: int, least: int, multiple: int = 1) -> int:
        """Each width needs a graph of its own, so round up to a power of two to have few."""
        if self.engine.graphs:
            width = max(least, 2 ** (width - 1).bit_length())
        return min(round_up(width, multiple), self.model.config.block_size)

    def run(self, step: Callable[..., None], *args: Any) -> None:
        """Take a step. With graphs, record it the first time, and replay it from then on."""
        key = (step.__name__, *args)  # a graph freezes these arguments, so others need another
        if key in self.graphs:
            self.graphs[key].replay()
            return
        with generating(self.device, self.engine.graphs):
            if self.engine.graphs:
                stream = capture_stream(self.device, threading.get_ident())
                self.graphs[key] = capture(lambda: step(*args), stream, self._room_for_a_graph())
            else:
                step(*args)

    # ==== The lesson ends here. ====

    # ---- Guards: a Decoder lives long, and its graphs must never point at stale memory ----

    def _set_up_guards(self) -> None:
        self.owner: Any = None  # marks the stream that is not finished, if there is one
        self._own_lock = threading.RLock()

    def __reduce__(self) -> tuple:
        return type(self), (self.model, self.engine)  # locks and graphs cannot be copied

    @property
    def lock(self) -> threading.RLock:
        """Threads take turns here. A GPU's decoders share it: a capture needs the GPU to itself."""
        device = device_of(self.model)
        if device.type == "cuda":
            return _GPU_LOCKS.setdefault(device, self._own_lock)
        return self._own_lock

    def check_model(self) -> None:
        """Take the engine for the model as it is now, and start afresh if either has changed."""
        with self.lock:
            self.engine = self.engine.for_model(self.model)
            if self.frozen != self._what_graphs_freeze():
                self.owner = None
                self.release()

    @contextmanager
    def claim(self, check_model: bool = True) -> Iterator[None]:
        """Take a turn with the cache and the graphs."""
        with self.lock:
            if self.owner and self.owner[0] != threading.get_ident():
                raise RuntimeError("a Decoder runs one stream at a time, and another thread has it")
            self.owner = None
            if check_model:
                self.check_model()
            yield

    def stream(
        self, prompts: Sequence[Sequence[int]], n: int, sampling: Sampling, stride: int = 1
    ) -> Iterator[Tensor]:
        """Load the prompts, which may differ in length, and run `loop` with everything checked."""
        config = self.model.config
        check("max_new_tokens", n, 0)
        check("stride", stride, 1, config.block_size)
        windows = [list(prompt[-config.block_size :]) for prompt in prompts]
        if not windows or not all(windows) or not hasattr(windows[0][0], "__index__"):
            raise ValueError("generation needs at least one prompt, and in each an int or more")
        lengths = {len(window) for window in windows}
        with self.claim():
            self.reserve(len(windows), max(lengths) + n)
            idx = self.batch.load(windows)
            for token in idx.aminmax():
                check("a token id", int(token), 0, config.unpadded_vocab_size - 1)
            self.owner = me = (threading.get_ident(), object())
        chunks = self.loop(lengths, n, sampling, stride)
        try:
            while n > 0:
                with self.lock:  # not held while the caller has the chunk
                    if self.owner is not me:
                        raise RuntimeError("a Decoder runs one stream at a time, and began another")
                    chunk = next(chunks)
                    self._check_finite(chunk)
                n -= chunk.size(1)
                yield chunk
        finally:
            if self.owner is me:
                self.owner = None

    def _check_finite(self, tokens: Tensor) -> None:
        if tokens.min() < 0:
            self.release()  # the cache may hold NaN
            raise FloatingPointError(f"the logits overflow {dtype_of(self.model)}: try bfloat16")

    @torch.inference_mode(False)  # or the tensors could not be updated outside that mode
    def reserve(self, rows: int, length: int) -> None:
        """Make room for `rows` texts of `length` tokens. What fits is kept, with its graphs."""
        if rows != len(self.batch.tokens) or length > self.batch.tokens.size(1):
            self.release()
            capacity = round_up(length, 8)
            self.batch = Batch(rows, capacity, self.device)
            if self.engine.cache:
                self.cache = self.engine.new_cache(self, rows, capacity)

    def release(self) -> None:
        """Free the batch and the cache, and with them the graphs that point there."""
        self.device = device_of(self.model)
        self.attached: dict[str, Any] = {}  # what others keep here, to go when the graphs go
        self.graphs = {}
        self.graph_weights: list[Tensor] = []
        self.cache = []
        self.batch = Batch(0, 0, self.device)
        self.frozen = self._what_graphs_freeze()

    def _what_graphs_freeze(self) -> tuple:
        addresses = [p.data_ptr() for p in weights_of(self.model)]
        return addresses, self.engine, self.model.training, repr(self.model.config)

    def _room_for_a_graph(self) -> Any:
        """Drop the oldest graph if there are too many. Return the memory pool that all share."""
        if not self.graphs:  # a weight that is replaced must stay for as long as a graph reads it
            self.graph_weights = [p.data for p in weights_of(self.model)]
        graphs = list(self.graphs.items())
        if len(graphs) == MAX_GRAPHS:
            del self.graphs[graphs[0][0]]
        return graphs[-1][1].pool() if graphs else None

    def decode_width(self, longest: int) -> int:
        """How many slots a decode step is shown. Attention is fastest on a multiple of 8."""
        if self.engine.whole_cache:
            return self.model.config.block_size
        return self.bucket(longest, least=64, multiple=8)


MAX_GRAPHS = 96  # that one Decoder keeps
_GPU_LOCKS: dict[torch.device, threading.RLock] = {}


def device_of(model: GPT) -> torch.device:
    return model.transformer.wpe.weight.device


def dtype_of(model: GPT) -> torch.dtype:
    """That of its activations. Its matrices may be stored in a narrower one."""
    return model.transformer.wpe.weight.dtype


def weights_of(model: GPT) -> list[Tensor]:
    """As model.parameters(), which is slow enough to delay the first token."""
    modules: list[Any] = [model]
    for module in modules:
        modules += module._modules.values()
    return [p for module in modules for p in module._parameters.values() if p is not None]


def widen(model: GPT) -> None:
    """Store a float32 model's float16 tensors in float32, in place.

    The fused engine keeps a CPU's matrices in float16. torch is slow on those, and an optimizer
    turns them into NaN.
    """
    if dtype_of(model) != torch.float32:
        return
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype == torch.float16:
            with torch.inference_mode(False):
                tensor.data = tensor.data.float()


def check(name: str, value: Any, low: float, high: float = torch.inf, whole: bool = True) -> Any:
    """Refuse a value that is out of range, or no number, or with `whole`, no integer."""
    is_number = hasattr(value, "__index__" if whole else "__float__")
    if not is_number or isinstance(value, bool) or not low <= value <= high:
        kind = "whole number" if whole else "number"
        raise ValueError(f"{name} must be a {kind} from {low} to {high}, not {value!r}")
    return value


def _check_config(config: GPTConfig) -> None:
    if config.n_embd % config.n_head:
        raise ValueError(f"n_embd must be a multiple of n_head: {config}")
    if config.gelu not in GELUS.values():
        raise ValueError(f"gelu must be 'exact' or 'tanh': {config}")


def _check_sampling(sampling: Sampling) -> None:
    check("temperature", sampling.temperature, 0, 1e30, whole=False)
    if sampling.top_k is not None:
        check("top_k", sampling.top_k, 0)
    if sampling.top_p is not None:
        check("top_p", sampling.top_p, 0, 1, whole=False)


# ---- Tuning ----

# Not cuDNN, torch's first choice on Hopper: it plans for about 0.1 s at every new length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


_ATTENTION_LOCK = threading.RLock()


@contextmanager
def _attention_without_cudnn() -> Iterator[None]:
    """The setting is global, so two threads at once would restore each other's value."""
    with _ATTENTION_LOCK, sdpa_kernel(ATTENTION):
        yield


@contextmanager
def generating(device: torch.device, graphs: bool = False) -> Iterator[None]:
    """torch's settings for a step."""
    with (
        torch.inference_mode(not graphs),
        torch.no_grad(),
        _attention_without_cudnn() if device.type == "cuda" else nullcontext(),
        torch.autocast(device.type, enabled=False),  # it would cast every weight at every step
        torch.cuda.device(device if device.type == "cuda" else -1),
    ):
        yield


CAPTURE_MODE = "thread_local"  # in the default mode, CUDA calls in other threads spoil a capture


@functools.cache
def capture_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """One for each thread and no more, because cuBLAS keeps memory for every stream."""
    return torch.cuda.Stream(device)


def _matmuls_are_faster(q: Tensor) -> bool:
    """torch's attention kernel pads a lone query to 64, which costs much when heads are many."""
    if not q.is_cuda or q.size(0) * q.size(1) < 1024:
        return False
    # Before Ampere, bmm cannot give a float32 result for bfloat16.
    return q.dtype != torch.bfloat16 or torch.cuda.get_device_capability(q.device) >= (8, 0)


def _attend_by_matmuls(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    B, H, _, D = q.shape
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT, out_dtype=torch.float32)
    scores = mask.add(scores.view(B, H, 1, -1), alpha=D**-0.5)  # (B, H, 1, S)
    return scores.softmax(3).to(v.dtype) @ v


def _multinomial(probs: Tensor) -> Tensor:
    """A draw (B,) from each row, without the checks that cost torch.multinomial several kernels.

    Divide each probability by its own exponential random number. The chance that a token then has
    the largest value is exactly its probability.
    """
    uniform = torch.rand_like(probs).clamp_(min=1e-30)
    exponential = uniform.log_().neg_()
    return probs.div_(exponential).argmax(1)


def _padded(prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
    """The prompts (B, T) and their lengths (B,). An array is faster than torch.tensor on lists."""
    width = max(map(len, prompts))
    flat = array("q")
    for prompt in prompts:
        padding = [0] * (width - len(prompt))
        flat.fromlist(prompt + padding + [len(prompt)])
    table = torch.frombuffer(flat, dtype=torch.long).view(len(prompts), width + 1)
    return table[:, :width], table[:, width]


def round_up(n: Any, multiple: int) -> Any:
    return (n + multiple - 1) // multiple * multiple


def _prepare_for_inference(model: GPT, device: torch.device, dtype: torch.dtype) -> GPT:
    """Move and cast in place, with logits near zero and a vocabulary of aligned length."""
    config = model.config
    wte = model.transformer.wte.weight
    wpe = model.transformer.wpe.weight
    # GPT-2's logits lie near -100, where 16-bit floats are coarse. Taking the mean out of wte
    # shifts all logits alike, which softmax ignores. Adding it to wpe keeps wte + wpe the same.
    mean = wte.data[: config.n_tokens].mean(0)
    wte.data = wte.data - mean
    wpe.data = wpe.data + mean
    model.centre = model.centre + mean.cpu()
    if device.type == "cuda":  # whose kernels are faster on rows of logits that are aligned
        config.n_tokens = config.unpadded_vocab_size
        config.vocab_size = round_up(len(wte), 64)
        wte.data = F.pad(wte.data, (0, 0, 0, config.vocab_size - len(wte)))
    return model.to(device, dtype).eval()


# ---- Checkpoints ----

GELUS: dict[str, str] = {
    "gelu": "exact",
    "gelu_new": "tanh",
    "gelu_fast": "tanh",
    "gelu_pytorch_tanh": "tanh",
}


def _empty_embedding(rows: int, width: int) -> nn.Embedding:
    """nn.Embedding's own constructor would fill it with random numbers, only to be overwritten."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)


def _read_with_transformers(name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """GPTConfig's fields, and a state dict."""
    from transformers import GPT2LMHeadModel

    try:
        theirs, report = GPT2LMHeadModel.from_pretrained(name, output_loading_info=True)
    except Exception as error:  # the hub and each file format have errors of their own
        raise ValueError(f"expected a GPT-2 in {name}: {error}") from error
    c = theirs.config
    tied = torch.equal(theirs.lm_head.weight, theirs.transformer.wte.weight)
    plain_attention = c.scale_attn_weights and not c.scale_attn_by_inverse_layer_idx
    if report["missing_keys"] or not tied or not plain_attention:
        raise ValueError(f"expected a GPT-2 in {name}: all weights, a tied head, plain attention")
    fields = {
        "block_size": c.n_positions,
        "vocab_size": c.vocab_size,
        "n_layer": c.n_layer,
        "n_head": c.n_head,
        "n_embd": c.n_embd,
        "gelu": GELUS.get(c.activation_function, c.activation_function),
        "eps": c.layer_norm_epsilon,
        "n_inner": c.n_inner,
    }
    # Their blocks store matrices as (in, out), and nn.Linear wants (out, in).
    weights = {key: w.t() if ".c_" in key else w for key, w in theirs.state_dict().items()}
    return fields, weights


def _with_our_fields(model: GPT, state: Any) -> Any:
    """nanoGPT's train.py does not save our config fields, but it saves a state dict's metadata."""
    fields = {name: getattr(model.config, name) for name in ("gelu", "eps", "n_inner")}
    getattr(state, "_metadata", {})["gpt"] = fields
    return state


def _take_our_fields(model: GPT, state: Any) -> None:
    """Apply what `_with_our_fields` noted, to a model that train.py built without it."""
    config = model.config
    n_inner = config.n_inner
    vars(config).update(getattr(state, "_metadata", {}).get("gpt", {}))
    model.transformer.ln_f.eps = config.eps
    for block in model.transformer.h:
        block.ln_1.eps = block.ln_2.eps = config.eps
        if config.n_inner != n_inner:
            block.mlp = MLP(config).to(device_of(model), dtype_of(model)).train(model.training)


def _centred_like(model: GPT, state: Any) -> tuple[Any, Tensor]:
    """New weights as `for_inference` would leave them, if it was applied to the model.

    Also returns the model's new centre.
    """
    wte_key, wpe_key = "transformer.wte.weight", "transformer.wpe.weight"
    config = model.config
    if model.centre.dim() == 0 or wte_key not in state or wpe_key not in state:
        return state, model.centre
    wte = state[wte_key].float()
    if wte.shape[1:] != model.centre.shape or len(wte) < config.unpadded_vocab_size:
        return state, model.centre  # torch will say what does not fit
    mean = wte[: config.n_tokens].mean(0)
    rounding = max(torch.finfo(state[wte_key].dtype).eps, torch.finfo(torch.float16).eps) / 2
    is_centred = mean.norm() < rounding * wte.norm() / len(wte) ** 0.5
    own = model.transformer.wte.weight  # which is off centre after training, or rounding to 8 bits
    if is_centred or (wte.shape == own.shape and torch.equal(wte.to(own), own)):
        return state, model.centre
    wte = wte - mean
    if round_up(len(wte), 64) == config.vocab_size:
        wte = F.pad(wte, (0, 0, 0, config.vocab_size - len(wte)))
    centred = {wte_key: wte, "lm_head.weight": wte, wpe_key: state[wpe_key] + mean}
    return {**state, **centred}, mean.cpu()


# ---- Old names ----

with suppress(ImportError):  # this file also works alone
    from nanogpt_inference.old_names import moved_out_of, open_old_pickles

    __getattr__ = functools.partial(moved_out_of, "model")
    open_old_pickles(GPT, LayerNorm)
