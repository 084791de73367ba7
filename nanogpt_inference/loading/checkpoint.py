"""Load a model together with its tokenizer, ready for inference."""

import pickle
import warnings
import zipfile
from pathlib import Path

import torch

from nanogpt_inference import cpu
from nanogpt_inference.loading import tokenizer as tokenizers
from nanogpt_inference.loading.hub import read_model
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.loading.weights import adopt, saved_fields
from nanogpt_inference.model import GPT, GPTConfig

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def placement(device: str = "auto", dtype: str = "auto") -> tuple[torch.device, torch.dtype]:
    """Resolve and check the two settings."""
    if not isinstance(device, str):
        raise ValueError(f"device must be a string such as 'cpu', not {device!r}")
    cards = torch.cuda.device_count()  # it also counts cards that this torch cannot drive
    usable = cards if cards and torch.cuda.is_available() else 0
    counts = {"cuda": usable, "mps": int(torch.mps.is_available()), "cpu": 1}
    if device == "auto":
        if cards > usable:
            warnings.warn("using the CPU: the GPU's driver is too old for this torch", stacklevel=2)
        device = next(kind for kind, count in counts.items() if count)
    kind, colon, index = device.partition(":")
    if kind not in counts or (colon and not index.isdecimal()):
        raise ValueError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {device!r}")
    if int(index or 0) >= counts[kind]:
        raise ValueError(f"this machine has no {device} device: leave --device out, or use cpu")
    if dtype == "auto":  # float16 has three more bits of precision than bfloat16
        dtype = "float32" if kind == "cpu" else "float16"
    if dtype not in DTYPES:
        raise ValueError(f"--dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
    return torch.device(device), DTYPES[dtype]


def load(
    init_from: str = "gpt2", out_dir: str = "out", device: str = "auto", dtype: str = "auto"
) -> tuple[GPT, Tokenizer]:
    """`init_from` is "resume", for nanoGPT's checkpoint in `out_dir`, or a Hugging Face GPT-2."""
    where = placement(device, dtype)
    if init_from == "resume":
        model, tokenizer = _resume(Path(out_dir))
    elif Path(init_from, "ckpt.pt").is_file():
        raise ValueError(f"{init_from} holds a nanoGPT checkpoint: use --out_dir={init_from}")
    else:
        model, tokenizer = read_model(init_from), tokenizers.from_pretrained(init_from)
    if len(tokenizer.pieces) < model.config.vocab_size:
        model.config.n_tokens = len(tokenizer.pieces)
    cpu.use_onednn(model.for_inference(*where))
    return model, tokenizer


def _resume(folder: Path) -> tuple[GPT, Tokenizer]:
    path = folder / "ckpt.pt"
    if not path.is_file():
        raise ValueError(f"there is no {path}: check --out_dir, or use --init_from=gpt2")
    expected = f"expected a checkpoint from nanoGPT's train.py in {path}"
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{expected}, but the file is cut short or of another kind")
    try:  # weights_only runs no code, and mmap reads only the tensors that are touched
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{expected}, but it holds objects that could run code") from error
    except RuntimeError as error:
        raise ValueError(f"{expected}, but torch cannot read it") from error
    if not (isinstance(saved, dict) and {"model", "model_args"} <= saved.keys()):
        raise ValueError(f"{expected}, with the keys 'model' and 'model_args'")
    try:
        config = GPTConfig(**saved["model_args"] | saved_fields(saved["model"]))
        # Copies, because training may overwrite the mapped file while we sample.
        weights = {k.removeprefix("_orig_mod."): w.clone() for k, w in saved["model"].items()}
        model = adopt(config, weights)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{expected}, but it describes another model: {error}") from error
    dataset = (saved.get("config") or {}).get("dataset")
    return model, _find_tokenizer(folder, dataset, config.vocab_size)


def _find_tokenizer(folder: Path, dataset: str | None, vocab_size: int) -> Tokenizer:
    roots = (Path(), folder.resolve().parent) if dataset else ()
    places = [folder / "meta.pkl", *(root / f"data/{dataset}/meta.pkl" for root in roots)]
    if path := next(filter(Path.is_file, places), None):
        tokenizer = tokenizers.from_meta(path)
        if len(tokenizer.pieces) != vocab_size:
            raise ValueError(
                f"{path} has {len(tokenizer.pieces)} tokens and the model has {vocab_size}: "
                f"put the meta.pkl that it was trained with in {folder}"
            )
        return tokenizer
    if (folder / "vocab.json").is_file() or (folder / "tokenizer.json").is_file():
        return tokenizers.from_pretrained(str(folder))
    if not 50257 <= vocab_size <= 51200:  # GPT-2's, with room for padding
        raise ValueError(
            f"a model with {vocab_size} tokens needs its meta.pkl: "
            f"put it in {folder} or data/{dataset or '<dataset>'}"
        )
    return tokenizers.from_pretrained("gpt2")
