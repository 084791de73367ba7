"""Speculative decoding: guess the next few tokens, and check them all in one pass.

A pass over a few tokens reads the weights once, as a pass over one token does, so it takes little
longer. Text must still be made in order, but a guess at it can be checked all at once. We keep the
guesses that the model would have made itself, so bad guesses cost time and never change the text.
"""

import sys
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the clone

from nanogpt_inference import load
from nanogpt_inference.model import GPT, Cache

PROMPT = "The best way to learn is"
NEW_TOKENS = 60
GUESSES = 4  # the most in one pass


def guess(text: list[int]) -> list[int]:
    """Text repeats itself. So find its last two tokens earlier on, and copy what followed there."""
    for end in reversed(range(2, len(text))):
        if text[end - 2 : end] == text[-2:]:
            return text[end : end + GUESSES]
    return []


def extend(model: GPT, tokens: list[int], start: int, cache: Cache) -> Tensor:
    """As `GPT.decode`, for several tokens of one row, from position `start` on: logits (T, V)."""
    net = model.transformer
    T = len(tokens)
    end = start + T
    pos = torch.arange(start, end)
    visible = torch.arange(end) <= pos[:, None]  # (T, end): a token sees the slots up to its own
    x = net.wte(torch.tensor(tokens)) + net.wpe(pos)  # (T, C)
    for block, kv in zip(net.h, cache, strict=True):
        qkv = block.attn.c_attn(block.ln_1(x))
        q, k, v = qkv.view(T, 3, model.config.n_head, -1).permute(1, 2, 0, 3)  # (H, T, D) each
        kv[0, 0, :, start:end] = k
        kv[1, 0, :, start:end] = v
        k, v = kv[:, 0, :, :end]  # of all tokens so far
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        x = x + block.attn.c_proj(y.transpose(0, 1).reshape(T, -1))
        x = x + block.mlp(block.ln_2(x))
    return model.head(x)


@torch.no_grad()
def speculate(model: GPT, prompt: list[int], n: int) -> list[list[int]]:
    """`n` greedy tokens after the prompt, in a list for each pass that made them."""
    length = len(prompt) + n
    cache = model.new_cache(1, length)
    logits = model.prefill(torch.tensor([prompt]), torch.tensor([len(prompt) - 1]), cache)
    passes = [[int(logits.argmax())]]
    text = prompt + passes[0]

    while len(text) < length:
        guesses = guess(text)[: length - len(text) - 1]
        logits = extend(model, text[-1:] + guesses, len(text) - 1, cache)
        chosen = logits.argmax(1).tolist()  # chosen[i] follows the text and its first i guesses

        kept = 0
        while kept < len(guesses) and guesses[kept] == chosen[kept]:
            kept += 1
        # After the right guesses comes the model's own token, so every pass makes at least one.
        # A wrong guess needs no undoing: its slot is written again before anything looks at it.
        passes.append(guesses[:kept] + [chosen[kept]])
        text = text + passes[-1]
    return passes


def main() -> None:
    gpt = load("gpt2", device="cpu", dtype="float32", engine="kv_cache")
    model, tokenizer = gpt.model, gpt.tokenizer
    prompt = tokenizer.encode(PROMPT)

    began = time.perf_counter()
    idx = model.generate(torch.tensor([prompt]), NEW_TOKENS, temperature=0)
    expected = idx[0, len(prompt) :].tolist()
    print(f"a token a pass: {len(expected)} passes, {time.perf_counter() - began:.1f} s")

    began = time.perf_counter()
    passes = speculate(model, prompt, NEW_TOKENS)
    print(f"with guesses: {len(passes)} passes, {time.perf_counter() - began:.1f} s")
    print("a bar ends each pass:", repr("".join(tokenizer.decode(new) + "|" for new in passes)))

    assert [token for new in passes for token in new] == expected, "the texts differ"
    print("the texts agree")


if __name__ == "__main__":
    main()
