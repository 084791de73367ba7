"""Prefix caching: prompts that begin alike run that beginning once.

A token's key and value depend only on the tokens up to it. So where prompts have the same prefix,
the cache holds the same numbers for it, and whoever comes second can use those of the first.
"""

import sys
import time
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the clone

from nanogpt_inference import load
from nanogpt_inference.model import GPT

# Every question comes after the same examples, which show the model what kind of answer is wanted.
EXAMPLES = {
    "Norway": "Oslo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Cuba": "Havana",
    "Ireland": "Dublin",
    "Austria": "Vienna",
    "Thailand": "Bangkok",
    "Portugal": "Lisbon",
    "Canada": "Ottawa",
    "Poland": "Warsaw",
    "Iran": "Tehran",
}
QUESTIONS = ["France", "Japan", "Spain", "Russia", "Greece", "Germany"]


def prefix_length(prompts: list[list[int]]) -> int:
    """How many first tokens all have in common. Each keeps its last one, for the logits."""
    length = 0
    most = min(len(prompt) for prompt in prompts) - 1
    while length < most and len({prompt[length] for prompt in prompts}) == 1:
        length += 1
    return length


@torch.no_grad()
def each_alone(model: GPT, prompts: list[list[int]]) -> tuple[Tensor, int]:
    """The logits after each prompt (B, V), and how many tokens ran."""
    cache = model.new_cache(1, max(len(prompt) for prompt in prompts))
    results = []
    ran = 0
    for prompt in prompts:
        last = torch.tensor([len(prompt) - 1])
        results.append(model.prefill(torch.tensor([prompt]), last, cache))
        ran += len(prompt)
    return torch.cat(results), ran


@torch.no_grad()
def with_shared_prefix(model: GPT, prompts: list[list[int]]) -> tuple[Tensor, int]:
    """The same."""
    cache = model.new_cache(1, max(len(prompt) for prompt in prompts))
    shared = prefix_length(prompts)
    if shared > 0:
        model.prefill(torch.tensor([prompts[0][:shared]]), torch.tensor([shared - 1]), cache)
    results = []
    ran = shared
    for prompt in prompts:
        # The prefix stays in its slots. Each prompt writes its own tokens over those of the last.
        for pos in range(shared, len(prompt)):
            logits = model.decode(torch.tensor([[prompt[pos]]]), torch.tensor([pos]), cache)
            ran += 1
        results.append(logits)
    return torch.cat(results), ran


def main() -> None:
    gpt = load("gpt2", device="cpu", dtype="float32", engine="kv_cache")
    model, tokenizer = gpt.model, gpt.tokenizer
    examples = "".join(f"The capital of {name} is {city}.\n" for name, city in EXAMPLES.items())
    prompts = [tokenizer.encode(f"{examples}The capital of {name} is") for name in QUESTIONS]
    print(f"{len(prompts)} prompts have their first {prefix_length(prompts)} tokens in common")

    results = []
    for function in (each_alone, with_shared_prefix):
        began = time.perf_counter()
        logits, ran = function(model, prompts)
        seconds = time.perf_counter() - began
        answers = tokenizer.decode(logits.argmax(1).tolist())
        print(f"{function.__name__}: {ran} tokens ran in {seconds:.1f} s, and gave{answers}")
        results.append(logits)
    assert torch.allclose(results[0], results[1], atol=1e-3), "the logits differ"
    print("the logits agree")


if __name__ == "__main__":
    main()
