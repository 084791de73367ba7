"""The figures of a whole job of scores."""

import math
from collections.abc import Mapping
from typing import Any

from nanogpt_inference.loading.tokenizer import Tokenizer

FAR_APART = 0.1  # between two losses; train.py's estimate is usually within a third of this


class Summary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.piece_bytes = tokenizer.piece_lengths.tolist()
        self.labels: Mapping[int, int] = {}  # by prompt index: the right choice
        self.val_loss: float | None = None  # what training recorded for the same data
        self.rows = 0
        self.greedy_rows = 0
        self.tokens = 0
        self.bytes = 0
        self.log_likelihood = 0.0
        # For each labelled prompt: its best choice so far, as (log-probability, -index).
        self.best_by_sum: dict[int, tuple[float, int]] = {}
        self.best_by_mean: dict[int, tuple[float, int]] = {}

    def count(self, row: dict[str, Any]) -> None:
        """A row with no tokens has nothing to say, and is left out."""
        tokens = row["tokens"]
        if not tokens:
            return
        total = sum(row["logprobs"])
        self.rows += 1
        self.greedy_rows += row["greedy"]
        self.tokens += len(tokens)
        self.bytes += sum(map(self.piece_bytes.__getitem__, tokens))
        self.log_likelihood += total
        prompt = row["prompt_index"]
        if prompt in self.labels:
            for best, value in (
                (self.best_by_sum, total),
                (self.best_by_mean, total / len(tokens)),
            ):
                candidate = (value, -row["choice_index"])
                best[prompt] = max(best.get(prompt, candidate), candidate)

    @property
    def loss(self) -> float:
        return -self.log_likelihood / self.tokens if self.tokens else math.nan

    def figures(self) -> list[str]:
        if not self.tokens:
            return ["nothing was scored"]
        perplexity = math.inf if self.loss > 700 else math.exp(self.loss)
        recorded = (
            "" if self.val_loss is None else f" (the checkpoint recorded {self.val_loss:.4f})"
        )
        figures = [
            f"perplexity {perplexity:,.2f} a token",
            f"{self.greedy_rows / self.rows:.2%} of rows greedy",
            f"loss {self.loss:.4f}{recorded}",
            f"{-self.log_likelihood / math.log(2) / max(1, self.bytes):.4f} bits a byte",
        ]
        if self.labels:
            by_sum, by_mean = map(self._accuracy, (self.best_by_sum, self.best_by_mean))
            figures.append(f"accuracy {by_sum:.2%} by sum and {by_mean:.2%} by mean")
        return figures

    def _accuracy(self, best: dict[int, tuple[float, int]]) -> float:
        right = sum(-index == self.labels[prompt] for prompt, (_, index) in best.items())
        return right / len(self.labels)

    def doubt(self) -> str | None:
        if self.val_loss is None or not abs(self.loss - self.val_loss) > FAR_APART:
            return None
        return (
            f"the loss is {self.loss:.2f}, far from the {self.val_loss:.2f} that the checkpoint "
            "recorded: this is other data, or a fork's checkpoint, whose code `model` can name"
        )
