"""Short fused runs on awkward sizes for compute-sanitizer, without graphs' shared memory pool."""

from dataclasses import replace

import torch
from helpers import NUMBERS, collect, engine, random_prompts, spelled, tiny_model

from model import Decoder, Sampling
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.loading.int8 import use_int8
from nanogpt_inference.scoring.scoring import Scoring

model = tiny_model(dtype=torch.float16, n_head=3, n_embd=144, vocab_size=5003, block_size=136)
decoder = Decoder(model, replace(engine("fused", model), graphs=False))
collect(decoder, random_prompts([132]), 7, Sampling(1, 200, 0.9))
collect(decoder, random_prompts([132, 1, 9] * 6), 7, Sampling(1, None, 0.5))
collect(decoder, random_prompts([2]), 6)
prompts = spelled(random_prompts([132, 1, 9, 70] * 5))
request = Request(2, 7, Sampling(1, 20, 0.9), stride=2, batch_size=12)
list(Job(decoder, replace(NUMBERS, pieces=[b"x"] * 5003), prompts, request))
heads = random_prompts([120, 41])
prompts = spelled([[*heads[i % 2], i % 7] for i in range(70)])
job = Job(decoder, replace(NUMBERS, pieces=[b"x"] * 5003), prompts, request)
assert all(job._prefixes)
list(job)
list(Scoring(decoder, job.tokenizer, prompts))
use_int8(model)
decoder.release()
collect(decoder, random_prompts([132]), 3)
list(Job(decoder, job.tokenizer, prompts, request))
print("finished")
