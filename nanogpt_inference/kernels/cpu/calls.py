"""Call the C kernel with torch's tensors. The structures here mirror those there."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, byref, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor, nn

from nanogpt_inference.kernels.cpu.build import library
from nanogpt_inference.kernels.cpu.threads import call
from nanogpt_inference.model import GPT

Layers = Sequence[Tensor] | Tensor | None  # of a cache
LONG_CALL = 2**33  # tokens times weights: 100 tokens of gpt2, or about 0.2 s


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Linear(Structure):
    _fields_ = [
        *_fields(c_void_p, "weights scales centre bias"),
        *_fields(c_int64, "outputs inputs bytes"),
    ]


class Norm(Structure):
    _fields_ = _fields(c_void_p, "gain shift") + _fields(c_double, "eps")


class Block(Structure):
    _fields_ = _fields(Norm, "ln_1 ln_2") + _fields(Linear, "qkv projection mlp_in mlp_out")


class Model(Structure):
    _fields_ = [
        *_fields(Linear, "wte wpe head"),
        ("ln_f", Norm),
        ("blocks", POINTER(Block)),
        *_fields(c_int64, "layers heads tanh_gelu"),
    ]


class Cache(Structure):
    _fields_ = [
        ("layers", POINTER(c_void_p)),
        *_fields(c_int64, "rows slots to_values row_stride head_stride"),
    ]


class Tokens(Structure):
    _fields_ = _fields(c_int64, "n") + _fields(c_void_p, "ids pos row slot prefix_len prefix_row")


class Rows(Structure):
    _fields_ = [
        *_fields(c_int64, "n capacity"),
        *_fields(c_void_p, "tokens length last pos"),
        ("chunk", c_int64),
        *_fields(c_void_p, "left end key top_k made cursor temperature top_p"),
    ]


def _address(tensor: Tensor | None, *dtypes: torch.dtype) -> c_void_p:
    """C trusts what it is given, so everything that goes there is checked here."""
    if tensor is None:
        return c_void_p()
    if tensor.dtype not in dtypes or not tensor.is_cpu or not tensor.is_contiguous():
        found = f"{tensor.dtype} on {tensor.device}"
        raise ValueError(f"engine fused needs contiguous {dtypes[0]} on the CPU, not {found}")
    return c_void_p(tensor.data_ptr())


def _floats(tensor: Tensor | None) -> c_void_p:
    return _address(tensor, torch.float32)


def _ints(tensor: Tensor | None) -> c_void_p:
    return _address(tensor, torch.int64)


def _cache(layers: Layers, model: Model) -> Cache:
    if layers is None or len(layers) == 0:
        return Cache()
    first = layers[0]
    _, rows, H, slots, D = first.shape
    fits = (len(layers), H, H * D) == (model.layers, model.heads, model.wte.inputs)
    if not (
        fits and first.dtype == torch.float32 and first.is_cpu and first[0, 0, 0].is_contiguous()
    ):
        raise ValueError("engine fused needs a cache as `GPT.new_cache` makes it, in float32")
    addresses = (c_void_p * len(layers))(*[kv.data_ptr() for kv in layers])
    return Cache(addresses, rows, slots, *first.stride()[:3])


class Weights:
    """Where a model's weights lie. An edit in place shows, but a new tensor needs new `Weights`."""

    def __init__(self, model: GPT) -> None:
        config, net = model.config, model.transformer
        self.tensors: list[Tensor] = []  # whose addresses C has
        self.n_tokens = config.n_tokens
        C = config.n_embd
        blocks = [self._block(block, C) for block in net.h]
        self.described = Model(
            wte=self._linear(net.wte, C, None),
            wpe=self._linear(net.wpe, C, None),
            head=self._linear(model.lm_head, C, None),
            ln_f=self._norm(net.ln_f, C),
            blocks=(Block * len(blocks))(*blocks),
            layers=len(blocks),
            heads=config.n_head,
            tanh_gelu=config.gelu == "tanh",
        )

    def _keep(
        self, tensor: Tensor | None, shape: tuple[int, ...], *dtypes: torch.dtype
    ) -> c_void_p:
        """Its address. Its memory stays, even if the model drops it or computed it just for us."""
        if tensor is not None:
            if tensor.shape != shape:
                raise ValueError(f"engine fused needs the shape {shape}, not {tuple(tensor.shape)}")
            self.tensors.append(tensor.data)
        return _address(tensor, *dtypes)

    def _linear(self, layer: Any, inputs: int, outputs: int | None) -> Linear:
        """Of an nn.Linear or an nn.Embedding."""
        weight = layer.weight
        scales = getattr(layer, "scales", None)
        outputs = outputs or len(weight)
        dtypes = (torch.float32, torch.float16) if scales is None else (torch.int8,)
        return Linear(
            weights=self._keep(weight, (outputs, inputs), *dtypes),
            scales=self._keep(scales, (outputs,), torch.float32),
            centre=self._keep(getattr(layer, "centre", None), (inputs,), torch.float32),
            bias=self._keep(getattr(layer, "bias", None), (outputs,), torch.float32),
            outputs=outputs,
            inputs=inputs,
            bytes=weight.itemsize,
        )

    def _norm(self, norm: nn.LayerNorm, C: int) -> Norm:
        gain = self._keep(norm.weight.data, (C,), torch.float32)
        return Norm(gain, self._keep(norm.bias, (C,), torch.float32), norm.eps)

    def _block(self, block: Any, C: int) -> Block:
        attn, mlp = block.attn, block.mlp
        mlp_in = self._linear(mlp.c_fc, C, None)
        return Block(
            ln_1=self._norm(block.ln_1, C),
            ln_2=self._norm(block.ln_2, C),
            qkv=self._linear(attn.c_attn, C, 3 * C),
            projection=self._linear(attn.c_proj, C, C),
            mlp_in=mlp_in,
            mlp_out=self._linear(mlp.c_proj, mlp_in.outputs, C),
        )


