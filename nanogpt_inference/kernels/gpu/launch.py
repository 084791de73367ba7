"""What the kernels share: how they are launched, and how they overlap.

One rule makes the overlap safe: before `wait`, a kernel writes nothing, and reads nothing that an
earlier kernel of this step writes. No sum depends on the order in which programs run, so results
repeat exactly. Capitals are pointers and compile-time constants. BM, BN, ... are block sizes.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, nn
from triton.language import constexpr
from triton.language import tensor as Value
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nanogpt_inference.kernels.gpu import tiles
from nanogpt_inference.kernels.gpu.compiling import compile_together as compile_together
from nanogpt_inference.kernels.gpu.compiling import rehearsal, undisturbed


def launch(
    kernel: Any, grid: tuple[int, ...], *args: Any, overlap: bool = True, **options: Any
) -> None:
    """With `overlap`, on Hopper and later, the kernel may start while the one before it runs."""
    pdl = tiles.hardware(args[0].device).pdl
    options |= {"PDL": pdl, "launch_pdl": pdl and overlap, "enable_fp_fusion": True}
    hash_helpers_first(kernel)
    if rehearsal.launches is None:
        undisturbed(kernel[grid], *args, **options)
    else:
        rehearsal.note(kernel, args, options)


def hash_helpers_first(function: Any) -> None:
    """In Triton 3.6, a kernel's key in the disk cache depends on which helpers were hashed before.

    So always hash them all first. Otherwise a later run can miss the cache, and compile again.
    """
    if isinstance(function, triton.JITFunction) and function.hash is None:
        for name in function.fn.__code__.co_names:
            if name != function.__name__:  # our `store` calls `tl.store`
                hash_helpers_first(function.fn.__globals__.get(name))
        hash(function)


@triton.jit
def wait(early: Value, PDL: constexpr) -> None:
    """Wait for the kernel before this one to finish, and let the one after it start.

    `early` lets it start now, to load its weights sooner, at the price of room on the chip.
    """
    if PDL:
        if early:
            gdc_launch_dependents()
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(WEIGHTS: Value, size: Value, PDL: constexpr) -> None:
    """Each program pulls its share of `size` bytes of a later kernel's weights into L2."""
    if PDL and size > 0:
        programs = tl.num_programs(0) * tl.num_programs(1)
        share = tl.cdiv(size, programs * 128) * 128
        start = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * share
        if start < size:
            tl.inline_asm_elementwise(
                "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
                "  @first cp.async.bulk.prefetch.L2.global [$1], $2; }",
                "=&r,l,r",
                [WEIGHTS.to(tl.int64) + start, tl.minimum(share, size - start)],
                tl.int32,
                is_pure=False,
                pack=1,
            )


def overlap_arguments(
    overlap: tiles.Overlap, prefetch: nn.Linear | None, stand_in: Tensor
) -> tuple:
    """NEXT, before, after and early. As constants, they would each make a new kernel variant."""
    most = prefetch.weight.nbytes if prefetch else 0
    sizes = [
        min(int(megabytes * 1e6), most) // 128 * 128
        for megabytes in (overlap.before, overlap.after)
    ]
    return prefetch.weight if prefetch else stand_in, *sizes, int(overlap.early)
