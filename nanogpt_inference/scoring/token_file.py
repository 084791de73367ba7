"""A file of token ids, with a request for each of its windows."""

from pathlib import Path

import numpy as np

from nanogpt_inference.model import GPTConfig
from nanogpt_inference.scoring.requests import Group, Requests

LLMC_DATA = 20240520  # the first int32 of llm.c's token files


class TokenFile:
    """nanoGPT's val.bin: uint16 ids, end to end. It is mapped, so its size does not matter."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            size = Path(path).stat().st_size
            if size % 2 or size < 4:
                raise ValueError(f"{path} has {size} bytes, which are not two or more uint16 ids")
            self.ids = np.asarray(np.memmap(path, "<u2", mode="r"))
        except OSError as error:
            raise ValueError(f"cannot read {path!r}: {error.strerror}") from error
        if self.ids[:2].view("<i4")[0] == LLMC_DATA:
            raise ValueError(f"{path} is llm.c's: cut off its header, the first 1,024 bytes")
        if len(self.ids) > 64 and not self.ids[1:4096:2].any():
            raise ValueError(f"every other id in {path} is 0: save its ids as uint16")


class FileRequests:
    """As `TextRequests`. A window is read when it is asked for."""

    def __init__(self, config: GPTConfig, file: TokenFile, window: int, overlap: int) -> None:
        self.file = file
        self.vocab_size = config.unpadded_vocab_size
        self.window = window
        self.overlap = overlap
        self.firsts = range(0, max(1, len(file.ids) - 1 - overlap), window - overlap)
        for number in range(0, len(self), max(1, len(self) // 256)):  # to refuse a wrong file early
            self.group([number])

    def __len__(self) -> int:
        return len(self.firsts)

    def place_of(self, number: int) -> tuple[int, int]:
        return number, 0

    def sizes(self, numbers: list[int]) -> np.ndarray:
        return np.full(len(numbers), self.window + 1)

    def group(self, numbers: list[int]) -> Group:
        firsts = [self.firsts[number] for number in numbers]
        names = [f"{self.file.path} from token {first:,}" for first in firsts]
        texts = [self.file.ids[first : first + self.window + 1] for first in firsts]
        for name, text in zip(names, texts, strict=True):
            if text.max() >= self.vocab_size:
                problem = f"has the token id {text.max()}, and the model only {self.vocab_size} ids"
                raise ValueError(f"{name} {problem}: give the file of its own data set")
        n = len(numbers)
        requests = Requests(names, numbers, [""] * n, [None] * n, [None] * n)
        lengths = np.array([len(text) for text in texts])
        given = np.where(numbers, self.overlap + 1, 1)  # the first window has no overlap
        return Group(requests, np.concatenate(texts, dtype=np.int32), lengths, given)
