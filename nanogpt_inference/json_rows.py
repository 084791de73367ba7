"""How samples and scores are shown: as rows of JSON Lines, and in short."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any


def as_pairs(ids: Sequence[list[int]], logprobs: Sequence[list[float]]) -> list[list[list]]:
    """For each position: its [id, logprob] pairs."""
    positions = zip(ids, logprobs, strict=True)
    return [[list(pair) for pair in zip(*position, strict=True)] for position in positions]


def as_row(result: Any, always: Sequence[str]) -> dict[str, Any]:
    """A sample or a score: these fields, and then any others that it has. Numbers are rounded."""
    row = {name: getattr(result, name) for name in always}
    for name in (entry.name for entry in fields(result)):
        if name != "data" and getattr(result, name) is not None:
            row[name] = getattr(result, name)
    if "logprobs" in row:
        row["logprobs"] = [round(logprob, 6) for logprob in row["logprobs"]]
    if "stop_logprob" in row:
        row["stop_logprob"] = round(row["stop_logprob"], 6)
    if "top_logprobs" in row:
        row["top_logprobs"] = [
            [[token, round(logprob, 6)] for token, logprob in pairs]
            for pairs in row["top_logprobs"]
        ]
    return row


def shortened(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
