"""Does a changed model give the same logits with the KV cache as without?

model.py asks this for its own loop. The scheduler asks more of a model: its rows stand at different
positions, and a prompt may be padded.
"""

from collections.abc import Sequence

import torch

from nanogpt_inference.backends.kv_cache import cache_spec
from nanogpt_inference.checks import cause_of
from nanogpt_inference.common import device_of, generating
from nanogpt_inference.loading.probing import probe_text
from nanogpt_inference.model import GPT, within_rounding, without_hooks

SHORT = 5  # tokens in the second text


def cache_fault(model: GPT, length: int, end_tokens: Sequence[int]) -> str | None:
    """What goes wrong, if anything, in a padded prefill and a decode step of texts this long."""
    model = without_hooks(model)
    device = device_of(model)
    T = min(max(length, 4 * SHORT), model.config.block_size)
    if T < 3:
        return "its window is too short to try the KV cache"
    long = probe_text(model.config, T - 1, end_tokens).to(device)  # one slot stays empty
    short = long[:, -SHORT:]
    pos = long.new_tensor([long.size(1) - 1, short.size(1) - 1])

    with generating(device):
        try:
            cache = cache_spec(model).zeros(2, T, device)
            model.prefill(long[:, :-1], pos[:1] - 1, list(cache[:, :, :1]))
            padded = model.prefill(short, pos[1:] - 1, list(cache[:, :, 1:]))
            decoded = model.decode(torch.cat([long[:, -1:], short[:, -1:]]), pos, list(cache))
        except Exception as error:  # such as from a layer that takes no cache
            return f"it fails with the KV cache ({cause_of(error)})"
        texts = long, short, short[:, :-1]
        pairs = zip([*decoded, *padded], texts, strict=True)
        if all(within_rounding(cached, model(text)[0][0, -1]) for cached, text in pairs):
            return None
    return "its logits differ with the KV cache, where a step gets only one token"
