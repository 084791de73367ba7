"""Short fused runs on awkward sizes, for compute-sanitizer. No graphs: each tensor is its own allocation."""

from dataclasses import replace

import torch
from helpers import collect, engine, random_prompts, tiny_model

from model import Decoder, Sampling

model = tiny_model(dtype=torch.float16, n_head=3, n_embd=144, vocab_size=5003, block_size=136)
decoder = Decoder(model, replace(engine("fused", model), graphs=False))
collect(decoder, random_prompts([132]), 7, Sampling(1, 200, 0.9))
collect(decoder, random_prompts([132, 1, 9] * 6), 7, Sampling(1, None, 0.5))
collect(decoder, random_prompts([2]), 6)
print("finished")
