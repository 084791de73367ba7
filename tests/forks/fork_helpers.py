import pickle
import shutil
import warnings
from contextlib import contextmanager
from dataclasses import asdict

import a_fork
import pytest
import torch
from helpers import ALPHABET, DEVICE, random_prompts

# Each set of edits, and the engine that it should get.
FORKS = {
    "relu2": "traced",
    "rms": "traced",
    "qk norm": "traced",
    "cap": "traced",
    "cap when sampling": "traced",
    "rotary": "traced",
    "no wpe, rotary in place": "traced",
    "untied, only logits": "traced",
    "swiglu, scale, causal mask": "traced",
    "grouped": "traced",
    "wide values": "traced",
    "differential, flat": "traced",
    "window": "traced",
    "learnt bias": "traced",
    "shift": "baseline",
    "shift by index": "baseline",
    "by hand, relu2": "baseline",
    "documents": "baseline",
    "positions restart": "baseline",
    "routing": "baseline",
    "checked, relu2": "baseline",
    "loop": "baseline",
}


def fork(edits, seed=0, size=2.0, **config):
    """With weights far from their initial values, so that every edit shows."""
    torch.manual_seed(seed)
    model = a_fork.GPT(a_fork.GPTConfig(edits=tuple(edits.split(", ")), **config))
    for name, p in model.named_parameters():
        p.data.normal_(float("ln_" in name), size * p.size(-1) ** -0.5 if p.dim() == 2 else 0.2)
    return model.to(DEVICE).eval()


def save(model, folder):
    """As nanoGPT's train.py leaves a fork. Returns its `out`."""
    (out := folder / "out").mkdir(parents=True)
    shutil.copy(a_fork.__file__, folder / "model.py")
    state = {f"_orig_mod.{key}": weight for key, weight in model.state_dict().items()}
    torch.save({"model": state, "model_args": asdict(model.config)}, out / "ckpt.pt")
    meta = {"itos": dict(enumerate(ALPHABET)), "stoi": {c: i for i, c in enumerate(ALPHABET)}}
    (out / "meta.pkl").write_bytes(pickle.dumps(meta))
    return out


@torch.no_grad()
def stepwise(model, prompt, tokens):
    """The tokens' log-probabilities as nanoGPT's loop finds them, by a `forward` for each."""
    logprobs = []
    for n, token in enumerate(tokens):
        window = (prompt + tokens[:n])[-model.config.block_size :]
        output = model(torch.tensor([window], device=DEVICE))
        logits = output if torch.is_tensor(output) else output[0]
        logprobs.append(logits.flatten(0, -2)[-1].float().log_softmax(0)[token].item())
    return logprobs


def assert_generates_as(model, gpt, tolerance=1e-3, **options):
    """Prompts of mixed lengths, in fewer rows than samples, some past the window's end."""
    prompts = random_prompts([1, 7, 19, 3, 7], 40)
    prompts[1][2:5] = [a_fork.END, 37, 5]
    options = {"num_samples": 2, "batch_size": 4, "max_new_tokens": 9, "seed": 0} | options
    samples = gpt.generate(prompts, logprobs=True, temperature=3, **options)
    for sample in samples:
        expected = stepwise(model, prompts[sample.prompt_index], sample.tokens)
        assert sample.logprobs == pytest.approx(expected, abs=tolerance)
    assert all(sample.tokens for sample in samples)
    return samples


@contextmanager
def notices():
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is UserWarning]
