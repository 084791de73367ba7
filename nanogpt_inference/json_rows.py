"""How samples and scores are shown: as rows of JSON Lines, and in short."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def as_pairs(ids: ArrayLike, logprobs: ArrayLike) -> list[list[list]]:
    """For each position: its [id, logprob] pairs.

    These are many small lists. From Python 3.12 on, the garbage collector does not run within a
    call into C, so pass many positions at once.
    """
    return np.stack([ids, logprobs], axis=-1, dtype=object).tolist()


def as_row(result: Any, always: Sequence[str]) -> dict[str, Any]:
    """A sample or a score: these fields, and then any others that it has. Numbers are rounded."""
    row = {name: getattr(result, name) for name in always}
    for name in (entry.name for entry in fields(result)):
        if name != "data" and getattr(result, name) is not None:
            row[name] = getattr(result, name)
    for name in row.keys() & {"logprobs", "entropy"}:
        row[name] = np.round(row[name], 6).tolist()
    if "stop_logprob" in row:
        row["stop_logprob"] = round(row["stop_logprob"], 6)
    if "words" in row:
        row["words"] = [
            word | {"logprob": word["logprob"] and round(word["logprob"], 6)}
            for word in row["words"]
        ]
    if "top_logprobs" in row:
        row["top_logprobs"] = [
            [[token, round(logprob, 6)] for token, logprob in pairs]
            for pairs in row["top_logprobs"]
        ]
    return row


def shortened(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
