"""Quantization: store each weight in fewer bits.

A decode step at a small batch is memory-bound: its time is that of reading the weights. So half the
bytes take about half the time. We round each weight to a whole number that fits in one byte, and
keep a scale that turns those numbers back. Unlike the other lessons, this changes the results.
"""

import copy
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the clone

from nanogpt_inference import load
from nanogpt_inference.model import GPT

LARGEST = 127  # a weight becomes a whole number from -127 to 127, which is 8 bits
TEXT = (
    "The village stood at the foot of the mountain, where the river left the forest and turned "
    "towards the sea. Every morning the baker opened his shop before the sun came up, and the "
    "smell of bread went down the street. The children stopped there on their way to school. In "
    "winter, when snow closed the road, nobody came or went for weeks, and people sat by the fire "
    "and told each other the same stories that they had told the year before."
)


class Int8Linear(nn.Module):
    """Takes the place of an nn.Linear."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.data  # (outputs, inputs)
        # Each row has its own scale, so one large weight coarsens only the row that it is in.
        self.scale = weight.abs().amax(1) / LARGEST  # (outputs,)
        self.weight = (weight / self.scale[:, None]).round().to(torch.int8)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        # A real kernel widens each weight in a register, just before it multiplies. `float` writes
        # a whole wide copy to memory first, so this gives the right numbers but saves no time.
        y = F.linear(x, self.weight.float()) * self.scale  # a row's scale factors out of its sum
        return y if self.bias is None else y + self.bias


def quantized(model: GPT) -> GPT:
    """A copy in which every matmul reads int8."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, Int8Linear(module))
    return model


def bytes_read(model: GPT) -> int:
    """By the matmuls of one decode step. All else that it reads is small."""
    total = 0
    for module in model.modules():
        if isinstance(module, nn.Linear | Int8Linear):
            total += module.weight.nbytes
        if isinstance(module, Int8Linear):
            total += module.scale.nbytes
    return total


@torch.no_grad()
def main() -> None:
    gpt = load("gpt2", device="cpu", dtype="float32", engine="kv_cache")
    model, tokenizer = gpt.model, gpt.tokenizer
    idx = torch.tensor([tokenizer.encode(TEXT)])

    # Do not compare generated texts: after one different token, all the rest differs. Give both
    # models the same text, and compare what they predict at each position.
    results = []
    for name, each in (("float32", model), ("int8", quantized(model))):
        logits, loss = each(idx[:, :-1], idx[:, 1:])
        print(f"{name}: {bytes_read(each) / 1e6:.0f} MB a step, perplexity {loss.exp():.2f}")
        results.append(logits[0].log_softmax(1))  # (T, V)

    exact, rounded = results
    same = (exact.argmax(1) == rounded.argmax(1)).sum()
    kl = (exact.exp() * (exact - rounded)).sum(1).mean()
    print(f"the likeliest token is the same at {same} of {len(exact)} positions")
    print(f"the mean KL divergence is {kl:.4f} nats, where 0 would be the same distribution")


if __name__ == "__main__":
    main()
