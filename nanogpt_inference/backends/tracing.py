"""Give any model a KV cache, without editing it.

Apart from attention, a transformer treats each token alone. So take its recorded `forward`, and let
the T axis hold any N tokens of any rows. Only two things then have to change:

* What was computed without the tokens, such as positions, rotary angles and masks, becomes a table
  for the whole window. Each token looks up its own position there.
* `scaled_dot_product_attention` becomes a call to the back end, which has the cache.

The result has none of the model's Python in it, so a CUDA graph can replay it.
"""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from nanogpt_inference.backends import recording
from nanogpt_inference.backends.kv_cache import KVCacheSpec
from nanogpt_inference.backends.linear import linear
from nanogpt_inference.backends.recording import aten, time_axes
from nanogpt_inference.common import device_of

# (layer, q k v (N, 3, H, D), what its mask adds to the scores (H or 1, block, block)) -> (N, H, D)
Attend = Callable[[int, Tensor, Tensor | None], Tensor]


class Trace:
    """`step(idx (1, N), pos (N,), attend, wanted)` gives the wanted tokens' logits [(n, 1, V)].

    `prefill` takes the same, and stops after the last attention.
    """

    def __init__(self, model: Any) -> None:
        block_size = model.config.block_size
        self.window = torch.zeros(1, block_size, dtype=torch.long, device=device_of(model))
        self.recorded = recording.recorded(model, self.window)
        self.of_tokens, self.takes_last = recording.token_flow(self.recorded.graph)
        self.layers: Any = list(filter(recording.is_attention, self.recorded.graph.nodes))
        self.masks = {layer: _mask_of(layer) for layer in self.layers}
        if not self.layers or self.of_tokens.intersection(self.masks.values()):
            raise recording.MixesTokens("it has no attention whose mask follows from positions")

        # One cache serves all layers, so it is as wide as the widest needs.
        examples = [x.meta["val"] for layer in self.layers for x in layer.args[:3]]  # (..., T, D)
        H = max(math.prod(x.shape[:-2]) for x in examples)
        D = max(x.size(-1) for x in examples)
        self.cache_spec = KVCacheSpec(len(self.layers), 2, H, D, examples[0].dtype)

        self.table_nodes, self.table_maker = self._without_tokens()
        self.tables = self._new_tables()
        causal = self._bias(self.window.new_ones(1, 1, dtype=torch.bool))
        for layer, mask in self.masks.items():
            if mask and torch.equal(self.tables[mask], causal):
                self.masks[layer] = None
        self.prefill = self._rewritten(self.layers)
        self.step = self._rewritten(self.recorded.graph.output_node().all_input_nodes)

    def follow_weights(self) -> None:
        """A table may come from weights, as that of `wpe` does."""
        for node, new in self._new_tables().items():
            if new.data_ptr() != self.tables[node].data_ptr():  # or it is a view of a weight
                self.tables[node].copy_(new)

    # ---- The tables ----

    def _without_tokens(self) -> tuple[list[fx.Node], fx.GraphModule]:
        """The computed tensors that the tokens meet, and a module that computes only those."""
        met = {x for node in self.of_tokens for x in node.all_input_nodes} - self.of_tokens
        nodes = [x for x in met if x.op == "call_function" and torch.is_tensor(x.meta["val"])]
        graph = fx.Graph()
        new: dict[fx.Node, fx.Node] = {}
        graph.graph_copy(self.recorded.graph, new)
        graph.output([new[node] for node in nodes])
        recording.drop_unused(graph)
        return nodes, fx.GraphModule(self.recorded, graph)

    def _new_tables(self) -> dict[fx.Node, Tensor]:
        values = [value.to(self.window.device) for value in self.table_maker(self.window)]
        values = [x.contiguous() if 0 in x.stride() else x for x in values]  # to be written to
        tables = dict(zip(self.table_nodes, values, strict=True))
        return tables | {mask: self._bias(tables[mask]) for mask in self.masks.values() if mask}

    def _bias(self, mask: Tensor) -> Tensor:
        """What a mask of either kind adds to the scores. Later tokens get -inf in any case."""
        pos = torch.arange(self.window.size(1), device=mask.device)
        if mask.dtype == torch.bool:
            mask = mask.float().log()  # 0 or -inf
        bias = mask.where(pos <= pos[:, None], -torch.inf)
        return bias.reshape(-1, len(pos), len(pos)).to(self.cache_spec.dtype)

    # ---- The step ----

    def _rewritten(self, results: list[fx.Node]) -> fx.GraphModule:
        """Copy the recorded graph node by node, with the two changes, as far as the results."""
        graph = fx.Graph()
        idx, pos, attend, wanted = map(graph.placeholder, ("idx", "pos", "attend", "wanted"))
        H, D = self.cache_spec.heads, self.cache_spec.slot_size
        held: dict[str, Any] = {}  # the weights and the tables, by name
        new: dict[Any, Any] = {}  # for each recorded node

        def call(function: Callable, *arguments: Any) -> fx.Node:
            return graph.call_function(function, arguments)

        def hold(value: Any) -> fx.Node:
            name = f"held_{len(held)}"
            held[name] = value
            return graph.get_attr(name)

        for node in self.recorded.graph.nodes:
            if node.op == "placeholder":
                new[node] = idx
            elif node.op == "get_attr":
                new[node] = hold(attrgetter(str(node.target))(self.recorded))
            elif node in self.tables:
                new[node] = hold(self.tables[node])
                if time_axes(node) and node not in self.masks.values():
                    new[node] = call(torch.index_select, new[node], *time_axes(node), pos)
            elif node in self.layers:
                q, k, v = (new[x] for x in node.args[:3])
                bias, scale = new.get(self.masks[node]), node.kwargs.get("scale")
                layer = self.layers.index(node)
                new[node] = call(_attention, attend, layer, q, k, v, bias, scale, H, D)
            elif node == self.takes_last:
                x, shape = node.all_input_nodes[0], list(node.meta["val"].shape[1:])
                new[node] = call(_only, wanted, new[x], *time_axes(x), shape)
            else:
                new[node] = graph.node_copy(node, new.__getitem__)
                new[node].target = _to_call(node.target)
            if node is results[-1]:
                break
        graph.output([new[node] for node in results])
        recording.drop_unused(graph)
        return fx.GraphModule(held, graph)


