"""A program written against 0.3.0, on what its reference added. It prints seeded text.

Its arguments are a model's folder and a device.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import torch

from model import GPT, GPTConfig
from nanogpt_inference import load

folder, device = sys.argv[1:]
START = [0, 1, 2, 3, 4, 1, 1, 0, 3, 2]
PROMPTS = ["ab", [2], np.array(START), torch.tensor([*START, 1])]
SETTINGS = {
    "plain": {"temperature": 3, "top_k": None},
    "filtered": {"temperature": 5, "top_k": 4, "top_p": 0.8},
    "bias": {"temperature": 4, "logit_bias": {1: -math.inf, 2: 3}, "repetition_penalty": 1.3},
    "window": {"temperature": 4, "window": 12, "stride": 3, "stop": ["dd", "c\n"]},
}


def show(label, value):
    print(label, json.dumps(value))


def roughly(logprobs):
    return [round(logprob) for logprob in logprobs]


for dtype in ("auto", "int8"):
    gpt = load(folder, device=device, dtype=dtype)
    show(f"{dtype} engine", gpt.engine)
    for label, settings in SETTINGS.items():
        samples = gpt.generate(PROMPTS, num_samples=2, max_new_tokens=24, seed=1, **settings)
        show(f"{dtype} {label}", [(sample.text, sample.stop) for sample in samples])

    (made,) = gpt.generate([0, 1], max_new_tokens=3, temperature=4, seed=2, top_logprobs=2)
    likeliest = [[token for token, _ in pairs] for pairs in made.top_logprobs]
    show(f"{dtype} row", [list(made.as_dict()), made.prompt_ids, made.tokens, likeliest])

    for score in gpt.score("ab", ["cd", [1, 1]], top_logprobs=1):
        fields = list(score.as_dict())[:8]  # later releases add theirs at the end
        show(f"{dtype} choice", [fields, score.tokens, roughly(score.logprobs)])
    (score,) = gpt.score(START * 2, window=8, overlap=3)
    show(f"{dtype} windows", roughly(score.logprobs))

    weights = torch.load(Path(folder, "ckpt.pt"))["model"]
    live = GPT(GPTConfig(16, 5, 1, 2, 8))
    live.load_state_dict(weights)
    gpt = load(live, device=device, dtype=dtype, tokenizer=Path(folder, "meta.pkl"))
    live.transformer.wpe.weight.data.neg_()
    for source in (live, weights, gpt.model):
        gpt.update(source)
        show(f"{dtype} update", "".join(gpt.stream("ab", max_new_tokens=24, temperature=4, seed=3)))
