"""Generate text from GPT-2 or a nanoGPT checkpoint. `python sample.py --help` lists the settings."""

from nanogpt_inference.terminal import command

if __name__ == "__main__":
    command.quiet_ctrl_c()

import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from configurator import parse, setting
from model import Batch, Decoder, Engine, Sampling, sample_by_sorting
from nanogpt_inference import engines
from nanogpt_inference.batching.job import Job, Request
from nanogpt_inference.batching.ranks import Ranks
from nanogpt_inference.loading import checkpoint
from nanogpt_inference.terminal.output import FORMATS, Output
from nanogpt_inference.terminal.prompts import read_prompts, read_text


def sample_by_rejection(logits: Tensor, sampling: Sampling, batch: Batch) -> None:
    """FlashInfer's sampler needs no sort: it draws first, and draws again if the token is outside top-p."""
    from flashinfer import sampling as flashinfer

    if sampling.greedy:
        return sample_by_sorting(logits, sampling, batch)  # which is an argmax, and does not sort
    k, p = sampling.limits(logits.size(1))
    kept = flashinfer.top_k_mask_logits(logits, k) if k < logits.size(1) else logits
    # With its default seed, a graph would replay one draw forever. The offset grows with the text.
    token = flashinfer.top_p_sampling_from_probs(
        flashinfer.softmax(kept, sampling.temperature), p, seed=batch.seed, offset=batch.length[:1] * 1024
    )
    batch.append(token, logits)


ENGINES = {  # each is the one before it with one thing changed
    "baseline": lambda: Engine(),
    "kv_cache": lambda: Engine(cache=True),
    "sampling": lambda: Engine(cache=True, sampler=sample_by_rejection),
    "cuda_graphs": lambda: Engine(cache=True, sampler=sample_by_rejection, graphs=True),
    "fused": engines.fused_engine,
}


@dataclass
class Settings:
    """Generate text from GPT-2 or a nanoGPT checkpoint."""

    init_from: str = setting(
        "auto", "resume, or a GPT-2 hub name or folder; auto: out_dir's checkpoint, else gpt2", path=True
    )
    out_dir: str = setting("out", "the folder with nanoGPT's ckpt.pt", path=True)
    start: str = setting("\n", "the prompt, or FILE:path to read it from a file")
    prompts: str = setting("", "a file of prompts: one a line, or JSON Lines; - for stdin", path=True)
    interactive: bool = setting(False, "load once, then answer each line of standard input")
    num_samples: int = setting(10, "samples for each prompt (1 if interactive)")
    max_new_tokens: int = setting(500, "the most tokens in a sample")
    temperature: float = setting(0.8, "lower is safer, higher is wilder; 0 is greedy")
    top_k: int | None = setting(200, "keep the k likeliest tokens; 0 or None keeps all")
    top_p: float | None = setting(None, "then keep the likeliest that add up to this probability")
    stop: str = setting("", "end a sample where this text appears; in bash, a newline is $'\\n'")
    stop_at_eot: bool = setting(True, "end a sample at end-of-text")
    stride: int = setting(1, "past block_size, drop this many old tokens at once; more is faster")
    format: str = setting("text", "text, or jsonl for one object a sample")
    batch_size: int | None = setting(None, "samples made at once; None: what fits, up to 512")
    seed: int = setting(1337, "the same seed, settings and machine give the same text")
    device: str = setting("auto", "cuda, cuda:N, mps or cpu; auto takes the first there is")
    dtype: str = setting("auto", "float16, bfloat16 or float32; auto: float32 on a CPU, else float16")
    engine: str = setting("auto", f"{', '.join(ENGINES)}; auto takes the fastest")
    compile: bool = setting(False, "use torch.compile (on a GPU: with cuda_graphs, not fused)")

    def request(self) -> Request:
        sampling = Sampling(self.temperature, self.top_k, self.top_p)
        return Request(self.num_samples, self.max_new_tokens, sampling, self.stop, self.stop_at_eot,
                       self.stride, self.batch_size)


def read_settings(argv: list[str], ranks: Ranks) -> Settings:
    """Parse the arguments, resolve what depends on which were given, and check the rest."""
    given = parse(Settings, argv)
    s = Settings(**given)
    if s.init_from == "auto":
        resume = "out_dir" in given or Path(s.out_dir, "ckpt.pt").exists()
        s.init_from = "resume" if resume else "gpt2"
    if s.interactive and "num_samples" not in given:
        s.num_samples = 1
    if ("start" in given) + ("prompts" in given) + s.interactive > 1:
        raise ValueError("give only one of --start, --prompts and --interactive")
    if "prompts" in given and not s.prompts:
        raise ValueError("--prompts needs a file, or - for standard input")
    if s.interactive and ranks.size > 1:
        raise ValueError("--interactive runs in one process: start it without torchrun")
    for name, choices in (("format", FORMATS), ("engine", ("auto", *ENGINES))):
        if getattr(s, name) not in choices:
            raise ValueError(f"--{name} must be one of {', '.join(choices)}")
    if not -(2**63) <= s.seed < 2**63:
        raise ValueError("--seed must fit in 64 bits")
    s.request()
    if ranks.size > 1 and str(checkpoint.placement(s.device)[0]) == "cuda":
        s.device = f"cuda:{ranks.local_rank}"
    return s


def given_prompts(s: Settings) -> dict[str, str]:
    if s.prompts:
        return read_prompts(s.prompts)
    if s.start.startswith("FILE:"):
        return {s.start[5:]: read_text(os.path.expanduser(s.start[5:]))}
    return {"--start": s.start}


def generate(s: Settings, ranks: Ranks) -> None:
    with ranks.together():  # rank 0 alone reads the prompts: other machines may not have the file
        prompts = given_prompts(s) if ranks.rank == 0 else {}
    prompts = ranks.gather(prompts)[0]
    with ranks.together():
        model, tokenizer = checkpoint.load(s.init_from, s.out_dir, s.device, s.dtype)
        # Getting an engine ready can take long, so the job is checked against a plain one first.
        decoder = Decoder(model, Engine(cache=s.engine != "baseline"))
        job = None if s.interactive else Job(decoder, tokenizer, prompts, s.request())
        name, decoder.engine = engines.choose(s.engine, model, s.compile)
    torch.manual_seed(s.seed + ranks.rank)

    def answer(job: Job) -> None:
        with Output(job, s.format, name) if ranks.rank == 0 else nullcontext() as output:
            ranks.run(job, output)

    if job:
        return answer(job)
    while line := read_line():
        try:
            answer(Job(decoder, tokenizer, {"the prompt": line.rstrip("\r\n")}, s.request()))
        except ValueError as error:  # one bad prompt should not cost the loaded model
            command.notice(f"error: {error}")


def read_line() -> str:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()


def main() -> None:
    with command.one_line_errors(), Ranks() as ranks:
        with ranks.together():
            settings = read_settings(sys.argv[1:], ranks)
        generate(settings, ranks)


if __name__ == "__main__":
    main()
