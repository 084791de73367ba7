"""From a file to a state dict, and from that to a model."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanogpt_inference.loading.stand_ins import SavedConfig as SavedConfig
from nanogpt_inference.loading.stand_ins import stand_ins_for
from nanogpt_inference.model import GPT, GPTConfig

# Where training scripts put the state dict, in the order in which we look.
HOLDERS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net", "weights")
WRAPPERS = r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."  # at any depth
MASKS = (".attn.bias", ".attn.masked_bias")  # causal masks, which old checkpoints hold
ADAPTERS = r"\.(lora_|base_layer\.)|^(prompt_encoder\.|prompt_embeddings$)"  # in peft's keys
SHARDED = ("DTensor", "ShardedTensor")
GATHER = "give the full state dict, from torch's get_model_state_dict with full_state_dict=True"
LLMC_MODEL = (20240326).to_bytes(4, "little")


def read_tensors(path: Path) -> Any:
    """What safetensors or `torch.save` wrote. No code runs, and tensors are read when used."""
    from safetensors.torch import load_file

    with open(path, "rb") as file:
        if file.read(4) == LLMC_MODEL:
            raise ValueError(f"{path} is llm.c's: convert it with its dev/eval/export_hf.py")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if not zipfile.is_zipfile(path):  # torch's format before 1.6, which has no checksums
            return torch.load(path, "cpu", weights_only=True)
        # torch does not check the checksums, and can be told to write zeros for them.
        with zipfile.ZipFile(path) as archive:
            if any(part.CRC for part in archive.infolist()) and (part := archive.testzip()):
                raise zipfile.BadZipFile(f"the checksum of {part} is wrong")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals(stand_ins_for(names)):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # each format has errors of its own
        if unsafe := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"expected plain weights in {path}, but {unsafe[1]} could run code"
            ) from error
        if "not in the zipfile format" in str(error):
            problem = f"expected torch's zip format in {path}: this torch reads no older one safely"
            raise ValueError(f"{problem}, so save it again, or use torch 2.14") from error
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0][:120]
        raise ValueError(
            f"expected weights in {path}, but they cannot be read: it is damaged, cut short "
            f"or of another kind ({cause or type(error).__name__})"
        ) from error


def _embedding_key(state: Any) -> str | None:
    keys = state if isinstance(state, Mapping) else ()
    found = [key for key in keys if re.search(r"(^|\.)(wte|lm_head)\.weight$", str(key))]
    return min(found, key=lambda key: "wte" not in key, default=None)


def _keys_of(saved: Any) -> str:
    if not isinstance(saved, Mapping):
        return f"a {type(saved).__name__}"
    return f"the keys {', '.join(map(str, list(saved)[:6]))}" + ", ..." * (len(saved) > 6)


def state_dict_in(saved: Any, name: str) -> Mapping[str, Any]:
    """The dict that holds the weights: `saved` itself, or one inside it."""
    candidates = [saved]
    for _ in range(4):  # levels
        holding = [candidate for candidate in candidates if _embedding_key(candidate)]
        if len(holding) == 1:
            return holding[0]
        if holding:
            raise ValueError(f"{name} holds several models: keep one, under the key 'model'")
        dicts = [candidate for candidate in candidates if isinstance(candidate, Mapping)]
        usual = [holder[key] for holder in dicts for key in HOLDERS if key in holder]
        if found := next(filter(_embedding_key, usual), None):
            return found
        candidates = [value for holder in dicts for value in holder.values()]
    inner = next(
        (saved[key] for key in HOLDERS if isinstance(saved, Mapping) and key in saved), saved
    )
    _check_whole(inner, name)
    raise ValueError(f"expected GPT-2's wte.weight in {name}, but it has {_keys_of(inner)}")


def refuse_adapter(name: str) -> NoReturn:
    problem = f"expected a whole GPT-2, but {name} has an adapter"
    raise ValueError(f"{problem}: merge it into the weights, with peft's merge_and_unload()")


def _check_whole(state: Any, name: str) -> None:
    if not isinstance(state, Mapping):
        return
    has_no_model = _embedding_key(state) is None
    for key in map(str, state):
        if re.search(ADAPTERS, key) or (has_no_model and key.startswith("base_model.")):
            refuse_adapter(name)
    refuse_shards(state, name)


def refuse_shards(state: Mapping, name: str) -> None:
    """Which FSDP gives each rank."""
    for key, weight in state.items():
        is_flat = str(key).endswith("wte.weight") and getattr(weight, "ndim", 2) == 1
        if is_flat or "_flat_param" in str(key) or type(weight).__name__ in SHARDED:
            raise ValueError(f"expected a whole model, but {name} has only shards: {GATHER}")


def unwrapped_weights(state: Any, name: str) -> dict[str, Tensor]:
    """Under nanoGPT's names and in its layout, whatever prefix the keys share."""
    _check_whole(state, name)
    key = _embedding_key(state)
    if key is None:
        raise ValueError(f"expected GPT-2's wte.weight in {name}, but it has {_keys_of(state)}")
    prefix = re.sub(r"(transformer\.)?(wte|lm_head)\.weight$", "", re.sub(WRAPPERS, "", key))
    weights = {}
    for key, weight in state.items():
        key = re.sub(WRAPPERS, "", str(key)).removeprefix(prefix)
        if not isinstance(weight, Tensor):
            raise ValueError(f"expected GPT-2 weights in {name}, but {key} is no tensor")
        if not key.endswith(MASKS):
            if not weight.is_floating_point() or weight.is_meta or weight.layout != torch.strided:
                found = f"{weight.dtype} on {weight.device} in the layout {weight.layout}"
                raise ValueError(f"expected plain floats in {name}, but {key} is {found}")
            is_whole = key.startswith(("transformer.", "lm_head."))
            weights[key if is_whole else f"transformer.{key}"] = weight
    if "transformer.wte.weight" not in weights:  # safetensors saves tied weights only once
        weights["transformer.wte.weight"] = weights["lm_head.weight"]
    wte = weights["transformer.wte.weight"]
    for key in weights.keys() - {"transformer.wte.weight", "lm_head.weight"}:
        is_a_head = weights[key].shape == wte.shape and not re.search(r"\.(h|wpe)\.", key)
        if is_a_head and _are_equal(weights[key], wte):  # tied, under another name
            del weights[key]

    # transformers stores the blocks' matrices as (in, out), and nn.Linear wants (out, in).
    qkv = weights.get("transformer.h.0.attn.c_attn.weight")
    if qkv is not None and qkv.dim() == 2 and qkv.size(0) < qkv.size(1):
        for key, weight in weights.items():
            if ".c_" in key and weight.dim() == 2:
                weights[key] = weight.T
    return weights


