"""Load a model together with its tokenizer, ready for inference."""

import os
import re
import warnings
from pathlib import Path

from nanogpt_inference import cpu
from nanogpt_inference.loading import tokenizer as tokenizers
from nanogpt_inference.loading.devices import DTYPES as DTYPES
from nanogpt_inference.loading.devices import placement as placement
from nanogpt_inference.loading.hub import WEIGHTS, read_model
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.loading.weights import SavedConfig, adopt, read_tensors, saved_fields
from nanogpt_inference.model import GPT, GPTConfig

CHECKPOINTS = (".pt", ".pth", ".ckpt")


def load(
    init_from: str | os.PathLike[str] | None = None,
    out_dir: str | os.PathLike[str] | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> tuple[GPT, Tokenizer]:
    """`init_from` is a hub name, a folder or a file. "resume" means the folder or file `out_dir`.

    Given neither, it loads gpt2.
    """
    where = placement(device, dtype)
    resume = init_from == "resume" or (init_from is None and out_dir is not None)
    given = (
        ("out" if out_dir is None else out_dir)
        if resume
        else "gpt2"
        if init_from is None
        else init_from
    )
    if not isinstance(given, str | os.PathLike) or not given:
        raise ValueError(f"the model must be given as a name or a path, not {given!r}")
    path = Path(given).expanduser()
    hub_name = (
        re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(given)) and path.suffix not in CHECKPOINTS
    )
    if not path.exists() and (resume or not hub_name):
        raise ValueError(f"there is no folder or file {given}: check the path")
    if not resume and out_dir not in (None, "out"):
        warnings.warn(
            f"loading {init_from}, not {out_dir}: `init_from` overrides `out_dir`", stacklevel=2
        )
    if file := _checkpoint_at(path, resume):
        model, tokenizer = _resume(file)
    else:
        name = str(path.parent if path.is_file() else path) if path.exists() else str(given)
        # A file of weights that is whole, and not one shard of several.
        alone = path.is_file() and path.name != "config.json" and "-of-" not in path.name
        model, tokenizer = (
            read_model(name, path if alone else None),
            tokenizers.from_pretrained(name),
        )
    if len(tokenizer.pieces) < model.config.vocab_size:
        model.config.n_tokens = len(tokenizer.pieces)
    cpu.use_onednn(model.for_inference(*where))
    return model, tokenizer


def _checkpoint_at(path: Path, resume: bool) -> Path | None:
    """The training checkpoint that a path means, or None if it means a Hugging Face model."""
    if path.is_file():
        theirs = path.suffix in (".safetensors", ".json") or path.name.startswith("pytorch_model")
        return None if theirs else path
    has_theirs = any((path / name).is_file() for name in WEIGHTS)
    if (path / "ckpt.pt").is_file() and (resume or not has_theirs):
        return path / "ckpt.pt"
    found = (
        [] if has_theirs else sorted(file for file in path.glob("*") if file.suffix in CHECKPOINTS)
    )
    if len(found) > 1:
        raise ValueError(
            f"{path} holds several checkpoints: name one of {', '.join(f.name for f in found)}"
        )
    if not found and path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(
            f"there is no checkpoint or config.json in {path}: name a model's folder or file"
        )
    return found[0] if found else None


def _resume(path: Path) -> tuple[GPT, Tokenizer]:
    saved, expected = (
        read_tensors(path),
        f"expected a checkpoint from nanoGPT or build-nanogpt in {path}",
    )
    if (
        isinstance(saved, dict)
        and isinstance(saved.get("config"), SavedConfig)
        and "model_args" not in saved
    ):
        saved |= {"model_args": {"gelu": "tanh"} | vars(saved["config"])}  # build-nanogpt's
    if not (isinstance(saved, dict) and {"model", "model_args"} <= saved.keys()):
        raise ValueError(f"{expected}, with the keys 'model' and 'model_args'")
    try:
        config = GPTConfig(**saved["model_args"] | saved_fields(saved["model"]))
        # Copies, because training may overwrite the mapped file while we sample.
        model = adopt(
            config, {k.removeprefix("_orig_mod."): w.clone() for k, w in saved["model"].items()}
        )
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{expected}, but it describes another model: {error}") from error
    dataset = saved["config"].get("dataset") if isinstance(saved.get("config"), dict) else None
    return model, _find_tokenizer(path.parent, dataset, config.vocab_size)


def _find_tokenizer(folder: Path, dataset: str | None, vocab_size: int) -> Tokenizer:
    roots = (Path(), folder.resolve().parent) if dataset else ()
    places = [folder / "meta.pkl", *(root / f"data/{dataset}/meta.pkl" for root in roots)]
    path = next(filter(Path.is_file, places), None)
    if path and (tokenizer := tokenizers.from_meta(path)).pieces:
        n = len(tokenizer.pieces)
        # The model's vocabulary may be padded, or have nanoGPT's default size.
        if n > vocab_size or vocab_size not in (n, n + -n % 64, 50257, 50304):
            raise ValueError(
                f"{path} has {n} tokens and the model has {vocab_size}: "
                f"put the meta.pkl that it was trained with in {folder}"
            )
        if n < vocab_size:
            warnings.warn(
                f"using the {n} tokens of {path}, though the model has {vocab_size}", stacklevel=4
            )
        return tokenizer
    if (folder / "vocab.json").is_file() or (folder / "tokenizer.json").is_file():
        return tokenizers.from_pretrained(str(folder))
    if not 50257 <= vocab_size <= 51200:  # GPT-2's, with room for padding
        raise ValueError(
            f"a model with {vocab_size} tokens needs its meta.pkl, with stoi and itos: "
            f"put it in {folder} or data/{dataset or '<dataset>'}"
        )
    return tokenizers.from_pretrained("gpt2")
