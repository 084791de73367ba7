"""Find a model's tokenizer. Its start and end tokens are the model's, wherever it comes from."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils._pytree import tree_leaves

from nanogpt_inference.loading import hub
from nanogpt_inference.loading import tokenizer as tokenizers
from nanogpt_inference.loading.probing import is_from_transformers
from nanogpt_inference.loading.tokenizer import Tokenizer

GPT2_SIZES = (50257, *range(50304, 51201, 64))  # its vocabulary, or that with padding


class Search(NamedTuple):
    named: Any  # the argument `tokenizer`
    settings: dict[str, Any]  # the model's bos_token_id and eos_token_id, if it has any

    def for_module(self, theirs: Any, vocab_size: int) -> Tokenizer:
        if self.named is not None:
            return self._named(vocab_size)
        if is_from_transformers(theirs) and theirs.name_or_path:  # where it was loaded from
            try:
                return self.for_hugging_face(str(theirs.name_or_path), vocab_size)
            except ValueError as error:
                warnings.warn(f"this model takes only token ids: {error}", stacklevel=7)
        elif self._is_gpt2s(vocab_size):
            return self._pretrained("gpt2")
        return tokenizers.with_tokens_of(self.settings, tokenizers.ids_only(vocab_size))

    def for_hugging_face(self, name: str, vocab_size: int) -> Tokenizer:
        """`save_pretrained` leaves a folder without one."""
        if self.named is not None:
            return self._named(vocab_size)
        try:
            return self._pretrained(name)
        except hub.MissingFile as error:
            _refuse_other_kinds(hub.pretrained_file(name, "config.json").parent)
            if not self._is_gpt2s(vocab_size):
                problem = f"{error}, and its {vocab_size:,} tokens are not GPT-2's"
                raise ValueError(f"{problem}: name its tokenizer with `tokenizer`") from error
        message = f"{name} has no tokenizer files, so using GPT-2's: `tokenizer` can name another"
        warnings.warn(message, stacklevel=7)
        return self._pretrained("gpt2")

    def for_checkpoint(self, folder: Path, dataset: str | None, vocab_size: int) -> Tokenizer:
        if self.named is not None:
            return self._named(vocab_size)
        roots = (Path(), folder.resolve().parent) if dataset else ()
        places = [folder / "meta.pkl", *(root / f"data/{dataset}/meta.pkl" for root in roots)]
        meta = next(filter(Path.is_file, places), None)
        if meta and (tokenizer := self._from_meta(meta, vocab_size)):
            return tokenizer
        if (folder / "vocab.json").is_file() or (folder / "tokenizer.json").is_file():
            return self._pretrained(str(folder))
        _refuse_other_kinds(folder)
        if not self._is_gpt2s(vocab_size):
            raise ValueError(
                f"a model with {vocab_size} tokens needs its meta.pkl, with stoi and itos: "
                f"put it in {folder} or data/{dataset or '<dataset>'}, or name a `tokenizer`"
            )
        return self._pretrained("gpt2")

    def _is_gpt2s(self, vocab_size: int) -> bool:
        """Ids past its own are padding, unless the model begins or ends a text with one."""
        special = [token for token in tree_leaves(self.settings) if isinstance(token, int)]
        return vocab_size in GPT2_SIZES and max(special, default=0) <= tokenizers.GPT2_EOT

    def _named(self, vocab_size: int) -> Tokenizer:
        name = self.named
        if isinstance(name, Tokenizer):
            return name
        if not isinstance(name, str | os.PathLike):
            found = type(name).__name__
            raise ValueError(f"`tokenizer` must be a folder, a meta.pkl or a hub name, not {found}")
        path = Path(name).expanduser()
        meta = path / "meta.pkl" if path.is_dir() else path
        if meta.suffix == ".pkl" and (meta.is_file() or not path.is_dir()):
            return self._from_meta(meta, vocab_size) or self._pretrained("gpt2")
        folder = path.parent if path.is_file() else path
        try:
            return self._pretrained(str(folder if path.exists() else name))
        except hub.MissingFile:
            _refuse_other_kinds(folder)
            raise

    def _pretrained(self, name: str) -> Tokenizer:
        return tokenizers.from_pretrained(name, self.settings)

    def _from_meta(self, path: Path, vocab_size: int) -> Tokenizer | None:
        """None if it has no tables."""
        tokenizer = tokenizers.from_meta(path)
        n = len(tokenizer.pieces)
        if n == 0:
            return None
        # The model's vocabulary may be padded, or have nanoGPT's default size.
        if n > vocab_size or vocab_size not in (n, n + -n % 64, 50257, 50304):
            problem = f"{path} has {n} tokens and the model has {vocab_size}"
            raise ValueError(f"{problem}: use the meta.pkl that it was trained with")
        if n < vocab_size:
            message = f"using the {n} tokens of {path}, though the model has {vocab_size}"
            warnings.warn(message, stacklevel=6)
        return tokenizers.with_tokens_of(self.settings, tokenizer)


def _refuse_other_kinds(folder: Path) -> None:
    for name in hub.OTHER_TOKENIZERS:
        if (folder / name).is_file():
            raise ValueError(f"expected a byte-level tokenizer, which {folder / name} is not")
