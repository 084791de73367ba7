"""A released name for nanogpt_inference/loading/checkpoint.py."""

from nanogpt_inference.loading.checkpoint import *  # noqa: F403
