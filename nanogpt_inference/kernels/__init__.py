"""Step 5: fused kernels. Start reading at forward.py for a GPU, and at cpu.c for a CPU."""

from functools import partial

from nanogpt_inference.old_names import moved_out_of

__getattr__ = partial(moved_out_of, "kernels")
