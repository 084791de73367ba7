"""The path that `old_names` had in 0.2.0."""

from nanogpt_inference.old_names import NAMES, moved_out_of  # noqa: F401
