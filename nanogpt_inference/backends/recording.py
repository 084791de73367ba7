"""Record a model's `forward` as a graph of operations, on one text of any length T."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from nanogpt_inference.fork import copied

aten = torch.ops.aten


class MixesTokens(Exception):
    """In some other way than by an attention that we can put a cache behind."""


def recorded(model: nn.Module, example: Tensor) -> fx.GraphModule:
    """From ids (1, T) to the last token's logits (1, 1, V). It shares the model's weights."""
    twin = copied(model, lambda p: p)  # whatever `forward` stores while recorded has no values
    twin(example)  # any table that it extends on demand now has its full size
    with _quiet():
        shorter = example[:, :-1].clone()  # a table that is kept for one length is made anew
        shapes = ({1: torch.export.Dim.AUTO},)
        program = torch.export.export(_Logits(twin), (shorter,), dynamic_shapes=shapes)
        if any(_schema_of(node, "is_mutable") for node in program.graph.nodes):
            program = program.run_decompositions({})  # now no operation works in place
        module = program.module(check_guards=False)
    module.graph.set_codegen(fx.graph.CodeGen())  # plain arguments, and a plain result
    module.graph.output_node().args = tuple(module.graph.output_node().all_input_nodes)
    _merge_repeats(module.graph)
    drop_unused(module.graph)
    return module


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, idx: Tensor) -> Tensor:
        with _AnyLength(idx.size(1)):
            return self.model(idx)[0][:, -1:]


class _AnyLength(TorchFunctionMode):
    """Stop as soon as the code needs T's value. Recording a loop over T could take an hour."""

    def __init__(self, T: Any) -> None:
        super().__init__()
        self.T = T

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_concrete_int(self.T):
            raise MixesTokens("its code needs the text's length as a plain number")
        return function(*args, **(kwargs or {}))


@contextmanager
def _quiet() -> Iterator[None]:
    """torch explains at length what it cannot record."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()) as log, redirect_stderr(log):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _schema_of(node: fx.Node, field: str) -> Any:
    return getattr(getattr(node.target, "_schema", None), field, ())


def _merge_repeats(graph: fx.Graph) -> None:
    """Each layer may work out the same angles or the same mask. Once is enough."""
    first: dict[str, fx.Node] = {}
    for node in graph.nodes:
        original = first.setdefault(str((node.op, node.target, node.args, node.kwargs)), node)
        if original is not node:
            node.replace_all_uses_with(original)


def drop_unused(graph: fx.Graph) -> None:
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


# ---- Where the tokens go ----


def _result_of(node: fx.Node) -> Any:
    """In the example, as a tensor with no values. Of several, the first."""
    return tree_leaves(node.meta.get("val"))[0]


def time_axes(node: fx.Node) -> list[int]:
    """Those axes of its result whose size depends on T."""
    result = _result_of(node)
    shape = result.shape if isinstance(result, Tensor) else ()
    return [axis for axis, size in enumerate(shape) if not is_concrete_int(size)]


def time_size(node: fx.Node) -> int:
    """In the example: the size of its time axis, or 0 unless it has just one."""
    axes = time_axes(node)
    if len(axes) != 1:
        return 0
    return _result_of(node).size(axes[0]).node.hint or 0  # it has none if values decide it


def is_attention(node: fx.Node) -> bool:
    """Over time, and not over heads or learnt vectors."""
    if node.target is not aten.scaled_dot_product_attention.default:
        return False
    keys: Any = node.args[1]
    return time_axes(keys) == [keys.meta["val"].dim() - 2]


def token_flow(graph: fx.Graph) -> tuple[set[fx.Node], fx.Node | None]:
    """The nodes that depend on the ids, and the one of them that keeps only the last token.

    Every other must treat each token alone.
    """
    (idx,) = graph.find_nodes(op="placeholder")
    of_all, of_last = {idx}, set[fx.Node]()
    takes_last = None
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if node.op != "call_function" or node.target is aten.sym_size.int:
            continue
        if of_last.intersection(inputs):
            of_last.add(node)
            is_alone = not any(map(time_axes, inputs))
        elif not of_all.intersection(inputs):
            continue
        elif time_axes(node):
            of_all.add(node)
            size = time_size(node)
            is_alone = size > 0 and size % time_size(idx) == 0 and not _works_along_time(node)
        else:
            of_last.add(node)
            is_alone, takes_last = takes_last is None, node
        if not is_alone:
            line = (node.stack_trace or "").strip().rpartition("\n")[2].strip()
            raise MixesTokens(f"{node.target} works across tokens, in: {line}")
    return of_all | of_last, takes_last


def _works_along_time(node: fx.Node) -> bool:
    """As a running sum does, which keeps the shape, or an index that picks other tokens."""
    source = node.all_input_nodes[0]
    names = [argument.name for argument in _schema_of(node, "arguments")]
    given: Any = dict(zip(names, node.args, strict=False)) | node.kwargs
    axes = []
    if isinstance(given.get("indices"), list):
        axes = [axis for axis, index in enumerate(given["indices"]) if index is not None]
    elif time_axes(node) == time_axes(source) and not getattr(node.target, "is_view", False):
        dims = tree_leaves([given.get("dim"), given.get("dims")])
        axes = [dim % _result_of(source).dim() for dim in dims if dim is not None]
    return any(axis in axes for axis in time_axes(source))
