"""The interface that nanoGPT's train.py and sample.py rely on."""

import io
import subprocess
import sys

import pytest
import torch
from helpers import DEVICE, ROOT, Passes, needs_gpu, plain_greedy, random_prompts, tiny_model
from torch.nn import functional as F

from nanogpt_inference.model import GPT, GPTConfig


def test_state_dict_has_nanogpts_keys_in_order():
    model = tiny_model(n_layer=1)
    parts = [
        "h.0.ln_1",
        "h.0.attn.c_attn",
        "h.0.attn.c_proj",
        "h.0.ln_2",
        "h.0.mlp.c_fc",
        "h.0.mlp.c_proj",
    ]
    keys = ["wte.weight", "wpe.weight"] + [
        f"{p}.{k}" for p in [*parts, "ln_f"] for k in ("weight", "bias")
    ]
    assert list(model.state_dict()) == [f"transformer.{key}" for key in keys] + ["lm_head.weight"]
    assert model.lm_head.weight is model.transformer.wte.weight
    assert not any("bias" in key for key in tiny_model(bias=False).state_dict())


def test_parameter_count_and_mfu_of_gpt2():
    with torch.device("meta"):
        model = GPT(GPTConfig(vocab_size=50257))
    assert model.get_num_params(non_embedding=False) == 124_439_808
    assert model.get_num_params() == 123_653_376
    assert model.estimate_mfu(40, 0.5) == pytest.approx(0.22453, rel=1e-3)


def test_initial_weights():
    block = GPT(GPTConfig(8, 64, n_layer=8, n_head=2, n_embd=128)).transformer.h[0]
    assert block.mlp.c_fc.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert block.mlp.c_proj.weight.std().item() == pytest.approx(0.005, rel=0.05)
    assert not block.mlp.c_fc.bias.any() and (block.ln_1.weight == 1).all()


def test_forward_with_and_without_targets():
    model, idx = tiny_model(), torch.tensor(random_prompts([6, 6]), device=DEVICE)
    targets = idx.roll(1, 1)
    targets[:, :2] = -1
    logits, loss = model(idx, targets)
    torch.testing.assert_close(loss, F.cross_entropy(logits[:, 2:].mT, targets[:, 2:]))
    with torch.no_grad():
        last, none = model(idx)
    assert none is None
    torch.testing.assert_close(last, logits[:, -1:], atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="block_size"):
        model(idx.repeat(1, 5))


def test_it_trains_under_autocast_and_compile():
    model, idx = GPT(GPTConfig(8, 65, 1, 2, 32, dropout=0.1)), torch.tensor(random_prompts([8, 8]))
    optimizer = model.configure_optimizers(0.1, 1e-2, (0.9, 0.95), "cpu")
    decayed, plain = optimizer.param_groups
    assert (decayed["weight_decay"], plain["weight_decay"]) == (0.1, 0.0)
    assert [tuple(p.shape) for p in decayed["params"]] == [
        (65, 32),
        (8, 32),
        (96, 32),
        (32, 32),
        (128, 32),
        (32, 128),
    ]
    assert len(plain["params"]) == 10
    compiled, losses = torch.compile(model, backend="aot_eager", fullgraph=True), []
    for _ in range(20):
        with torch.autocast("cpu", torch.bfloat16):
            loss = compiled(idx, idx.roll(1, 1))[1]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


def test_crop_block_size():
    model, idx = tiny_model(), torch.tensor(random_prompts([8]), device=DEVICE)
    before = model(idx)[0]
    model.crop_block_size(8)
    assert model.config.block_size == 8 and model.transformer.wpe.weight.shape == (8, 64)
    torch.testing.assert_close(model(idx)[0], before)


def test_generate_as_nanogpt_calls_it():
    model, prompts = tiny_model(), random_prompts([30, 30])
    idx = torch.tensor(prompts, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = model.generate(idx, 9, temperature=0.8, top_k=1)
    assert out.device == idx.device
    assert out.tolist() == [p + plain_greedy(model, p, 9) for p in prompts]
    assert torch.equal(model.generate(idx, 0), idx)


def test_generate_tries_the_cache_and_then_runs_one_token_at_a_time():
    model = tiny_model(device="cpu")
    with Passes(model) as passes:
        model.generate(torch.tensor(random_prompts([5])), 4)
    assert passes.tokens == [7, 1, 8] + [5, 1, 1, 1]


@needs_gpu
def test_generate_replays_a_graph():
    model = tiny_model()
    with Passes(model) as passes:
        model.generate(torch.tensor(random_prompts([2]), device=DEVICE), 20)
    assert passes.tokens[3:] == [2, 2, 1, 1]  # each step runs once, and is recorded once


def test_a_checkpoint_remembers_its_gelu():
    file = io.BytesIO()
    torch.save(
        {"model": torch.compile(tiny_model(gelu="tanh"), backend="eager").state_dict()}, file
    )
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["model"]
    for key in list(state):
        state[key.removeprefix("_orig_mod.")] = state.pop(key)
    resumed = tiny_model(seed=1)
    resumed.load_state_dict(state)
    assert resumed.config.gelu == "tanh"


def test_model_py_stands_alone(tmp_path):
    (tmp_path / "model.py").write_bytes((ROOT / "model.py").read_bytes())
    code = (
        "import sys, torch, model\n"
        "print(model.GPT(model.GPTConfig(8, 9, 1, 1, 8)).generate(torch.tensor([[1]]), 12).size(1),"
        " {'transformers', 'flashinfer', 'tiktoken'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
        == "13 set()\n"
    )
