"""The names of the top-level completion.py."""

from collections import defaultdict

from nanogpt_inference.backends.memory import rows_that_fit  # noqa: F401
from nanogpt_inference.batching.job import *  # noqa: F403
from nanogpt_inference.batching.request import *  # noqa: F403
from nanogpt_inference.loading.encoding import MAX_PROMPT_CHARACTERS, encode_prompts  # noqa: F401

SLOTS = defaultdict(lambda: 64, cuda=1024)
SURROGATES = "[\ud800-\udfff]"
