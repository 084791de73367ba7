"""Kernel fusion: GPT-2's passes and its sampler, in Triton for a GPU and in C for a CPU.

Only `backends/` calls them. Start reading at gpu/forward.py, or at cpu/forward.c.
"""

from functools import partial
from typing import Any

from nanogpt_inference.old_names import moved_out_of, old_modules_of

__path__.append(old_modules_of("kernels"))
__getattr__ = partial(moved_out_of, "kernels")


def int8_of(model: Any) -> Any:
    """The twin that holds the model's matrices in 8 bits, or None."""
    return vars(model).get("int8")
