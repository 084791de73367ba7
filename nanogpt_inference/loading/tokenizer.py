"""Text to ids and back: a byte-level BPE, or the characters of a nanoGPT meta.pkl."""

import hashlib
import pickle
import re
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from nanogpt_inference.loading.hub import json_in, pretrained_file, read_json, token_settings

END_OF_TEXT = "<|endoftext|>"
GPT2_EOT = 50256
# GPT-2 splits text by this pattern before it merges pairs.
WORDS = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
# How the digests of GPT-2's own files begin.
SHA256 = {
    "tokenizer.json": "8414cab924d8",
    "vocab.json": "196139668be6",
    "merges.txt": "1ce1664773c5",
}
# A vocabulary spells each byte as one visible character: itself if it is one, else from 256 up.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
HIDDEN = [byte for byte in range(256) if byte not in VISIBLE]
BYTES = {chr(byte): byte for byte in VISIBLE} | {
    chr(256 + i): byte for i, byte in enumerate(HIDDEN)
}


@dataclass(frozen=True, repr=False)
class Tokenizer:
    encode: Callable[[str], list[int]]
    pieces: list[bytes]  # of each id; one may hold only part of a character
    eot: int | None = None  # the id of end-of-text
    more_ends: tuple[int, ...] = ()  # other ids at which the model is meant to stop
    bos: int | None = None  # the id that begins a text; without one, `eot` does
    pad: int | None = None

    def __repr__(self) -> str:
        return f"Tokenizer({len(self.pieces):,} tokens, eot={self.eot})"

    @cached_property
    def ends(self) -> tuple[int, ...]:
        return self.more_ends if self.eot is None else (self.eot, *self.more_ends)

    def start_token(self, remedy: str) -> int:
        start = self.eot if self.bos is None else self.bos
        if start is None:
            raise ValueError(f"this model has no start token or end-of-text: {remedy}")
        return start

    @cached_property
    def has_spaced_words(self) -> bool:
        """Do its words begin with their space?"""
        return any(len(piece) > 1 and piece.startswith(b" ") for piece in self.pieces)

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, ids))

    def decode(self, ids: Iterable[int]) -> str:
        return self.to_bytes(ids).decode(errors="replace")

    def as_text(self, given: Any) -> Any:
        """Ids as a string. For an array, this is faster than `decode`. A string or None stays."""
        if given is None or isinstance(given, str):
            return given
        return b"".join(self._piece_array.take(given).tolist()).decode(errors="replace")

    @cached_property
    def _piece_array(self) -> np.ndarray:
        return np.array(self.pieces, object)

    @cached_property
    def piece_lengths(self) -> np.ndarray:
        return np.fromiter(map(len, self.pieces), np.int32)

    @cached_property
    def piece_bytes(self) -> np.ndarray:
        """All pieces, end to end."""
        return np.frombuffer(b"".join(self.pieces), np.uint8)


def ids_only(vocab_size: int) -> Tokenizer:
    """For a model that has no tokenizer: every id stands for no text."""
    return Tokenizer(_encode_nothing, [b""] * vocab_size)


def _encode_nothing(text: str) -> NoReturn:
    raise ValueError("this model has no tokenizer: give token ids, or load it with `tokenizer`")


class Gpt2Encoder:
    """GPT-2's own `encode`. Two facts about it make many texts faster to encode.

    No token reaches across end-of-text. And none reaches from a word into the space after it.
    """

    def __init__(self, encoding: Any) -> None:
        self.encoding = encoding  # tiktoken's

    def __call__(self, text: str) -> list[int]:
        return self.encoding.encode(text, allowed_special="all")

    def many(self, texts: list[str]) -> list[array]:
        """Encode them in one call, with end-of-text between them."""
        ids = self.encoding.encode_to_numpy(END_OF_TEXT.join(texts), allowed_special="all")
        ends = (ids == self.encoding.eot_token).nonzero()[0].tolist() + [len(ids)]
        if len(ends) != len(texts):  # some have an end-of-text of their own
            return [array("i", self(text)) for text in texts]
        joined = array("i", ids.tobytes())
        return [joined[before + 1 : end] for before, end in pairwise([-1, *ends])]

    @staticmethod
    def last_cut(text: str) -> int:
        """The last place where the text can be cut, and the parts encoded apart. 0 if none."""
        found = re.match(r"(?s).*\S(?=[ \n])", text)
        return found.end() if found else 0


def from_pretrained(name: str, model: Mapping[str, Any] | None = None) -> Tokenizer:
    """With the start and end tokens of the `model`'s settings, or else of those beside it."""
    file = pretrained_file(name, "tokenizer.json", "vocab.json")
    kinds = "config", "tokenizer_config", "special_tokens_map", "added_tokens"
    config, settings, special, added = (json_in(file.parent, kind) for kind in kinds)
    files = [path for path in map(file.with_name, SHA256) if path.is_file()]
    own = all(
        hashlib.sha256(path.read_bytes()).hexdigest().startswith(SHA256[path.name])
        for path in files
    )
    changed = (
        special or added or config.get("tokenizer_class") or settings.keys() - {"model_max_length"}
    )
    names_class = "model_type" in config or "tokenizer_class" in config | settings
    tokenizer = _gpt2s_own(file) if own and not changed else _by_transformers(file, names_class)
    return with_tokens_of(model or token_settings(file.parent), tokenizer)


