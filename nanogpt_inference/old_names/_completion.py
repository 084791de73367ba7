"""The names of the top-level completion.py."""

# ruff: noqa: F401, F403
from collections import defaultdict

from nanogpt_inference.backends.choice import backend_of as backend_for
from nanogpt_inference.batching.job import *
from nanogpt_inference.batching.outputs import FIELDS, TextStream
from nanogpt_inference.batching.request import MAX_BATCH_SIZE, MAX_NEW_TOKENS
from nanogpt_inference.batching.sequence import Sequence as Entry
from nanogpt_inference.checks import MAX_TOP_LOGPROBS, check_text
from nanogpt_inference.json_rows import as_pairs, as_row, shortened
from nanogpt_inference.loading.texts import MAX_PROMPT_CHARACTERS
from nanogpt_inference.model import GPT, Engine, GPTConfig, Sampling, dtype_of
from nanogpt_inference.old_names._dropped import (  # type: ignore[assignment]
    as_given,
    encode_prompts,
    rows_that_fit,
)

SLOTS = defaultdict(lambda: 64, cuda=1024)
SURROGATES = "[\ud800-\udfff]"
