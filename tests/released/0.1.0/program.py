"""A program written against 0.1.0, which saved the files here. Its argument is a model's folder."""

import importlib
import sys

import torch

import checkpoint
import engines
from completion import Job, Request
from model import GPT, Decoder, Engine, Sampling

model, tokenizer = checkpoint.load("resume", out_dir=sys.argv[1])
name, engine = engines.choose("auto", model)
decoder = Decoder(model, engine)
request = Request(num_samples=2, max_new_tokens=12, sampling=Sampling(0.8, top_k=200), stop="\n")
job, seen = Job(decoder, tokenizer, ["ab", "c"], request), []
torch.manual_seed(0)
samples = list(job)
torch.manual_seed(0)
assert job.run(0, lambda batch: seen.append(batch[0].settled(request))) == samples
assert seen[-1] == samples[0].text.encode()

chunks = torch.cat(list(decoder.stream([[0, 1]], 20, Sampling(0))), dim=1)
idx = torch.tensor([[0, 1]], device=decoder.device)
assert (
    model.generate(idx, 20, 0, None, top_p=0.5, stride=1, engine=Engine())[:, 2:].tolist()
    == chunks.tolist()
)
assert (
    GPT.from_weights(model.config, model.state_dict())
    .for_inference("cpu", torch.float32)
    .config.gelu
    == "tanh"
)

importlib.import_module("output").Output(job, "jsonl", name).write(samples[:1])
print(tokenizer.decode(chunks[0].tolist()))
