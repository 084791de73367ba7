"""A model whose matrices are float16, on a CPU."""

import copy
import io

import pytest
import torch
from helpers import collect, tiny_model

from nanogpt_inference import load
from nanogpt_inference.loading import checkpoint, half


def test_a_matrix_outside_float16s_range_stays_in_float32():
    model = tiny_model(device="cpu")
    model.transformer.h[0].mlp.c_fc.weight.data[0, 0] = 1e5
    model.transformer.h[1].mlp.c_fc.weight.data *= 1e-6
    unstored = copy.deepcopy(model)
    half.use_half_weights(model)
    half.use_half_weights(unstored, store=False)
    assert half.remarks(model, "auto") == ["float16 weights in 7 of 9 matrices"]
    for name, weight in model.state_dict().items():
        rounded = weight.dim() == 2 and "c_fc" not in name and "wpe" not in name
        assert weight.dtype == (torch.float16 if rounded else torch.float32)
        assert torch.equal(weight.float(), unstored.state_dict()[name])


def logprobs(gpt):
    generated = gpt.generate("abc", max_new_tokens=1, temperature=0, logprobs=True)[0]
    return generated.logprobs + gpt.score("abc")[0].logprobs, collect(gpt, [[2, 3, 4]], 3)


@torch.no_grad()
def by_torch(model):
    idx = torch.tensor([[2, 3, 4]])
    logits = model(idx, idx)[0][0]
    assert logits.dtype == torch.float32
    table = logits.log_softmax(1).tolist()
    made = model.generate(idx, 3, temperature=0)[:, 3:]
    return pytest.approx([max(table[2]), table[0][3], table[1][4]], abs=1e-4), made.tolist()


def test_the_model_stays_an_ordinary_torch_model(out_dir):
    plain = checkpoint.load(out_dir, device="cpu")[0]
    assert {p.dtype for p in plain.parameters()} == {torch.float32}
    gpt = load(out_dir, device="cpu")
    layer = gpt.model.transformer.h[0].mlp.c_proj
    assert layer.weight.dtype == torch.float16

    def replace_weight():
        layer.weight = torch.nn.Parameter(layer.weight.flip(0))

    seen = []
    for change in (lambda: None, lambda: layer.weight.data.mul_(-2), replace_weight):
        change()
        seen.append(logprobs(gpt))
        assert seen[-1] == by_torch(gpt.model)
    assert seen[0] != seen[1] != seen[2]

    file = io.BytesIO()
    torch.save(gpt.model, file)
    plain.load_state_dict(gpt.model.state_dict())
    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for model in (plain, opened, copy.deepcopy(gpt.model).to("cpu")):
        assert seen[-1] == by_torch(model)
    gpt.model.to("cpu", torch.float32)
    assert logprobs(gpt) == by_torch(gpt.model)
    gpt.model.bfloat16()
    with pytest.warns(UserWarning, match="using engine kv_cache.*float32"):
        assert logprobs(gpt)[0] == pytest.approx(seen[-1][0], abs=0.3)
