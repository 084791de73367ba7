"""Read a GPT-2 in Hugging Face's format. Importing transformers would take longer than a run."""

import errno
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanogpt_inference.loading.weights import (
    adopt,
    copies,
    read_tensors,
    refuse_adapter,
    state_dict_in,
    unwrapped_weights,
)
from nanogpt_inference.model import GELUS, GPT, GPTConfig

WEIGHTS = [
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")
]
HUB_SECONDS = 15  # that we wait for an answer
CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)
TOKEN_SETTINGS = ("bos_token_id", "eos_token_id")
OTHER_TOKENIZERS = ("vocab.txt", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model")
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "tokenizer.json",
    "vocab.json",
    *OTHER_TOKENIZERS,
)
ACTIVATIONS = GELUS | {
    "gelu_python": "exact",
    "gelu_python_tanh": "tanh",
    "gelu_accurate": "tanh",
}
SUPPORTED: dict[
    str, list
] = {  # settings that change the logits, with the values we serve; the default first
    "model_type": ["gpt2"],
    "activation_function": ["gelu_new", *ACTIVATIONS],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "is_causal": [True, None],
    "sliding_window": [None],
    "quantization_config": [None],
    "transformers_weights": [None],
    "auto_map": [None],
}
FIELDS = {  # ours: theirs, with its default, and the alias that overrides it
    "block_size": ("n_positions", 1024, "max_position_embeddings"),
    "vocab_size": ("vocab_size", 50257, ""),
    "n_layer": ("n_layer", 12, "num_hidden_layers"),
    "n_head": ("n_head", 12, "num_attention_heads"),
    "n_embd": ("n_embd", 768, "hidden_size"),
    "n_inner": ("n_inner", None, ""),
    "eps": ("layer_norm_epsilon", 1e-5, ""),
}
# Weights that a language model does not use when it runs alone.
UNUSED = ("crossattention.", "ln_cross_attn.", "multiple_choice_head.")


def has_their_config(folder: Path) -> bool:
    """Is there a config.json of Hugging Face's? One with only nanoGPT's fields is not."""
    file = folder / "config.json"
    if not file.is_file():
        return False
    keys = read_json(file).keys()
    return "n_head" not in keys or bool(keys & {"model_type", "n_positions", "activation_function"})


def read_config(name: str) -> GPTConfig:
    config_file = pretrained_file(name, "config.json", "adapter_config.json")
    if config_file.with_name("adapter_config.json").exists():
        refuse_adapter(name)
    return config_of(read_json(config_file), name)


def config_of(hf: dict[str, Any], name: str) -> GPTConfig:
    """From the fields of transformers' config."""
    for key, values in SUPPORTED.items():
        if hf.get(key, values[0]) not in values:
            raise ValueError(f"expected a GPT-2 with {key}={values[0]}, but {name} has {hf[key]}")
    fields: Any = {}
    for ours, (key, usual, alias) in FIELDS.items():
        fields[ours] = hf.get(alias, hf.get(key, usual))
    return GPTConfig(**fields, gelu=ACTIVATIONS[hf.get("activation_function", "gelu_new")])


def read_model(name: str, file: Path | None = None) -> GPT:
    """What `GPT.from_pretrained` gives. `file` holds the weights, if they have an unusual name."""
    config = read_config(name)
    first = file or pretrained_file(name, *WEIGHTS)
    if first.suffix == ".json":
        state: Any = {}
        for shard in set(read_json(first).get("weight_map", {}).values()):
            state |= read_tensors(pretrained_file(name, shard))
    else:
        state = state_dict_in(read_tensors(first), str(first))
    used = {key: w for key, w in state.items() if not any(part in key for part in UNUSED)}
    weights = unwrapped_weights(used, name)
    tied = read_json(pretrained_file(name, "config.json")).get("tie_word_embeddings", True)
    has_both = all(any(part in key for key in used) for part in ("wte.", "lm_head."))
    if not tied and not has_both:
        problem = "expected a GPT-2 with tie_word_embeddings=True"
        raise ValueError(f"{problem}, since {name} has no lm_head beside its wte")
    return adopt(config, copies(weights))


def token_settings(folder: Path) -> dict[str, Any]:
    """Where transformers finds a model's start and end tokens."""
    settings = json_in(folder, "generation_config") or json_in(folder, "config")
    return {name: settings[name] for name in TOKEN_SETTINGS if name in settings}


def mention_generation_settings(name: str, folder: Path) -> None:
    harmless = r"_.*|(bos|eos|pad)_token_id|transformers_version|use_cache|do_sample|max_length"
    settings = json_in(folder, "generation_config")
    if ignored := [key for key in settings if settings[key] and not re.fullmatch(harmless, key)]:
        message = f"{name}'s generation settings are not applied: {', '.join(ignored)}"
        warnings.warn(message, stacklevel=2)


class MissingFile(ValueError):
    pass


def pretrained_file(name: str, *choices: str) -> Path:
    """The first of `choices` that a model has. A cached copy is used without asking the hub."""
    if Path(name).is_dir():
        found = [Path(name, file) for file in choices if Path(name, file).is_file()]
    else:
        try:
            cached = _cached(name, choices)
            found = _downloaded(name, choices) if cached is None else cached
        except Exception as error:  # the hub's client passes on those of its HTTP library
            raise ValueError(_why_not_supplied(name, error)) from error
    if not found:
        raise MissingFile(f"expected a GPT-2 model in {name}, but it has no {' or '.join(choices)}")
    return found[0]


def _cached(name: str, choices: Sequence[str]) -> list[Path] | None:
    """None if only the hub can tell. The cache also notes which files do not exist."""
    from huggingface_hub import try_to_load_from_cache

    answers = [try_to_load_from_cache(name, file) for file in choices]
    found = [Path(answer) for answer in answers if isinstance(answer, str)]
    return found if found or None not in answers else None


def _downloaded(name: str, choices: Sequence[str]) -> list[Path]:
    from huggingface_hub import errors, hf_hub_download, model_info

    # Downloads have a time limit of their own, but this request would wait for ever.
    listed = [file.rfilename for file in model_info(name, timeout=HUB_SECONDS).siblings or []]
    chosen = [file for file in choices if file in listed][:1]
    # The small files come first, so that a cached file vouches for those before it.
    paths = {f: hf_hub_download(name, f) for f in (*SMALL_FILES, *chosen) if f in listed}
    for file in () if chosen else choices:  # so that the cache notes that there is none
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(name, file)
    return [Path(paths[file]) for file in chosen]


def _why_not_supplied(name: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms on the Hugging Face hub, and run hf auth login"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{name} is no folder, and no public model on the Hugging Face hub: check the name"
    if isinstance(error, OSError) and error.errno in CANNOT_WRITE:
        problem = f"cannot write {name} to {constants.HF_HUB_CACHE} ({error.strerror})"
        return f"{problem}: set HF_HOME to another folder"
    cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    problem = f"{name} is no folder, and the Hugging Face hub did not supply it ({cause})"
    return f"{problem}: check the name and the network"


def json_in(folder: Path, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    file = folder / f"{name}.json"
    return read_json(file) if file.is_file() else {}


def read_json(file: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    raise ValueError(f"expected a JSON object in {file}")
