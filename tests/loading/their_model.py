"""A model such as a researcher has: nanoGPT's tensors and interface, and none of our code."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F


def layer(C, bias):
    attn = {"c_attn": nn.Linear(C, 3 * C, bias), "c_proj": nn.Linear(C, C, bias)}
    mlp = {"c_fc": nn.Linear(C, 4 * C, bias), "c_proj": nn.Linear(4 * C, C, bias)}
    norms = {name: nn.LayerNorm(C, bias=bias) for name in ("ln_1", "ln_2")}
    return nn.ModuleDict(norms | {"attn": nn.ModuleDict(attn), "mlp": nn.ModuleDict(mlp)})


def rotated(x):
    T, D = x.shape[-2:]
    angles = torch.arange(T)[:, None] * 10000 ** (-torch.arange(0, D, 2) / D)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class TheirGPT(nn.Module):
    """`edit` changes the code and keeps the tensors."""

    def __init__(self, edit=None, vocab_size=40, bias=False, C=32):
        super().__init__()
        self.edit = edit
        self.config = SimpleNamespace(n_head=2, block_size=32, vocab_size=vocab_size)
        self.transformer = nn.ModuleDict()
        self.transformer.wte = nn.Embedding(vocab_size, C)
        self.transformer.wpe = nn.Embedding(32, C)
        self.transformer.h = nn.ModuleList(layer(C, bias) for _ in range(2))
        self.transformer.ln_f = nn.LayerNorm(C, bias=bias)
        self.lm_head = nn.Linear(C, vocab_size, bias=False)
        self.lm_head.weight = self.transformer.wte.weight
        for p in self.parameters():
            if p.dim() == 2:
                nn.init.normal_(p, std=0.02)

    def forward(self, idx, targets=None):
        net = self.transformer
        x = F.dropout(net.wte(idx) + net.wpe.weight[: idx.size(1)], 0.1, self.training)
        for block in net.h:
            qkv = block.attn.c_attn(block.ln_1(x))
            q, k, v = qkv.unflatten(2, (3, self.config.n_head, -1)).permute(2, 0, 3, 1, 4)
            if self.edit == "rotary":
                q, k = rotated(q), rotated(k)
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block.attn.c_proj(y.transpose(1, 2).flatten(2))
            x = x + block.mlp.c_proj(self.activation(block.mlp.c_fc(block.ln_2(x))))
        logits = self.lm_head(net.ln_f(x))
        if targets is None:
            return logits[:, -1:], None
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def activation(self, x):
        if self.edit == "relu2":
            return x.relu().square()
        return F.gelu(x, approximate="tanh" if self.edit == "tanh" else "none")


def training(model, steps):
    """Teach it to count in threes, and yield after each step."""
    device = model.lm_head.weight.device
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(steps):
        text = (torch.randint(40, (8, 1)) + 3 * torch.arange(33)).to(device) % 40
        model(text[:, :-1], text[:, 1:].contiguous())[1].backward()
        optimizer.step()
        optimizer.zero_grad()
        yield step