class Forward:
    """A pass through the model, ready to be called. Like a graph, each call reads its tensors.

    A step flushes the CPU's caches, so any Python between two steps runs several times slower than
    usual. That is why a decode step is prepared only once.
    """

    def __init__(
        self,
        weights: Weights,
        tokens: dict[str, Tensor],
        cache: Layers,
        prefixes: Layers = None,
        wanted: Tensor | None = None,
    ) -> None:
        """`tokens` has fields of `Tokens`. `wanted` numbers those that get logits, if not all."""
        model = weights.described
        n = tokens["ids"].numel()
        if any(field.numel() != n for field in tokens.values()):
            raise ValueError("each token needs one position")
        count = n if wanted is None else len(wanted)
        C, V = model.head.inputs, model.head.outputs
        self.takes_long = (n * 12 * model.layers * C + count * V) * C > LONG_CALL
        self.weights = weights
        self.logits = torch.empty(count, V, dtype=torch.float32, device="cpu")
        self.tensors = (tokens, cache, prefixes, wanted)  # so that their memory stays
        self.arguments = (
            byref(model),
            byref(Tokens(n, **{name: _ints(field) for name, field in tokens.items()})),
            byref(_cache(cache, model)),
            byref(_cache(prefixes, model)),
            _ints(wanted),
            c_int64(count),
            _floats(self.logits),
        )

    def __call__(self) -> Tensor:
        call(library().forward, *self.arguments, takes_long=self.takes_long)
        if self.weights.n_tokens:
            self.logits[:, self.weights.n_tokens :] = -torch.inf
        return self.logits


def described_rows(rows: Any) -> Rows:
    """Of the scheduler's `Rows`."""
    described = Rows(*rows.tokens.shape, chunk=rows.made.size(1))
    described.temperature = _floats(rows.temperature)
    described.top_p = _floats(rows.top_p)
    for name in "tokens length last pos left end key top_k made cursor".split():
        setattr(described, name, _ints(getattr(rows, name)))
    return described


def sample(logits: Tensor, rows: Rows) -> None:
    """Append a token to each row, drawn with its own settings and key."""
    if len(logits) != rows.n:
        raise ValueError(f"{rows.n} rows need as many rows of logits, not {len(logits)}")
    logits = logits.float().contiguous()
    call(library().sample, _floats(logits), c_int64(logits.size(1)), byref(rows))