def _to_call(operation: Any) -> Any:
    if operation is aten.view.default:  # our attention's result has other strides
        return torch.reshape
    if operation is aten.linear.default:  # ours is faster on a CPU
        return linear
    is_pointwise = torch.Tag.pointwise in getattr(operation, "tags", ())
    if is_pointwise or getattr(operation, "is_view", False):
        return getattr(torch, operation.overloadpacket.__name__, operation)  # quicker to call
    return operation


def _mask_of(layer: Any) -> fx.Node | None:
    return layer.args[3] if len(layer.args) > 3 else layer.kwargs.get("attn_mask")


def _only(wanted: Tensor | None, x: Tensor, axis: int, shape: list[int]) -> Tensor:
    """Stands where the model takes the last token. Each wanted token becomes a row of a batch."""
    if wanted is not None:
        x = x.index_select(axis, wanted)
    return x.reshape(-1, *shape)


def _attention(
    attend: Attend,
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    scale: float | None,
    H: int,
    D: int,
) -> Tensor:
    """Turn the model's q, k and v (..., N, width) into H heads of size D, with the usual scale."""
    scale = q.size(-1) ** -0.5 if scale is None else scale
    if scale != D**-0.5:
        q = q * (scale * D**0.5)
    heads = math.prod(q.shape[:-2])
    parts = []
    for x in (q, k, v):
        x = x.reshape(-1, *x.shape[-2:]).transpose(0, 1)  # (N, its heads, its width)
        if x.size(1) < heads:  # several queries share each key
            x = x.repeat_interleave(heads // x.size(1), dim=1)
        if x.shape[1:] != (H, D):
            x = F.pad(x, (0, D - x.size(2), 0, H - heads))
        parts.append(x)
    y = attend(layer, torch.stack(parts, dim=1), bias)
    return y[:, :heads, : v.size(-1)].transpose(0, 1).reshape(*q.shape[:-1], v.size(-1))
