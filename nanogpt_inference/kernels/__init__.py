"""Step 5: Triton kernels. Start reading at forward.py."""

from nanogpt_inference.kernels.forward import *  # noqa: F403
