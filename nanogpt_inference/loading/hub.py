"""Read a GPT-2 in Hugging Face's format directly: importing transformers takes longer than most runs."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanogpt_inference.loading.weights import adopt
from nanogpt_inference.model import GPT, GPTConfig


def read_model(name: str) -> GPT:
    """What `GPT.from_pretrained` gives."""
    return adopt(_pretrained_config(name), _pretrained_weights(name))


def pretrained_file(name: str, *choices: str) -> Path:
    """The first of `choices` that a model has. A cached copy is used without asking the hub."""
    if Path(name).is_dir():
        for file in choices:
            if Path(name, file).is_file():
                return Path(name, file)
    else:
        from huggingface_hub import errors, hf_hub_download

        for cached in (True, False):
            for file in choices:
                try:
                    return Path(hf_hub_download(name, file, local_files_only=cached))
                except (errors.EntryNotFoundError, errors.HfHubHTTPError, ValueError) as error:
                    if not cached and not isinstance(error, errors.RemoteEntryNotFoundError):
                        why = f"{name} is no folder, and the Hugging Face hub did not supply it"
                        raise ValueError(f"{why}: check the name and the network") from error
    raise ValueError(f"expected a GPT-2 model in {name}, but it has no {' or '.join(choices)}")


def read_json(file: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    raise ValueError(f"expected a JSON object in {file}")


def _pretrained_config(name: str) -> GPTConfig:
    hf = read_json(pretrained_file(name, "config.json"))
    supported: dict[str, list[Any]] = {
        "model_type": ["gpt2"],
        "activation_function": ["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu"],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
    }
    for key, values in supported.items():
        if hf.get(key, values[0]) not in values:
            raise ValueError(f"expected a GPT-2 with {key}={values[0]}, but {name} has {hf[key]}")
    return GPTConfig(
        block_size=hf.get("n_positions", 1024),
        vocab_size=hf.get("vocab_size", 50257),
        gelu="exact" if hf.get("activation_function") == "gelu" else "tanh",
        eps=hf.get("layer_norm_epsilon", 1e-5),
        **{key: hf[key] for key in ("n_layer", "n_head", "n_embd", "n_inner") if key in hf},
    )


def _pretrained_weights(name: str) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    kinds = ("model.safetensors", "pytorch_model.bin")
    files = [pretrained_file(name, *(k + end for k in kinds for end in ("", ".index.json")))]
    if files[0].suffix == ".json":
        shards = set(read_json(files[0])["weight_map"].values())
        files = [pretrained_file(name, shard) for shard in shards]
    weights = {}
    for file in files:
        try:
            state = torch.load(file, "cpu", weights_only=True) if file.suffix == ".bin" else load_file(file)
        except Exception as error:  # each format has errors of its own
            raise ValueError(f"expected plain weights in {file}, but they cannot be read") from error
        for key, w in state.items():
            full_key = key if key.startswith(("transformer.", "lm_head.")) else f"transformer.{key}"
            # The blocks' matrices are stored (in, out), and nn.Linear wants (out, in). The rest is
            # copied too, or the whole file would stay mapped.
            weights[full_key] = w.T.contiguous() if ".c_" in key and w.dim() == 2 else w.clone()
    return weights
