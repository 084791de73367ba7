"""Continuous batching: when a text ends, the next prompt takes its row.

A decode pass reads every weight once, however many rows it serves, so an empty row is a token
wasted. Static batching waits for the longest text of a batch before it begins the next batch.
Continuous batching waits for nothing. All that it needs is a position for each row.
"""

import sys
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the clone

from nanogpt_inference import load
from nanogpt_inference.model import GPT

ROWS = 3
# A prompt, and how many tokens follow it. In real use a text ends when the model says so, and so
# nobody could have sorted them by length beforehand.
REQUESTS = [
    ("Once upon a time", 26),
    ("The capital of Spain is", 4),
    ("Hello, my name is", 8),
    ("To make bread, you need", 6),
    ("The sea", 22),
    ("Two plus two is", 3),
    ("In the morning", 9),
    ("My favourite colour is", 5),
    ("The best way to learn is", 18),
]


@dataclass
class Sequence:
    """One text, from its prompt to its end."""

    name: str
    prompt: list[int]
    max_new_tokens: int  # at least 2: the prefill makes one, and a decode pass follows it
    tokens: list[int] = field(default_factory=list)  # the new ones


@torch.no_grad()
def serve(model: GPT, sequences: list[Sequence], continuous: bool) -> list[str]:
    """Give each sequence its greedy tokens. Return who had each row in each decode pass."""
    longest = max(len(s.prompt) + s.max_new_tokens for s in sequences)
    cache = model.new_cache(ROWS, longest)
    waiting = deque(sequences)
    running: dict[int, Sequence] = {}  # by row
    timeline = [""] * ROWS

    while waiting or running:
        # Admit: prefill a prompt into each free row. The row's last owner left keys and values
        # there, but they are either overwritten or hidden by decode's mask.
        if continuous or not running:
            for row in range(ROWS):
                if waiting and row not in running:
                    running[row] = s = waiting.popleft()
                    own_cache = [kv[:, row : row + 1] for kv in cache]  # views
                    last = torch.tensor([len(s.prompt) - 1])
                    logits = model.prefill(torch.tensor([s.prompt]), last, own_cache)
                    s.tokens.append(int(logits.argmax()))

        # Decode: one pass for all rows, each at its own position. An empty row runs token 0 at
        # position 0, and nobody looks at its result.
        idx = torch.zeros(ROWS, 1, dtype=torch.long)
        pos = torch.zeros(ROWS, dtype=torch.long)
        for row, s in running.items():
            idx[row] = s.tokens[-1]
            pos[row] = len(s.prompt) + len(s.tokens) - 1
        tokens = model.decode(idx, pos, cache).argmax(1).tolist()
        for row, s in running.items():
            s.tokens.append(tokens[row])
        for row in range(ROWS):
            timeline[row] += running[row].name if row in running else "-"

        # Retire: a text that has ended frees its row.
        running = {row: s for row, s in running.items() if len(s.tokens) < s.max_new_tokens}
    return timeline


def main() -> None:
    gpt = load("gpt2", device="cpu", dtype="float32", engine="kv_cache")
    model, tokenizer = gpt.model, gpt.tokenizer
    results = []
    for continuous in (False, True):
        sequences = [
            Sequence(chr(ord("A") + i), tokenizer.encode(prompt), max_new_tokens)
            for i, (prompt, max_new_tokens) in enumerate(REQUESTS)
        ]
        began = time.perf_counter()
        timeline = serve(model, sequences, continuous)
        seconds = time.perf_counter() - began

        passes = len(timeline[0])
        empty = "".join(timeline).count("-") / (ROWS * passes)
        name = "continuous" if continuous else "static"
        print(f"{name}: {passes} decode passes, {empty:.0%} of the rows empty, {seconds:.1f} s")
        for row, names in enumerate(timeline):
            print(f"  row {row}  {names}")
        results.append([s.tokens for s in sequences])
    assert results[0] == results[1], "the texts differ"
    print("the texts agree")


if __name__ == "__main__":
    main()
