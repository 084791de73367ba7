"""A fork of nanoGPT with many edits to choose from. Tests copy it to a folder, as its model.py."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

END = 0  # of a document
LOUDNESS = 1.0


@dataclass
class GPTConfig:
    block_size: int = 24
    vocab_size: int = 40
    n_layer: int = 2
    n_head: int = 4
    n_embd: int = 32
    dropout: float = 0.0
    bias: bool = False
    edits: tuple = ()
    window: int = 5


def norm(c):
    return nn.RMSNorm(c.n_embd) if "rms" in c.edits else nn.LayerNorm(c.n_embd, bias=c.bias)


class Rotary(nn.Module):
    """It keeps its table for the latest length, as many do."""

    def __init__(self, D, in_place):
        super().__init__()
        self.in_place, self.length = in_place, None
        self.register_buffer("speeds", 1e4 ** -torch.arange(0, 1, 2 / D), persistent=False)

    def forward(self, x):
        T = x.size(2)
        if T != self.length:
            self.length = T
            self.angles = torch.arange(T, device=x.device).type_as(self.speeds).outer(self.speeds)
        cos, sin = self.angles.cos().to(x), self.angles.sin().to(x)
        a, b = x.chunk(2, -1)
        if not self.in_place:
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
        y = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        y[..., 0::2] = a * cos - b * sin
        y[..., 1::2] = a * sin + b * cos
        return y


class Attention(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.config, self.D = c, c.n_embd // c.n_head
        keys = c.n_embd // 2 if "grouped" in c.edits else c.n_embd
        values = 2 * keys if "wide values" in c.edits else keys
        self.widths = [c.n_embd, keys, values]
        self.c_attn = nn.Linear(c.n_embd, sum(self.widths), c.bias)
        self.c_proj = nn.Linear(c.n_embd * values // keys, c.n_embd, c.bias)
        if {"rotary", "rotary in place"} & set(c.edits):
            self.rotary = Rotary(self.D, "rotary in place" in c.edits)
        if "learnt bias" in c.edits:
            self.by_distance = nn.Parameter(torch.zeros(c.n_head, c.block_size))

    def mask(self, idx):
        c, pos = self.config, torch.arange(idx.size(1), device=idx.device)
        back = pos[:, None] - pos
        if "window" in c.edits:
            return (back >= 0) & (back < c.window)
        if "causal mask" in c.edits:
            return back >= 0
        if "learnt bias" in c.edits:
            return self.by_distance[:, back.abs()].masked_fill(back < 0, -math.inf)
        if "documents" in c.edits:
            document = (idx == END).cumsum(1)
            return ((back >= 0) & (document[:, :, None] == document[:, None]))[:, None]
        return None

    def forward(self, x, idx):
        edits = self.config.edits
        B, T, _ = x.size()
        q, k, v = self.c_attn(x).split(self.widths, dim=2)
        heads = k.size(2) // self.D
        q = q.view(B, T, -1, self.D).transpose(1, 2)
        k, v = (t.view(B, T, heads, -1).transpose(1, 2) for t in (k, v))
        if hasattr(self, "rotary"):
            q, k = self.rotary(q), self.rotary(k)
        if "qk norm" in edits:
            q, k = F.rms_norm(q, [self.D]), F.rms_norm(k, [self.D])
        if "by hand" in edits:
            later = torch.ones(T, T, dtype=torch.bool, device=x.device).triu(1)
            y = (q @ k.mT / self.D**0.5).masked_fill(later, -math.inf).softmax(-1) @ v
        else:
            mask = self.mask(idx)
            options = {"is_causal": mask is None and "sees ahead" not in edits}
            options |= {
                "enable_gqa": "grouped" in edits,
                "scale": 0.9 if "scale" in edits else None,
            }
            y = F.scaled_dot_product_attention(q, k, v, mask, **options)
            if "differential" in edits:
                y = y - F.scaled_dot_product_attention(q[..., :4], k[..., :4], v, mask, **options)
        return self.c_proj(y.transpose(1, 2).contiguous().view(B, T, -1))


class MLP(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.config = c
        self.c_fc = nn.Linear(c.n_embd, (8 if "swiglu" in c.edits else 4) * c.n_embd, c.bias)
        self.c_proj = nn.Linear(4 * c.n_embd, c.n_embd, c.bias)

    def forward(self, x):
        edits = self.config.edits
        x = self.c_fc(x)
        if "swiglu" in edits:
            gate, x = x.chunk(2, -1)
            return self.c_proj(F.silu(gate) * x)
        if "routing" in edits:
            chosen = x[..., 0] > 0
            x[chosen] = x[chosen].flip(-1)
        x = x.relu().square() if "relu2" in edits else F.gelu(x)
        return F.dropout(self.c_proj(x), self.config.dropout, self.training)


class Block(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.config = c
        self.ln_1, self.attn, self.ln_2, self.mlp = norm(c), Attention(c), norm(c), MLP(c)

    def forward(self, x, idx):
        edits = self.config.edits
        if "shift" in edits:
            x = x + F.pad(x, (0, 0, 1, -1))
        if "shift by index" in edits:
            x = x + x[:, (torch.arange(x.size(1), device=x.device) - 1).clamp(min=0)]
        if "loop" in edits:
            x = torch.stack([x[:, t] + x[:, max(0, t - 1)] for t in range(x.size(1))], 1)
        x = x + self.attn(self.ln_1(x), idx)
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.config = c
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(c.vocab_size, c.n_embd)})
        if "no wpe" not in c.edits:
            self.transformer.wpe = nn.Embedding(c.block_size, c.n_embd)
        self.transformer.h = nn.ModuleList(Block(c) for _ in range(c.n_layer))
        self.transformer.ln_f = norm(c)
        self.lm_head = nn.Linear(c.n_embd, c.vocab_size, bias=False)
        if "untied" not in c.edits:
            self.lm_head.weight = self.transformer.wte.weight
        print("A fork is built")

    def forward(self, idx, targets=None):
        net, edits = self.transformer, self.config.edits
        assert idx.size(1) <= self.config.block_size
        pos = torch.arange(idx.size(1), device=idx.device)
        if "positions restart" in edits:  # after an id that no test text need hold
            pos = pos - (pos * (idx == 37)).cummax(1).values
        x = net.wte(idx)
        if "wpe" in net and "rotary" not in edits:
            x = x + net.wpe(pos)
        for block in net.h:
            x = block(x, idx)
        x = net.ln_f(x)
        assert "checked" not in edits or x.isfinite().all()
        wants_all = targets is not None or "only logits" in edits
        logits = LOUDNESS * self.lm_head(
            x if wants_all else x[:, -1 if "flat" in edits else [-1], :]
        )
        if "cap" in edits or ("cap when sampling" in edits and targets is None):
            logits = 30 * (logits / 30).tanh()
        if targets is None:
            return logits if "only logits" in edits else (logits, None)
        loss = F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))
        return loss if "only logits" in edits else (logits, loss)
