"""Short fused runs on awkward sizes for compute-sanitizer, without graphs' shared memory pool."""

from dataclasses import replace

import torch
from helpers import collect, owner, random_prompts, tiny_model

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.loading.tokenizer import ids_only
from nanogpt_inference.model import Sampling

model = tiny_model(dtype=torch.float16, n_head=3, n_embd=144, vocab_size=5003, block_size=136)
request = Request(2, 7, Sampling(1, 20, 0.9), stride=2, batch_size=12)
heads = random_prompts([120, 41])
with_prefixes = [[*heads[i % 2], i % 7] for i in range(70)]


def without_graphs(dtype):
    gpt = owner("fused", model, ids_only(5003), dtype)
    gpt.backend.engine = replace(gpt.backend.engine, graphs=False)
    return gpt


gpt = without_graphs("float16")
collect(gpt, random_prompts([132]), 7, Sampling(1, 200, 0.9))
collect(gpt, random_prompts([132, 1, 9] * 6), 7, Sampling(1, None, 0.5))
collect(gpt, random_prompts([2] * 130), 2, Sampling(1, 200))
list(Job(gpt, random_prompts([132, 1, 9, 70] * 5), request))
job = Job(gpt, with_prefixes, request)
list(job)
assert all(job._prefixes)
gpt.score(with_prefixes)

gpt = without_graphs("int8")
collect(gpt, random_prompts([132]), 3)
list(Job(gpt, with_prefixes, request))
print("finished")
