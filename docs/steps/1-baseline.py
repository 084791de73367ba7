"""GPT-2, with nanoGPT's classes and methods in its order. It needs only torch.

Our sample.py runs the model and the sampler as you edit them here, with a loader and a loop of its
own. `from_pretrained`, and `generate` with its loop, serve nanoGPT's scripts and yours.

Shapes: B rows in the batch, T tokens a row, C channels, H heads of size D, V token ids.
"""

from __future__ import annotations

from collections.abc import Iterator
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

    def forward(self, x: Tensor) -> Tensor:
        """Each token looks at itself and the tokens before it: (B, T, C) -> (B, T, C)."""
        B, T, C = x.shape
        qkv = self.c_attn(x).view(B, T, 3, self.config.n_head, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # queries, keys and values: (B, H, T, D) each
        dropout = self.config.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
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

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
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

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        x = self.hidden(idx)  # (B, T, C)
        if targets is None:  # then only the last token's logits are wanted
            x = x[:, -1:]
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
    ) -> Tensor:
        """The prompts `idx` (B, T), each followed by `max_new_tokens` new tokens."""
        if idx.numel() == 0 or max_new_tokens < 0:
            raise ValueError("generate needs a prompt, and max_new_tokens of 0 or more")
        sampling = Sampling(temperature, top_k)
        with generating(idx.device):
            for _ in range(max_new_tokens):
                window = idx[:, -self.config.block_size :]
                logits, _ = self(window)  # the whole window runs, for one token
                token = sample_by_sorting(logits[:, -1], sampling)
                idx = torch.cat([idx, token[:, None]], dim=1)
        return idx

    def hidden(self, idx: Tensor) -> Tensor:
        """The first half of `forward`: token ids (B, T) -> vectors (B, T, C)."""
        net = self.transformer
        T = idx.size(1)
        if T > self.config.block_size:
            raise ValueError(f"{T} tokens do not fit in block_size {self.config.block_size}")
        positions = torch.arange(T, device=idx.device)[None]  # (1, T)
        x = net.drop(net.wte(idx) + net.wpe(positions))
        for block in net.h:
            x = block(x)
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


# ---- Sampling ----


@dataclass(frozen=True)
class Sampling:
    """The settings, in the order in which they apply. Equal logits are kept or dropped together."""

    temperature: float = 1.0
    top_k: int | None = None

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and (self.top_k or 0) >= 0):
            raise ValueError(f"no setting may be negative: {self}")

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
    return torch.multinomial(x.softmax(1), 1)[:, 0]


# The ways in which torch may attend. Its first choice on an H100, cuDNN, stalls at each new length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def generating(device: torch.device) -> Iterator[None]:
    """torch's settings for a step."""
    with (
        torch.inference_mode(),
        sdpa_kernel(ATTENTION) if device.type == "cuda" else nullcontext(),
        torch.autocast(device.type, enabled=False),  # it would cast every weight at every step
        torch.cuda.device(device if device.type == "cuda" else -1),
    ):
        yield
