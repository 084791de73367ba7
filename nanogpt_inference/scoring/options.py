"""The settings of a job of scores."""

from dataclasses import dataclass

from nanogpt_inference.checks import check_switches, check_text


@dataclass(frozen=True)
class ScoringOptions:
    """`sample.py --help` explains the fields."""

    window: int
    overlap: int
    top_logprobs: int = 0
    words: bool = False
    bos: bool = False
    entropy: bool = False
    delimiter: str | None = None

    def __post_init__(self) -> None:
        check_switches(self)
        check_text("`delimiter`", "" if self.delimiter is None else self.delimiter)
