"""The names of the top-level checkpoint.py."""

# ruff: noqa: F401, F403
from nanogpt_inference.loading.checkpoint import *
from nanogpt_inference.loading.weights import SavedConfig, adopt, read_tensors, saved_fields
from nanogpt_inference.model import GPTConfig
