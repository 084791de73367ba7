"""A file of token ids, with a request for each of its windows."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from nanogpt_inference.model import GPTConfig
from nanogpt_inference.scoring.options import ScoringOptions
from nanogpt_inference.scoring.requests import Group, Pairs

HEADER = 256  # int32s in llm.c's token files: a magic number, a version, the count of ids, zeros


class TokenFile:
    """Ids end to end, as in nanoGPT's val.bin. It is mapped, so its size does not matter."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self.ids = np.asarray(_npy(path) if path.lower().endswith(".npy") else _bin(path))
        except OSError as error:
            raise ValueError(f"cannot read {path!r}: {error.strerror}") from error
        self.has_a_header = (
            path.lower().endswith(".bin") and self.ids.nbytes < Path(path).stat().st_size
        )
        if len(self.ids) < 2:
            raise ValueError(f"{path} has fewer than two ids, so there is nothing to score")


def _npy(path: str) -> np.ndarray:
    try:
        ids = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, SyntaxError, TokenError, TypeError, OverflowError) as error:
        raise ValueError(f"{path} is no whole array of ids ({error}): save it again") from None
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        found = f"{ids.dtype} of the shape {ids.shape}"
        raise ValueError(f"{path} holds {found}: save its ids as integers, in one dimension")
    return ids


def _bin(path: str) -> np.ndarray:
    size = Path(path).stat().st_size
    if size % 2 or size < 4:
        raise ValueError(f"{path} has {size} bytes, which are not two or more uint16 ids")
    ids = np.memmap(path, "<u2", mode="r")
    header, rest = ids[: min(2 * HEADER, size // 4 * 2)].view("<i4"), ids[2 * HEADER :]
    count = int(header[2]) if len(header) > 2 else 0
    if count > 0 and len(rest) in (count, 2 * count) and not header[HEADER // 2 :].any():
        return rest.view("<u2" if len(rest) == count else "<u4")
    if count > 0 and 0 < header[1] < 256 and not header[3:].any():
        raise ValueError(f"{path} lacks the size that its llm.c header gives: fetch it again")
    if len(ids) > 64 and not ids[1:4096:2].any():
        raise ValueError(f"every other id in {path} is 0: save its ids as uint16")
    return ids


class FileRequests:
    """As `TextRequests`. A window is read when it is asked for."""

    def __init__(self, config: GPTConfig, file: TokenFile, options: ScoringOptions) -> None:
        for name in ("words", "bos", "delimiter"):
            if getattr(options, name):
                raise ValueError(f"{file.path} is cut into windows, not texts: leave out `{name}`")
        self.file = file
        self.vocab_size = config.unpadded_vocab_size
        self.window = window = options.window
        self.overlap = overlap = options.overlap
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
            for token in (text.min(), text.max()):
                if not 0 <= token < self.vocab_size:
                    problem = f"has the token id {token}, and the model only {self.vocab_size} ids"
                    raise ValueError(f"{name} {problem}: give the file of its own data set")
        n = len(numbers)
        requests = Pairs(names, numbers, [""] * n, [None] * n, [None] * n)
        lengths = np.array([len(text) for text in texts])
        given = np.where(numbers, self.overlap + 1, 1)  # the first window has no overlap
        return Group(requests, np.concatenate(texts, dtype=np.int32), lengths, given)
