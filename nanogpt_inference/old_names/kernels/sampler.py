from nanogpt_inference.backends.gpu import sample  # noqa: F401
from nanogpt_inference.kernels.gpu.sampler import INF, SIZE, TILE, sample_rows  # noqa: F401
