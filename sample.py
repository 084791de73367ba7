"""Generate text from GPT-2 or a nanoGPT checkpoint. `python sample.py --help` lists the settings.

The lesson is at the top: FlashInfer's sampler, and the table of engines. The command follows.
"""

from nanogpt_inference.terminal import command

if __name__ == "__main__":
    command.quiet_ctrl_c()  # during the slow imports too

import sys
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from configurator import parse, setting
from model import Batch, Decoder, Engine, Sampling, sample_by_sorting
from nanogpt_inference import engines, old_names
from nanogpt_inference.batching.request import Request
from nanogpt_inference.loading import checkpoint, half
from nanogpt_inference.terminal import flags, session
from nanogpt_inference.terminal.ranks import Ranks

# ---- Sampling without a sort ----
#
# A token is within top-p if the tokens that are likelier than it add up to less than p. For one
# token, that takes only a sum. So draw first and check afterwards. If the token fails, so does
# every token that is no likelier: drop them all, and draw again. FlashInfer has a kernel for this.


def sample_by_rejection(logits: Tensor, sampling: Sampling, batch: Batch) -> None:
    """The same distribution as `sample_by_sorting` gives."""
    from flashinfer import sampling as flashinfer  # here, because it needs a GPU

    if sampling.greedy:  # that is an argmax, which does not sort
        return sample_by_sorting(logits, sampling, batch)
    V = logits.size(1)
    k, p = sampling.limits(V)
    # For top-k, it searches for a threshold that k logits reach, and masks the rest.
    x = flashinfer.top_k_mask_logits(logits, k) if k < V else logits
    probs = flashinfer.softmax(x, sampling.temperature)  # (B, V)
    # The seed picks a sequence of random numbers, and the offset says where to start in it. By
    # default both are Python ints, so a graph would replay one draw for ever. We pass tensors.
    offset = batch.length[:1] * 1024  # each step starts 1,024 further on, which no step uses up
    token = flashinfer.top_p_sampling_from_probs(probs, p, seed=batch.seed, offset=offset)
    batch.append(token, logits)


# The five steps. Each engine is the one before it with one thing changed.
ENGINES = {
    "baseline": lambda: Engine(),
    "kv_cache": lambda: Engine(cache=True),
    "sampling": lambda: Engine(cache=True, sampler=sample_by_rejection),
    "cuda_graphs": lambda: Engine(cache=True, sampler=sample_by_rejection, graphs=True),
    "fused": engines.fused_engine,
}

# ==== The lesson ends here. ====


