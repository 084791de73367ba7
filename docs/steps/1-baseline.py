"""GPT-2, with nanoGPT's classes and methods in its order. It needs only torch.

Shapes: B rows in the batch, T tokens a row, C channels, H heads of size D, V token ids.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.c_attn(x)  # each token's query, key and value, side by side
        y = self.attend(qkv)
        y = self.c_proj(y)
        return self.resid_dropout(y)

    def attend(self, qkv: Tensor) -> Tensor:
        """Each token looks at itself and the tokens before it: (B, T, 3C) -> (B, T, C)."""
        B, T, _ = qkv.shape
        heads = qkv.view(B, T, 3, self.config.n_head, -1)  # (B, T, 3, H, D)
        q, k, v = heads.permute(2, 0, 3, 1, 4)  # (B, H, T, D) each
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

    def forward(self, x: Tensor) -> Tensor:
        x = self.c_fc(x)
        x = F.gelu(x, approximate="tanh" if self.config.gelu == "tanh" else "none")
        x = self.c_proj(x)
        return self.dropout(x)


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.ln_1 = LayerNorm(config.n_embd, config.bias, config.eps)
        self.attn = CausalSelfAttention(config)
        self.ln_2 = LayerNorm(config.n_embd, config.bias, config.eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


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


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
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

    @torch.no_grad()
    def generate(
        self,
        idx: Tensor,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
    ) -> Tensor:
        """The prompts `idx` (B, T), each followed by `max_new_tokens` new tokens."""
        sampling = Sampling(temperature, top_k)
        for _ in range(max_new_tokens):
            window = idx[:, -self.config.block_size :]
            logits = self.head(self.hidden(window)[:, -1])  # the whole window runs, for one token
            token = sample_by_sorting(logits, sampling)
            idx = torch.cat([idx, token[:, None]], dim=1)
        return idx

    def hidden(self, idx: Tensor) -> Tensor:
        """The one pass through the blocks: token ids (B, T) -> vectors (B, T, C)."""
        net = self.transformer
        T = idx.size(1)
        if T > self.config.block_size:
            raise ValueError(f"{T} tokens do not fit in block_size {self.config.block_size}")
        positions = torch.arange(T, device=idx.device)
        x = net.drop(net.wte(idx) + net.wpe(positions))
        for block in net.h:
            x = block(x)
        return x

    def head(self, x: Tensor) -> Tensor:
        """Vectors (..., C) -> logits (..., V)."""
        logits = self.lm_head(self.transformer.ln_f(x))
        return logits


# ---- Sampling ----


@dataclass(frozen=True)
class Sampling:
    """The settings, in the order in which they apply. Equal logits are kept or dropped together."""

    temperature: float = 1.0
    top_k: int | None = None

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5  # dividing by less would overflow


def sample_by_sorting(logits: Tensor, sampling: Sampling) -> Tensor:
    """Draw each row's next token (B,) from its logits (B, V)."""
    if sampling.greedy:
        return logits.argmax(1)
    V = logits.size(1)
    k = min(sampling.top_k or V, V)
    x = logits.float() / sampling.temperature
    if k < V:
        best, ids = x.topk(k)  # (B, k), likeliest first; with k = V this sorts the whole row
        x.masked_fill_(x < best[:, -1:], -torch.inf)
    token = torch.multinomial(x.softmax(1), 1)[:, 0]
    return token


# ---- The lesson ends here. ----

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