def copies(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """In float32, and apart from a mapped file or a model that training may go on to change."""
    return {
        key: weight.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for key, weight in weights.items()
    }


def sizes_of(weights: dict[str, Tensor]) -> dict[str, Any]:
    """The fields of GPTConfig that the weights show."""
    needed = [f"transformer.{name}.weight" for name in ("wte", "wpe", "h.0.mlp.c_fc")]
    for name in needed:
        if name not in weights or weights[name].dim() != 2:
            raise ValueError(f"expected GPT-2 weights, but there is no matrix {name}")
    (V, C), (block_size, _), (n_inner, _) = (weights[name].shape for name in needed)
    return {
        "block_size": block_size,
        "vocab_size": V,
        "n_layer": sum(key.endswith(".ln_1.weight") for key in weights),
        "n_embd": C,
        "bias": "transformer.h.0.ln_1.bias" in weights,
        "n_inner": None if n_inner == 4 * C else n_inner,
    }


class _NoInitialWeights(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        initialises = getattr(function, "__module__", None) == "torch.nn.init"
        if initialises and isinstance(kwargs["tensor"], torch.nn.Parameter):
            return kwargs["tensor"]
        return function(*args, **(kwargs or {}))


def empty_gpt(config: GPTConfig) -> GPT:
    """Its weights are never written, and so take no memory. Any other tensor of it is real."""
    try:
        with torch.device("cpu"), _NoInitialWeights():
            return GPT(config)
    except (TypeError, RuntimeError, ZeroDivisionError) as error:
        raise ValueError(f"expected the sizes of a GPT-2, not {config}") from error


def adopt(config: GPTConfig, weights: dict[str, Tensor]) -> GPT:
    """A model that takes over the tensors of a state dict."""
    model = empty_gpt(config)
    for name, p in model.named_parameters():
        if name not in weights or weights[name].shape != p.shape:
            wanted = f"{name} of shape {tuple(p.shape)}"
            raise ValueError(f"expected GPT-2 weights with {wanted}, which model.py has")
    check_tied(weights)
    own = model.state_dict()
    for name in weights:
        if name not in own and not name.endswith(MASKS):
            raise ValueError(f"expected GPT-2 weights, but found {name}")
    model.load_state_dict({name: weights.get(name, own[name]) for name in own}, assign=True)
    model.lm_head.weight = model.transformer.wte.weight
    return model.float()


@torch.inference_mode(False)
def resize_vocabulary(model: GPT, size: int) -> None:
    """New ids get the mean row, which makes them unlikely."""
    wte = model.transformer.wte.weight
    rows = wte.data[: model.config.unpadded_vocab_size]
    wte.data = torch.cat([rows, rows.mean(0).expand(max(0, size - len(rows)), -1)])[:size]
    model.config.vocab_size, model.config.n_tokens = size, None


def check_tied(weights: dict[str, Tensor]) -> None:
    wte = weights["transformer.wte.weight"]
    if not _are_equal(weights.get("lm_head.weight", wte), wte):
        raise ValueError("expected GPT-2 weights, whose lm_head is tied to wte")


def load_exactly(module: nn.Module, state: Any, name: str) -> None:
    """Copy in a state dict that has just the module's tensors, or else change nothing."""
    if not isinstance(state, Mapping):
        raise ValueError(f"expected a state dict for {name}, not {_keys_of(state)}")
    refuse_shards(state, "the source")
    own = module.state_dict(keep_vars=True)
    given = {_bare(key): weight for key, weight in state.items()}
    for key in given.keys() - set(map(_bare, own)):
        if not key.endswith(MASKS):
            raise ValueError(f"the weights do not fit {name}, which has no {key}")
    of_tensor: dict[int, Any] = {}  # tied weights are one tensor under several keys
    for key, tensor in own.items():
        weight: Any = given.get(_bare(key), tensor if key.endswith(MASKS) else None)
        if torch.is_tensor(tensor) and getattr(weight, "shape", None) != tensor.shape:
            raise ValueError(f"the weights do not fit {name}, whose {key} is {tuple(tensor.shape)}")
        first = of_tensor.setdefault(id(tensor), weight)
        if first is not weight and not _are_equal(first, weight):
            raise ValueError(f"the weights do not fit {name}, whose {key} is tied to another")
    weights = OrderedDict((key, of_tensor[id(tensor)]) for key, tensor in own.items())
    vars(weights)["_metadata"] = getattr(state, "_metadata", {})
    with torch.inference_mode():  # in which tensors of either mode may be changed
        module.load_state_dict(weights)


def _bare(key: Any) -> str:
    return re.sub(WRAPPERS, "", str(key)).removeprefix("module.")


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.is_set_to(b) or torch.equal(a.nan_to_num().to(b), b.nan_to_num())


def saved_fields(state_dict: Any) -> dict[str, Any]:
    """The fields of GPTConfig that `GPT.state_dict` noted, since train.py does not save them."""
    return getattr(state_dict, "_metadata", {}).get("gpt", {})
