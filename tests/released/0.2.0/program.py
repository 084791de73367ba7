"""A program written against 0.2.0, which saved the files here.

Its arguments are a model's folder, a device and some engines. It prints seeded text.
"""

import json
import sys

import torch

import checkpoint
from completion import Job, Request
from model import Sampling
from nanogpt_inference import load

folder, device, *engines = sys.argv[1:]
PROMPTS = ["ab", "c", "abcd\nab", "ab"]
SETTINGS = {
    "plain": {"temperature": 3, "top_k": None},
    "filtered": {"temperature": 5, "top_k": 4, "top_p": 0.8},
    "penalty": {"temperature": 4, "repetition_penalty": 1.3, "stop": "dd", "batch_size": 3},
    "stride": {"temperature": 4, "stride": 5},
}


def show(label, value):
    print(label, json.dumps(value))


for engine in engines:
    gpt = load(folder, device=device, dtype="auto" if device == "cpu" else "float32", engine=engine)
    for label, settings in SETTINGS.items():
        samples = gpt.generate(PROMPTS, num_samples=2, max_new_tokens=24, seed=1, **settings)
        show(f"{engine} {label}", [sample.text for sample in samples])

    torch.manual_seed(2)
    show(f"{engine} stream", "".join(gpt.stream("ab", max_new_tokens=24, temperature=4)))

    own = {
        0: Request(1, 9, Sampling(0)),
        1: Request(1, 20, Sampling(6, None, 0.7), seed=4),
        2: Request(1, 12, Sampling(5, 3)),
    }
    job = Job(gpt.decoder, gpt.tokenizer, PROMPTS, Request(1, 24, Sampling(4), seed=3), own)
    show(f"{engine} own settings", [sample.text for sample in job])

    torch.manual_seed(5)
    chunks = gpt.decoder.stream([[0, 1], [2]], 24, Sampling(4, 4, 0.9))
    show(f"{engine} decoder", torch.cat(list(chunks), dim=1).tolist())

    scores = gpt.score(["ab", "abcd"], continuations=["cd", None])
    show(f"{engine} scores", [[round(logprob, 2) for logprob in s.logprobs] for s in scores])

model, tokenizer = checkpoint.load(folder, device=device, dtype="float32")
torch.manual_seed(6)
show("generate", model.generate(torch.tensor([[0, 1]], device=device), 24, 4.0, 4).tolist())
