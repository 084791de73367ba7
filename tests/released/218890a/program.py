"""A program that follows the docs of 218890a: every call, keyword and flag, in float32.

Its arguments are the path of sample.py, a device and some engines. It prints JSON Lines.
"""

import contextlib
import io
import json
import math
import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch

from nanogpt_inference import load

sample_py, device, *engines = sys.argv[1:]
SAVED = Path(__file__).resolve().parent.parent
PROMPTS = ["ab", [2], "abcd\nabcdabcdab"]


def show(label, value):
    print(json.dumps([label, value]))


def rows(results):
    return [result.as_dict() for result in results]


def no_repeats(input_ids, scores):
    return scores.scatter(1, input_ids[:, -1:], -math.inf).clamp(max=3)


KEYWORDS = {
    "filtered": {"top_k": 4, "top_p": 0.8, "num_samples": 2, "batch_size": 4},
    "greedy": {"temperature": 0, "logprobs": True},
    "penalty": {"repetition_penalty": 1.5, "logit_bias": {1: -2}},
    "window": {"window": 12, "stride": 3, "stop": ["dd", "c\n"], "include_stop": True},
    "ends": {"stop_token_ids": [4], "stop_at_eot": False, "top_logprobs": 2},
    "processor": {"logits_processor": no_repeats},
}
WILD = {"max_new_tokens": 20, "temperature": 4, "seed": 1}


def call_python(engine):
    gpt = load(SAVED, device=device, dtype="float32", engine=engine)
    show(f"{engine} engine", gpt.engine)
    for label, keywords in KEYWORDS.items():
        show(f"{engine} {label}", rows(gpt.generate(PROMPTS, progress=False, **WILD | keywords)))
    show(f"{engine} iterate", [sample.text for sample in gpt.iterate(PROMPTS, **WILD)])
    torch.manual_seed(2)
    show(f"{engine} stream", "".join(gpt.stream("ab", max_new_tokens=20, temperature=4)))
    story = "a"
    for _ in range(3):
        story += gpt.generate(story, **WILD | {"max_new_tokens": 4}, cache_prompt=True)[0].text
    show(f"{engine} story", story)
    choices = gpt.score("ab", ["cd", [1, 1]], top_logprobs=1, entropy=True, delimiter="\n")
    windows = gpt.score("abcd\n" * 4, window=8, overlap=3, words=True)
    show(f"{engine} scores", rows(choices + windows))


def change_the_model():
    gpt = load(SAVED / "ckpt.pt", device=device, dtype="float32", draft=SAVED)
    show("draft", gpt.generate("ab", **WILD | {"max_new_tokens": 12})[0].text)
    gpt = load(gpt.model, device=device, dtype=torch.float32, tokenizer=SAVED / "meta.pkl")
    direction = torch.linspace(-1, 1, 8, device=device)
    with gpt.model.transformer.h[0].register_forward_hook(lambda _, x, y: y + direction):
        show("hook", [rows(gpt.generate(PROMPTS, **WILD) + gpt.score(PROMPTS[::2])), gpt.engine])
    weights = torch.load(SAVED / "ckpt.pt")["model"]
    weights["transformer.wpe.weight"].neg_()
    gpt.update(weights)
    show("update", [rows(gpt.generate(PROMPTS, **WILD, repetition_penalty=1.5)), gpt.engine])
    return gpt.model


@torch.no_grad()
def call_the_model(model):
    idx = torch.tensor([[0, 1, 2], [3, 4, 0]], device=device)
    torch.manual_seed(3)
    show("generate", model.generate(idx[:1], 20, 4.0, 4, top_p=0.9, stride=2).tolist())
    cache = model.new_cache(2, 8)
    pos = torch.tensor([2, 1], device=device)
    passes = {
        "prefill": model.prefill(idx, pos, cache),
        "decode": model.decode(idx[:, :1], pos + 1, cache),
        "halves": model.head(model.hidden(idx))[:, 1],
    }
    for label, logits in passes.items():
        show(label, logits[:, :5].log_softmax(1).tolist())


RECORDS = [
    {"id": 7, "q": "ab", "c1": "cd", "c2": "b", "key": 1, "temperature": 0, "topic": "x"},
    {"id": 8, "q": "abcd", "c1": "a", "c2": "dd", "key": 0, "top_k": 2, "seed": 5, "topic": "y"},
    {"id": 9, "q": "c", "c1": "b", "c2": "c", "key": 0, "max_tokens": 5, "topic": "z"},
]
COMMANDS = [
    "--start=ab --num_samples=2 --top_k=4 --top_p=0.9 --seed=2 --batch_size=1 --engine=kv_cache",
    "--start=FILE:start.txt --repetition_penalty=1.4 --logit_bias=0:1.5 --stride=2 --window=9",
    "--start=a --stop=dd --stop_token_ids=4 --include_stop --stop_at_eot=False --top_logprobs=1",
    "config.py --logprobs --format=jsonl --compile=False --num_samples=1",
    "--interactive --draft={saved} --tokenizer={saved}/meta.pkl --max_new_tokens=9",
    "--prompts=set.jsonl --prompt_field=q --per_prompt --keep=topic --num_samples=1",
    "--prompts=set.jsonl --prompt_field=q --score --continuation_field=c1 "
    "--continuation_field=c2 --label_field=key --delimiter=d --words --entropy",
    "--prompts=val.bin --score --overlap=2 --bos=False",
    "--start=ab --format=none --init_from={saved}",
]


def run_commands():
    Path("start.txt").write_text("ab\ncd")
    Path("config.py").write_text("start = 'dc'\ntop_k = 3\n")
    Path("set.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    Path("val.bin").write_bytes(bytes([1, 0, 4, 0, 2, 0, 0, 0, 3, 0]) * 5)
    common = f"--out_dir={SAVED} --device={device} --dtype=float32"
    common += " --temperature=4 --max_new_tokens=20"
    for command in COMMANDS:
        sys.argv = [sample_py, *common.split(), *command.format(saved=SAVED).split()]
        sys.stdin = io.StringIO("ab\nc\n")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(sample_py, run_name="__main__")
        lines = printed.getvalue().splitlines()
        show(command, [json.loads(line) if line.startswith("{") else line for line in lines])


for engine in engines:
    call_python(engine)
call_the_model(change_the_model())
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    run_commands()
    os.chdir(SAVED)
