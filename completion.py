"""A released name for nanogpt_inference/batching/job.py and request.py."""

from nanogpt_inference.old_names._completion import *  # noqa: F403
