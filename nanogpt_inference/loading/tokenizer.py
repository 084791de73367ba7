"""Text to ids and back: GPT-2's byte-pair encoding, or the characters of a nanoGPT meta.pkl."""

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from nanogpt_inference.loading.hub import pretrained_file, read_json

END_OF_TEXT = "<|endoftext|>"
# GPT-2 splits text by this pattern before it merges pairs.
WORDS = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], list[int]]
    pieces: list[bytes]  # of each id; one may hold only part of a character
    eot: int | None = None  # the id of end-of-text
    more_ends: tuple[int, ...] = ()  # other ids at which the model is meant to stop

    @cached_property
    def ends(self) -> tuple[int, ...]:
        return self.more_ends if self.eot is None else (self.eot, *self.more_ends)

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join([self.pieces[i] for i in ids])

    def decode(self, ids: Iterable[int]) -> str:
        return self.to_bytes(ids).decode(errors="replace")


def from_pretrained(name: str) -> Tokenizer:
    """tiktoken, built from the model's own files: its usual download is from a second host."""
    import tiktoken

    # The files spell each byte as one visible character: itself if it is one, else from 256 up.
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = dict(enumerate((byte for byte in range(256) if byte not in visible), start=256))

    def spelled(token: str) -> bytes:
        return token.translate(hidden).encode("latin-1")

    try:
        vocab, merges, added = _read_bpe(name)
        ids = {spelled(token): i for token, i in vocab.items() if token not in added}
        # tiktoken merges in order of rank, which need not be the order of the model's ids.
        ranked = list(dict.fromkeys([bytes([b]) for b in range(256)] + list(map(spelled, merges))))
        id_of_rank = [ids[piece] for piece in ranked] + list(added.values())
    except (KeyError, TypeError, UnicodeError) as error:
        raise ValueError(f"expected GPT-2's byte-level BPE files in {name}: {error!r}") from error
    encoding = tiktoken.Encoding(
        name,
        pat_str=WORDS,
        mergeable_ranks={piece: rank for rank, piece in enumerate(ranked)},
        special_tokens={token: rank for rank, token in enumerate(added, start=len(ranked))},
    )
    pieces = {i: piece for piece, i in ids.items()} | {i: t.encode() for t, i in added.items()}
    eos = _optional(name, "config.json").get("eos_token_id") if set(added) != {END_OF_TEXT} else None
    return Tokenizer(
        lambda text: [id_of_rank[rank] for rank in encoding.encode(text, allowed_special="all")],
        [pieces.get(i, b"") for i in range(max(pieces) + 1)],
        eos if eos in added.values() else added.get(END_OF_TEXT),
    )


def _read_bpe(name: str) -> tuple[dict[str, int], list[str], dict[str, int]]:
    """The vocabulary, the result of each merge in order, and the tokens that are matched whole."""
    file = pretrained_file(name, "tokenizer.json", "vocab.json")
    if file.name == "tokenizer.json":
        spec = read_json(file)
        splitter = spec["pre_tokenizer"]
        if spec["normalizer"] or splitter["type"] != "ByteLevel" or splitter["add_prefix_space"]:
            raise ValueError(f"expected GPT-2's byte-level BPE in {file}, but it changes the text")
        vocab, pairs = spec["model"]["vocab"], spec["model"]["merges"]
        added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    else:
        vocab, added = read_json(file), _optional(name, "added_tokens.json")
        lines = pretrained_file(name, "merges.txt").read_text(encoding="utf-8").split("\n")
        pairs = [line for line in lines if line and not line.startswith("#version")]
    if END_OF_TEXT in vocab:
        added[END_OF_TEXT] = vocab[END_OF_TEXT]
    return vocab, ["".join(pair).replace(" ", "") for pair in pairs], added


def _optional(name: str, file: str) -> dict[str, Any]:
    try:
        path = pretrained_file(name, file)
    except ValueError:
        return {}
    return read_json(path)


class _PlainData(pickle.Unpickler):
    """A pickle can run code only by naming a class or function, so no name is looked up."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def from_meta(path: Path) -> Tokenizer:
    try:
        with path.open("rb") as file:
            meta = _PlainData(file).load()
        stoi = dict(meta["stoi"])
        pieces = [meta["itos"][i].encode() for i in range(len(meta["itos"]))]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"expected plain stoi and itos tables in {path}: {error!r}") from error

    def encode(text: str) -> list[int]:
        try:
            return [stoi[character] for character in text]
        except KeyError as missing:
            raise ValueError(f"the character {missing} is not in {path}: leave it out") from None

    return Tokenizer(encode, pieces, stoi.get(END_OF_TEXT))
