"""A user's `logits_processor`. It is Python, so it runs between two graphs.

transformers calls it once a step, with every sample in its own row, padded to one length. We call
it on whichever rows have one length just now. A function of its arguments alone cannot tell the two
apart. Any other would go wrong without a sign. So a fresh copy of it gets the same rows, placed as
transformers would place them, and the two results must agree.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogpt_inference.backends.transfers import put
from nanogpt_inference.batching.sequence import Sequence
from nanogpt_inference.checks import cause_of

EXACT_PLACES = 16  # later samples only move down a row, which costs less
PLAIN = int | float | str | list | dict | set | None
REMEDY = "give it one prompt and one sample a call"


class UserProcessors:
    def __init__(self, functions: tuple, prompt_lengths: list[int], num_samples: int) -> None:
        self.functions = functions
        self.prompt_lengths = prompt_lengths
        self.longest = max(prompt_lengths)
        self.num_samples = num_samples
        self.total = len(prompt_lengths) * num_samples
        self.unused = []  # a copy of each, and whether it holds the padded length
        for function in functions if self.total > 1 else ():
            held: list[int] = []
            self.unused.append((_copy(function, held), self.longest in held))

    @torch.no_grad()
    def __call__(
        self, scores: Tensor, tokens: Tensor, rows: dict[int, Sequence], lengths: np.ndarray
    ) -> None:
        """Change these rows of `scores`. Their windows lie in `tokens`, and have these lengths."""
        groups = defaultdict(list)
        for row, sequence in rows.items():
            groups[len(sequence.dropped), int(lengths[row])].append(row)
        for (dropped, length), group in groups.items():
            sequences = [rows[row] for row in group]
            some: Any = slice(group[0], group[-1] + 1)  # which needs no transfer
            if group[-1] - group[0] >= len(group):
                some = put(np.array(group), scores.device)
            ids = tokens[some, :length]
            if dropped:
                ids = torch.cat([ids.new_tensor([s.dropped for s in sequences]), ids], dim=1)
            result = self._checked(sequences, ids, scores[some])
            top = result.amax(1, keepdim=True)  # if it is huge, the temperature would overflow it
            scores[some] = (result - top.where(top.abs() > 1e4, 0)).to(scores)

    def _checked(self, some: list[Sequence], ids: Tensor, scores: Tensor) -> Tensor:
        places = [s.prompt_index * self.num_samples + s.sample_index for s in some]
        if len(places) == self.total and places == sorted(places):  # just as in transformers
            return _apply(self.functions, ids, scores)
        if max(places) >= EXACT_PLACES:
            places = list(range(1, len(some) + 1))
        source = np.zeros(max(places) + 1, np.int64)  # the first row also fills the gaps
        source[places] = range(len(some))
        padding = self.longest - self.prompt_lengths[some[0].prompt_index]
        fresh = [
            partial(_padded, _copy(function, []), padding * knows_the_length)
            for function, knows_the_length in self.unused
        ]
        try:
            result = _apply(self.functions, ids, scores)
            again = _apply(fresh, ids[source], scores[source])[places]
        except (LookupError, RuntimeError) as error:  # as from a tensor with a row for each sample
            problem = f"`logits_processor` failed on a part of the batch ({cause_of(error)})"
            raise ValueError(f"{problem}: if it needs the whole, {REMEDY}") from error
        if not again.allclose(result, rtol=1e-3, atol=1e-3, equal_nan=True):
            raise ValueError(
                "`logits_processor` depends on a row's place, on the batch's padded length or on "
                f"its earlier calls, and our rows come and go: {REMEDY}"
            )
        return result


def _padded(function: Callable, padding: int, ids: Tensor, scores: Tensor) -> Tensor:
    """With an id that is not in the text, so that it makes no n-gram of it."""
    if padding:
        pad = min(set(range(ids.numel() + 1)) - set(ids.flatten().tolist()))
        ids = F.pad(ids, (padding, 0), value=min(pad, scores.size(1) - 1))
    return function(ids, scores)


def _apply(functions: Any, ids: Tensor, scores: Tensor) -> Tensor:
    """They get copies, to keep or to change."""
    ids, result = ids.clone(), scores.clone()
    for function in functions:
        result = function(ids, result)
        is_tensor = isinstance(result, Tensor)
        if not (is_tensor and result.shape == scores.shape and result.is_floating_point()):
            found = type(result).__name__
            if is_tensor:
                found = f"{result.dtype} of the shape {tuple(result.shape)}"
            expected = f"a tensor of floats with the shape of its scores, {tuple(scores.shape)}"
            raise ValueError(f"`logits_processor` must return {expected}, not {found}")
    return result


def _copy(thing: Any, held: list[int], depth: int = 3) -> Any:
    """With state of its own, but with the same tensors and models. `held` gets its integers."""
    inner = partial(_copy, held=held, depth=depth - 1)
    if type(thing) is int:
        held.append(thing)
    if type(thing) in (list, dict, set):
        return thing.copy()
    if depth == 0 or isinstance(thing, nn.Module | type | Tensor):
        return thing
    if isinstance(thing, MethodType):
        return MethodType(thing.__func__, inner(thing.__self__))
    if isinstance(thing, partial):
        keywords = {name: inner(value) for name, value in thing.keywords.items()}
        return partial(inner(thing.func), *map(inner, thing.args), **keywords)
    if isinstance(thing, FunctionType):
        code, scope = thing.__code__, thing.__globals__
        scope = scope | {name: inner(scope[name]) for name in scope.keys() & code.co_names}
        cells = tuple(CellType(inner(cell.cell_contents)) for cell in thing.__closure__ or ())
        twin = FunctionType(code, scope, None, tuple(map(inner, thing.__defaults__ or ())), cells)
        twin.__kwdefaults__ = thing.__kwdefaults__
        return twin
    state = getattr(thing, "__dict__", None)
    if state is None or not (callable(thing) or all(isinstance(x, PLAIN) for x in state.values())):
        return thing
    twin = copy.copy(thing)
    if twin is not thing:
        vars(twin).update({name: inner(value) for name, value in state.items()})
    return twin
