"""Generate text from GPT-2 or a nanoGPT checkpoint. `python sample.py --help` lists the settings.

From top to bottom: FlashInfer's sampler, the table of engines, nanoGPT's flags, and the command.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from nanogpt_inference import load
from nanogpt_inference.configurator import setting
from nanogpt_inference.model import Batch, Engine, Sampling, sample_by_sorting  # ./model.py
from nanogpt_inference.terminal.flags import MoreSettings
from nanogpt_inference.terminal.session import start_session

# ---- Sampling without a sort ----
#
# A token is within top-p if the tokens that are likelier than it add up to less than p. For one
# token, that takes only a sum. So draw first and check afterwards. If the token fails, so does
# every token that is no likelier: drop them all, and draw again. The FlashInfer library does
# this on a GPU, and docs/walkthrough.md does it in ten lines of torch.


def sample_by_rejection(logits: Tensor, sampling: Sampling, batch: Batch) -> Tensor:
    """The same distribution as `sample_by_sorting` gives."""
    from flashinfer import sampling as flashinfer  # here, because it needs a GPU

    if sampling.greedy:  # that is an argmax, which does not sort
        return sample_by_sorting(logits, sampling, batch)
    V = logits.size(1)
    k, p = sampling.limits(V)
    x = F.pad(logits, (0, -V % 8), value=-torch.inf)  # its kernels read 8 at a time, if they can
    if k < V:  # it searches for a threshold that k logits reach, and masks the rest
        x = flashinfer.top_k_mask_logits(x, k)
    probs = flashinfer.softmax(x, sampling.temperature)
    # The seed picks a sequence of random numbers, and the offset says where to start in it. By
    # default both are Python ints, so a graph would replay one draw for ever. We pass tensors.
    offset = batch.length[:1] * 1024  # each step starts 1,024 further on, which no step uses up
    token = flashinfer.top_p_sampling_from_probs(probs, p, seed=batch.seed, offset=offset)
    return token.clamp(0, V - 1)  # logits that overflowed can give any number


# ---- The engines ----
#
# Each is the one before it with one thing changed, and --engine picks one. The fifth is `fused`,
# the default: the model and the sampler written again for speed, in Triton (GPU) and in C (CPU).
# It runs no code from model.py or from this table. So once you edit model.py, the default is
# `kv_cache` instead. An edit that does not work with that cache runs as in docs/forks.md.

ENGINES = {
    "baseline": Engine(),
    "kv_cache": Engine(cache=True),
    "sampling": Engine(cache=True, sampler=sample_by_rejection),
    "cuda_graphs": Engine(cache=True, sampler=sample_by_rejection, graphs=True),
}

# ---- The command ----


@dataclass
class Settings(MoreSettings):  # nanoGPT's flags are here, and ours in the base class
    """Generate text from GPT-2 or a nanoGPT checkpoint."""

    init_from: str = setting("auto", "hub name, folder or file; auto: out_dir or gpt2", path=True)
    out_dir: str = setting("out", "nanoGPT's folder, or a model's folder or file", path=True)
    start: str = setting("\n", "the prompt, or FILE:path to read it from a file")
    num_samples: int = setting(10, "samples for each prompt (1 if interactive, or with --draft)")
    max_new_tokens: int = setting(500, "the most tokens in a sample")
    temperature: float = setting(0.8, "lower is safer, higher is wilder; 0 is greedy")
    top_k: int | None = setting(200, "keep the k likeliest tokens; 0 or None keeps all")
    seed: int | None = setting(1337, "decides the random numbers; None takes a new one")
    device: str = setting("auto", "cuda, cuda:N, mps or cpu; auto takes the first there is")
    dtype: str = setting("auto", "float16, bfloat16, float32 or int8; auto: float16 weights")
    compile: bool = setting(False, "use torch.compile, on another engine than fused")


def main() -> None:
    with start_session(Settings) as session:  # it reads the flags, and the prompts that they name
        s = session.settings
        gpt = load(  # `gpt.model` is model.py's GPT, and `gpt.tokenizer` encodes and decodes
            session.source,  # what init_from and out_dir name
            model=s.model,  # the file with a fork's own GPT, if the checkpoint is a fork's
            device=s.device,
            dtype=s.dtype,
            engine=s.engine,
            compile=s.compile,
            tokenizer=s.tokenizer or None,
            draft=s.draft or None,  # a smaller model that guesses ahead, for speed
        )
        if s.score:  # print how likely the prompts are, and generate nothing
            return session.score(gpt)

        # This takes any keyword of `gpt.generate`, and adds the prompts and the other flags.
        # With --format=jsonl or --output it writes the rows itself, and leaves nothing to print.
        pieces = session.generate(
            gpt,
            num_samples=s.num_samples,
            max_new_tokens=s.max_new_tokens,
            temperature=s.temperature,
            top_k=s.top_k,
        )
        for sample, text in pieces:  # each sample's prompt and text, in pieces as it is made
            print(text, end="", flush=True)
            if sample.finish_reason:
                print("\n---------------", flush=True)


if __name__ == "__main__":
    main()
