"""A released name for nanogpt_inference/loading/checkpoint.py."""

from nanogpt_inference.old_names._checkpoint import *  # noqa: F403
