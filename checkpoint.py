"""A released name for nanogpt_inference/loading/checkpoint.py."""

import nanogpt_inference.released  # noqa: F401
from nanogpt_inference.loading.checkpoint import *  # noqa: F403
