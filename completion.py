"""A released name for nanogpt_inference/batching/job.py and request.py."""

import nanogpt_inference.released  # noqa: F401
from nanogpt_inference.batching.job import *  # noqa: F403
from nanogpt_inference.batching.request import *  # noqa: F403
