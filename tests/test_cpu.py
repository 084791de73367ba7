"""Float16 weights on a CPU."""

import pytest
import torch
from helpers import GPT2, ROOT, tiny_model

import sample
from nanogpt_inference import cpu
from nanogpt_inference.loading import checkpoint

pytestmark = pytest.mark.skipif(not cpu.has_half_products(), reason="needs FBGEMM")


def halved(model):
    cpu.use_onednn(model)
    cpu.use_half_weights(model)
    return model


@torch.no_grad()
def test_real_gpt2_stays_close_to_float32_and_packing_changes_no_value(reference, record_property):
    model, tokenizer = checkpoint.load(GPT2, device="cpu")
    assert {(p.dtype, p.is_meta) for p in model.parameters()} == {(torch.float32, False)}
    idx = torch.tensor([tokenizer.encode((ROOT / "LICENSE").read_text())[:100]])
    before, theirs = (
        halved(model)(idx, idx)[0].log_softmax(2),
        reference(idx).logits.double().log_softmax(2),
    )
    cpu.pack(model)
    logits = model(idx, idx)[0]
    divergence = (theirs.exp() * (theirs - logits.double().log_softmax(2))).sum(2).mean().item()
    record_property("mean_kl", divergence)
    assert divergence < 1e-5 and (logits.log_softmax(2) - before).abs().max() < 1e-3
    assert cpu.remarks(model) == ["float16 weights (49 packed)"]


def test_a_matrix_outside_float16s_range_stays_in_float32():
    model = tiny_model(device="cpu")
    model.transformer.h[0].mlp.c_fc.weight.data[0, 0] = 1e5
    model.transformer.h[1].mlp.c_fc.weight.data *= 1e-6
    exact = {name: w.clone() for name, w in model.state_dict().items()}
    cpu.pack(halved(model))
    assert cpu.remarks(model) == ["float16 weights in 7 of 9 matrices (7 packed)"]
    for name, w in model.state_dict().items():
        rounded = w.dim() == 2 and "c_fc" not in name and "wpe" not in name
        assert torch.equal(w, exact[name].half().float() if rounded else exact[name]), name


@pytest.mark.parametrize("packed", [0, 9])
@torch.no_grad()
def test_loaded_or_assigned_weights_take_effect(packed):
    model, other, idx = (
        halved(tiny_model(device="cpu")),
        tiny_model(1, device="cpu"),
        torch.tensor([[1, 2]]),
    )
    cpu.pack(model, packed)
    before = model(idx)[0]
    model.transformer.h[0].mlp.c_proj.weight = other.transformer.h[0].mlp.c_proj.weight
    assert not torch.allclose(model(idx)[0], before, atol=0.01)
    model.load_state_dict(other.state_dict())
    cpu.pack(model)
    torch.testing.assert_close(model(idx)[0], other(idx)[0])


def test_the_last_line_says_which_ran(cli, out_dir, monkeypatch):
    def last_line(*arguments):
        return cli(
            sample, f"--out_dir={out_dir}", "--device=cpu", "--max_new_tokens=2", *arguments
        )[2][-1]

    assert "float16 weights" in last_line() and "float32 weights" in last_line("--dtype=float32")
    monkeypatch.setattr(cpu, "has_half_products", lambda: False)
    assert "float32 weights" in last_line()
