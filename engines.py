"""A released name for sample.py's table of engines, and for nanogpt_inference/engines.py."""

from nanogpt_inference import lesson
from nanogpt_inference.engines import Unavailable, choose, fused_engine  # noqa: F401

ENGINES = lesson.load("sample").ENGINES
sample_by_rejection = lesson.load("sample").sample_by_rejection