@dataclass
class Settings:
    """Generate text from GPT-2 or a nanoGPT checkpoint."""

    init_from: str = setting("auto", "hub name, folder or file; auto: out_dir or gpt2", path=True)
    out_dir: str = setting("out", "nanoGPT's folder, or a model's folder or file", path=True)
    start: str = setting("\n", "the prompt, or FILE:path to read it from a file")
    prompts: str = setting("", "a file: text, JSON, CSV or val.bin; - for stdin", path=True)
    interactive: bool = setting(False, "load once, then answer each line of standard input")
    num_samples: int = setting(10, "samples for each prompt (1 if interactive, or with a draft)")
    max_new_tokens: int = setting(500, "the most tokens in a sample")
    temperature: float = setting(0.8, "lower is safer, higher is wilder; 0 is greedy")
    top_k: int | None = setting(200, "keep the k likeliest tokens; 0 or None keeps all")
    top_p: float | None = setting(None, "after top_k, keep the likeliest that add up to this")
    stop: str | list[str] = setting("", "end a sample here; may be repeated; a newline is $'\\n'")
    stop_at_eot: bool = setting(True, "end a sample at end-of-text")
    stride: int = setting(1, "past block_size, drop this many old tokens at once; more is faster")
    format: str = setting("text", "text, jsonl for one object a sample, or none")
    batch_size: int | None = setting(None, "samples made at once; None: what fits, up to 1,024")
    seed: int | None = setting(1337, "decides the random numbers; None takes a new one")
    device: str = setting("auto", "cuda, cuda:N, mps or cpu; auto takes the first there is")
    dtype: str = setting("auto", "float16, bfloat16, float32 or int8; auto: float16 weights")
    engine: str = setting("auto", f"{', '.join(ENGINES)}; auto takes the fastest")
    compile: bool = setting(False, "use torch.compile, on another engine than fused")
    repetition_penalty: float = setting(1.0, "above 1, tokens in the text become less likely")
    logprobs: bool = setting(False, "write JSON Lines, with each token's log-probability")
    score: bool = setting(False, "generate nothing: score each line's continuation, or its prompt")
    prompt_field: str = setting("prompt", "the field or column with the prompt; a.b is nested")
    per_prompt: bool = setting(False, "apply each line's own length, sampling, stop and seed")
    output: str = setting("", "write JSON Lines to this file, or go on where it stops", path=True)
    window: int | None = setting(None, "use at most this many positions; None: block_size")
    overlap: int | None = setting(None, "tokens that windows share; None: half, or 0 for val.bin")
    continuation_field: str | list[str] = setting("continuation", "the field to score; repeatable")
    keep: str | list[str] = setting(
        "", "fields to copy from each line to its rows, like label,topic"
    )
    top_logprobs: int = setting(0, "also give this many likeliest tokens at each position")
    logit_bias: str | list[str] = setting("", "ID:BIAS, added to that logit; may be repeated")
    tokenizer: str = setting(
        "", "a folder, meta.pkl or hub name; by default the model's", path=True
    )
    label_field: str = setting("label", "the field with a question's right answer, for accuracy")
    delimiter: str = setting("", "put this before each continuation, like a space")
    bos: bool = setting(False, "put end-of-text before a prompt, so its first token is scored")
    words: bool = setting(False, "add each word's log-probability to a score")
    entropy: bool = setting(False, "add the model's entropy at each position to a score")
    stop_token_ids: str | list[str] = setting("", "end a sample at these ids, like 198,13")
    include_stop: bool = setting(False, "keep the stop string or end token in the sample")
    draft: str = setting("", "a smaller model that guesses: faster, with the same text", path=True)

    GROUPS = {  # for --help
        "As in nanoGPT": "init_from out_dir start num_samples max_new_tokens temperature top_k "
        "seed device dtype compile",
        "Speed": "engine batch_size draft stride window",
        "Sampling": "top_p repetition_penalty logit_bias",
        "Stopping": "stop stop_at_eot stop_token_ids include_stop",
        "Input": "prompts prompt_field per_prompt interactive tokenizer",
        "Output": "format output keep logprobs top_logprobs",
        "Scoring": "score continuation_field label_field delimiter bos words entropy overlap",
    }

    def request(self) -> Request:
        return Request(
            num_samples=self.num_samples,
            max_new_tokens=self.max_new_tokens,
            sampling=Sampling(self.temperature, self.top_k, self.top_p),
            stop=self.stop,
            stop_at_eot=self.stop_at_eot,
            stride=self.stride,
            batch_size=self.batch_size,
            seed=self.seed,
            repetition_penalty=self.repetition_penalty,
            logprobs=self.logprobs,
            window=self.window,
            top_logprobs=self.top_logprobs,
            logit_bias=flags.logit_bias_of(self.logit_bias),
            stop_token_ids=flags.token_ids_of(self.stop_token_ids),
            include_stop=self.include_stop,
        )


def read_settings(argv: list[str], ranks: Ranks) -> Settings:
    given = parse(Settings, argv)
    settings = Settings(**given)
    flags.resolve(settings, given, ranks)
    return settings


def generate(s: Settings, ranks: Ranks) -> None:
    with ranks.together():  # rank 0 alone reads files: other machines may not have them
        given = (session.given_lines(s), session.choose_seed(s)) if ranks.rank == 0 else ({}, 0)
    lines, seed = ranks.gather(given)[0]
    with ranks.together():
        model, tokenizer, loss = checkpoint.load_with_loss(
            s.init_from, s.out_dir, s.device, s.dtype, s.tokenizer or None
        )
        # Getting an engine ready can take long, so the prompts are checked first.
        decoder = Decoder(model, Engine())
        job = None if s.interactive else session.make_job(s, decoder, tokenizer, lines, seed)
        name, decoder.engine = engines.choose(s.engine, model, s.compile)
        if s.dtype == "auto" and not s.compile:
            half.use_half_weights(model, store=name == "fused")
        draft = engines.load_draft(s.draft, model, tokenizer, decoder.engine) if s.draft else None
    torch.manual_seed(seed)  # each interactive answer draws a seed of its own from this

    def respond(line: dict) -> None:
        job = session.make_job(s, decoder, tokenizer, line, None)
        session.answer(s, job, line, name, seed, ranks, draft=draft)

    if job:
        session.answer(s, job, lines, name, seed, ranks, loss, draft)
    else:
        session.converse(respond)


def main() -> None:
    with command.one_line_errors(), Ranks() as ranks:
        with ranks.together():
            settings = read_settings(sys.argv[1:], ranks)
        generate(settings, ranks)


__getattr__ = partial(old_names.moved_out_of, "sample")

if __name__ == "__main__":
    main()
