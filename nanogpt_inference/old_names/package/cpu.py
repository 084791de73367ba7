from nanogpt_inference.backends.linear import *  # noqa: F403
from nanogpt_inference.loading.half import *  # noqa: F403
from nanogpt_inference.old_names._pickles import HalfLinear  # noqa: F401