def with_tokens_of(model: Mapping[str, Any], tokenizer: Tokenizer) -> Tokenizer:
    """A config keeps GPT-2's id unless someone changes it, so that says little."""
    pieces = tokenizer.pieces
    is_a_word = pieces[GPT2_EOT : GPT2_EOT + 1] not in ([END_OF_TEXT.encode()], [b""])
    listed = model.get("eos_token_id")
    ends: Any = listed if isinstance(listed, list) else [listed]
    ends = [i for i in ends if i in range(len(pieces)) and not (i == GPT2_EOT and is_a_word)]
    # Some models name their end token only in the tokenizer.
    if tokenizer.eot is not None and (not ends or tokenizer.decode([tokenizer.eot]) != END_OF_TEXT):
        ends = [tokenizer.eot, *(i for i in ends if i != tokenizer.eot)]
    bos = model.get("bos_token_id")
    is_left_over = bos == GPT2_EOT and (is_a_word or tokenizer.bos is not None)
    if is_left_over or bos not in range(len(pieces)):
        bos = tokenizer.bos
    return replace(tokenizer, eot=ends[0] if ends else None, more_ends=tuple(ends[1:]), bos=bos)


def _bytes_of(token: str) -> bytes:
    return bytes(map(BYTES.__getitem__, token)) if BYTES.keys() >= set(token) else token.encode()


def _gpt2s_own(file: Path) -> Tokenizer:
    """tiktoken, built from the model's file: its usual download is from a second host."""
    import tiktoken

    vocab = read_json(file)["model"]["vocab"] if file.name == "tokenizer.json" else read_json(file)
    pieces = [_bytes_of(token) for token in sorted(vocab, key=vocab.__getitem__)]
    ranks = {piece: i for i, piece in enumerate(pieces[:-1])}
    special = {END_OF_TEXT: GPT2_EOT}
    encoding = tiktoken.Encoding(
        "gpt2", pat_str=WORDS, mergeable_ranks=ranks, special_tokens=special
    )
    return Tokenizer(Gpt2Encoder(encoding), pieces, GPT2_EOT, bos=GPT2_EOT)


def _by_transformers(file: Path, names_class: bool) -> Tokenizer:
    from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedTokenizerFast

    # Files beside a ckpt.pt name no class.
    bare = PreTrainedTokenizerFast if file.name == "tokenizer.json" else GPT2Tokenizer
    # GPT-2's class would take any file for byte-level, and turn a sentence into one id.
    decoder = read_json(file).get("decoder") if file.name == "tokenizer.json" else "ByteLevel"
    try:
        loader = AutoTokenizer if names_class and "ByteLevel" in str(decoder) else bare
        theirs = loader.from_pretrained(file.parent, trust_remote_code=False)
        backend, ids = theirs.backend_tokenizer, range(max(theirs.get_vocab().values()) + 1)
        # The call also readies the backend, as the settings say.
        probe = [*ids, *theirs.encode("a . it 's")]
        flag = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
        cleans = getattr(theirs, flag, False)
        text = theirs.decode(probe, clean_up_tokenization_spaces=None if cleans else False)
    except Exception as error:
        raise ValueError(
            f"expected a tokenizer in {file.parent}, but: {repr(error)[:200]}"
        ) from error
    eot = backend.token_to_id(theirs.eos_token or END_OF_TEXT)
    pieces = [_bytes_of(backend.id_to_token(i) or "") for i in ids]
    bos, pad = (backend.token_to_id(name or "") for name in (theirs.bos_token, theirs.pad_token))
    tokenizer = Tokenizer(partial(_encode_with, backend), pieces, eot, bos=bos, pad=pad)
    if tokenizer.decode(probe) != text:  # streaming and stop strings need each token's own bytes
        cause = (
            "cleans up spaces" if cleans else f"has the decoder {type(backend.decoder).__name__}"
        )
        raise ValueError(f"expected a byte-level tokenizer in {file.parent}, but it {cause}")
    return tokenizer


def _encode_with(backend: Any, text: str) -> list[int]:
    return backend.encode(text).ids


class _PlainData(pickle.Unpickler):
    """A pickle can run code only by naming a class or function, so no name is looked up."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def from_meta(path: Path) -> Tokenizer:
    """A meta.pkl without tables gives a tokenizer without pieces."""
    try:
        with path.open("rb") as file:
            meta: Any = _PlainData(file).load()
        stoi, itos = dict(meta.get("stoi") or {}), meta.get("itos") or []
        pieces = [itos[i].encode() for i in range(len(itos))]
        words = [
            entry for entry in stoi if len(entry) > 1 and not re.fullmatch(r"<.*>|\[.*\]", entry)
        ]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"expected plain stoi and itos tables in {path}: {error!r}") from error
    if words:
        raise ValueError(
            f"{path} has words such as {words[0]!r}, and does not tell how to split text: "
            "put a tokenizer.json in its place"
        )
    return Tokenizer(partial(_encode_characters, stoi, path), pieces, stoi.get(END_OF_TEXT))


def _encode_characters(stoi: dict[str, int], path: Path, text: str) -> list[int]:
    try:
        return [stoi[character] for character in text]
    except KeyError as missing:
        raise ValueError(f"the character {missing} is not in {path}: leave it out") from None
