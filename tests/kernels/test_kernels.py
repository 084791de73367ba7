"""Each fused kernel against torch: on the GPU if there is one, else in Triton's interpreter."""

import importlib
import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import (
    CUDA,
    DEVICE,
    GREEDY,
    ROOT,
    centred,
    needs_gpu,
    owner,
    random_prompts,
    tiny_model,
    with_logits,
)
from torch.nn import Linear
from torch.nn import functional as F

from nanogpt_inference.model import LayerNorm

pytest.importorskip("triton")
decode_attention, packed_attention, residuals, products, forward, tiles = (
    importlib.import_module(f"nanogpt_inference.kernels.gpu.{name}")
    for name in "decode_attention packed_attention residual matmul forward tiles".split()
)
matmul = products.matmul
# The interpreter has no bfloat16.
HALVES = [torch.float16, torch.bfloat16] if CUDA else [torch.float16]


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_close(got, expected, dtype):
    error = (got.float() - expected).abs().max() / expected.abs().max()
    assert error < 3 * max(torch.finfo(dtype).eps, 1e-5)


def randomised(module, dtype):
    for p in module.parameters():
        p.normal_(0, p.size(1) ** -0.5 if p.dim() == 2 else 1)
    return module.to(DEVICE, dtype)


def linear(x, layer, gelu=""):
    y = F.linear(
        x.float(), layer.weight.float(), None if layer.bias is None else layer.bias.float()
    )
    return F.gelu(y, approximate="tanh" if gelu == "tanh" else "none") if gelu else y


def normed(x, norm):
    shift = None if norm.bias is None else norm.bias.float()
    return F.layer_norm(x, x.shape[1:], norm.weight.float(), shift, norm.eps)


def test_embed():
    model, idx = (
        tiny_model(n_embd=100, dtype=torch.float16),
        torch.randint(65, (3, 5), device=DEVICE),
    )
    wte, wpe = model.transformer.wte.weight.float(), model.transformer.wpe.weight.float()
    pos = torch.tensor([23, 0, 7], device=DEVICE)
    x, arrived = residuals.embed(model, idx[:, :1], pos)
    assert torch.equal(x, wte[idx[:, 0]] + wpe[pos]) and not arrived.any()


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize(
    ("rows", "K", "bias", "gelu"),
    [(1, 768, True, "tanh"), (2, 100, False, "exact"), (1, 2600, True, "")],
)
def test_gemv(dtype, rows, K, bias, gelu):
    layer, norm = randomised(Linear(K, 37, bias), dtype), randomised(LayerNorm(K, bias, 0.1), dtype)
    x = torch.randn(rows, K, device=DEVICE) + 2
    tile = tiles.plan(1, K, half=True).qkv._replace(overlap=tiles.Overlap(True, 0.001, 0.002))
    y = matmul(x, layer, tile, layer, norm=norm, gelu=gelu, valid=35)
    assert_close(y[:, :35], linear(normed(x, norm), layer, gelu)[:, :35], dtype)
    assert y[:, 35:].isneginf().all()
    residual = torch.randn(rows, 37, device=DEVICE)
    expected = residual + linear(x.to(dtype), layer)
    matmul(x.to(dtype), layer, tile, layer, add_to=residual)
    assert_close(residual, expected, torch.float32)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("M", "N", "K", "bias", "gelu"),
    [
        (3, 65, 1100, True, "tanh"),
        (40, 200, 100, False, "exact"),
        (100, 64, 768, True, ""),
        (500, 640, 768, True, ""),
        (1100, 600, 64, True, "tanh"),
        (1100, 600, 64, False, "exact"),
    ]
    + [(128, 1600, 6400, True, "")] * CUDA,
)
def test_matmul(dtype, M, N, K, bias, gelu):
    layer, x = randomised(Linear(K, N, bias), dtype), torch.randn(M, K, device=DEVICE).to(dtype)
    plan = tiles.plan(M, min(K, N), half=True, vectors=False)
    assert_close(matmul(x, layer, plan.mlp_in, layer, gelu=gelu), linear(x, layer, gelu), dtype)
    parts = matmul(x, layer, plan.mlp_out, layer, split=True)
    assert (len(parts) > 1) == (K > 512 and M > 16) and parts.is_contiguous()
    assert_close(parts.float().sum(0), x.float() @ layer.weight.float().T, dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("M", "K", "BM", "BN", "warps", "bias", "gelu"),
    [
        (3, 768, 8, 32, 8, True, "tanh"),
        (10, 100, 8, 16, 4, False, "exact"),
        (21, 250, 16, 32, 2, True, ""),
    ],
)
def test_thin_products_with_the_norm_or_the_residual(dtype, M, K, BM, BN, warps, bias, gelu):
    tile = tiles.Tile(
        "skinny_gemm", BM, BN, 32 * warps, warps, overlap=tiles.Overlap(True, 0.001, 0.002)
    )
    layer, norm = randomised(Linear(K, 37, bias), dtype), randomised(LayerNorm(K, bias, 0.1), dtype)
    x = torch.randn(M, K, device=DEVICE) * torch.arange(1, M + 1, device=DEVICE)[:, None] + 2
    x[1] = torch.nan  # which must stay in its row
    y, sound = (
        matmul(x, layer, tile, layer, norm=norm, gelu=gelu, valid=35),
        x[:, 0].isfinite(),
    )
    assert_close(y[sound, :35], linear(normed(x, norm), layer, gelu)[sound, :35], dtype)
    assert y[:, 35:].isneginf().all() and y[1, :35].isnan().all()
    residual = torch.randn(M, 37, device=DEVICE)
    expected = residual + linear(x.to(dtype), layer)
    matmul(x.to(dtype), layer, tile, add_to=residual)
    assert_close(residual[sound], expected[sound], torch.float32)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 3, 16, 20, 100, 200] + [1100] * CUDA)
@pytest.mark.parametrize(("vocab_size", "n_tokens"), [(301, None), (320, 290)])
def test_the_head_keeps_logits_near_minus_100_as_fine_as_float32(dtype, rows, vocab_size, n_tokens):
    model = tiny_model(dtype=dtype, n_layer=1, vocab_size=vocab_size, n_tokens=n_tokens)
    hidden, V = torch.randn(rows, 64, device=DEVICE).to(dtype), n_tokens or vocab_size
    hidden[:, 0], model.lm_head.weight[:, 0] = 100, -1
    offset = torch.randn(rows, device=DEVICE)
    logits = forward.head(model, hidden, offset=offset)
    expected = linear(hidden, model.lm_head)[:, :V] + offset[:, None]
    torch.testing.assert_close(logits[:, :V], expected, atol=2e-4, rtol=0)
    assert logits.size(1) == 320 and logits[:, V:].isneginf().all()
    assert hasattr(logits, "maxima") == (rows > 1)
    if rows > 1:
        assert torch.equal(logits.maxima[:, :20], logits.view(rows, 20, 16).amax(2))


PLANS = {min(width, 1600): plans for width, plans in tiles.PLANS.items()}
# Each plan once.
TABLE = {plan: (C, rows) for C, plans in PLANS.items() for rows, plan in plans.items()}


@pytest.mark.parametrize(("C", "rows"), [key for key in TABLE.values() if CUDA or key[1] <= 8])
def test_every_row_of_the_tile_table(C, rows):
    plan, dtype = tiles.plan(rows, C, half=True), torch.float16
    for tile, N, K in zip(plan[:4], (3 * C, C, 4 * C, C), (C, C, C, 4 * C), strict=True):
        layer, x = (
            randomised(Linear(K, N if CUDA else 20), dtype),
            torch.randn(rows, K, device=DEVICE).to(dtype),
        )
        split = tile.parts > 1
        y = matmul(x, layer, tile, layer, split=split)
        assert_close(y.float().sum(0) + layer.bias if split else y, linear(x, layer), dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("n_parts", "bias"), [(0, False), (3, True)])
def test_add_norm(dtype, n_parts, bias):
    norm, x = randomised(LayerNorm(100, bias, 0.1), dtype), torch.randn(3, 100, device=DEVICE) + 2
    parts, shift = (
        torch.randn(n_parts, 3, 100, device=DEVICE).to(dtype),
        norm.weight if bias else None,
    )
    total = x + parts.float().sum(0) + (shift if bias else 0)
    y = residuals.add_norm(x, parts if n_parts else None, shift, norm)
    assert_close(x, total, torch.float32)
    assert_close(y, normed(total, norm), dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("H", "D", "positions"),
    [
        (2, 64, [1023]),
        (1, 64, [127, 255, 256]),
        (1, 128, [0, 129]),
        (3, 48, [128, 1, 300]),
        (4, 32, [70, 0, 33] * 3),
        (12, 64, [17, 0, 9] * (60 if CUDA else 6)),
    ],
    ids=lambda value: len(value) if isinstance(value, list) else None,
)
def test_attend(dtype, H, D, positions):
    B, pos = len(positions), torch.tensor(positions, device=DEVICE)
    qkv = (2 * torch.randn(B, 3, H, D, device=DEVICE)).to(dtype)
    cache = torch.randn(2, B, H, max(positions) + 1, D, device=DEVICE).to(dtype)
    for row, p in enumerate(positions):
        cache[:, row, :, p:] = torch.nan  # it must read the live slots only
    expected = cache.clone()
    arrived = torch.zeros(B, H, dtype=torch.int32, device=DEVICE)
    y = decode_attention.attend(qkv.flatten(1), [cache], 0, decode_attention.Step(pos, arrived))
    for row, p in enumerate(positions):
        expected[:, row, :, p] = qkv[row, 1:]
        k, v = expected[:, row, :, : p + 1].float()
        assert_close(
            y[row], ((qkv[row, 0, :, None].float() @ k.mT / D**0.5).softmax(2) @ v).flatten(), dtype
        )
    torch.testing.assert_close(cache, expected, atol=0, rtol=0, equal_nan=True)
    assert not arrived.any()


@pytest.mark.parametrize("D", [64, 256])
@pytest.mark.parametrize("tile", sorted(set(tiles.DECODE_ATTENTION.values())), ids=str)
def test_attend_with_every_tile_of_the_table(tile, D, monkeypatch):
    monkeypatch.setattr(tiles, "decode_attention", lambda *_: (*tile, 1))
    test_attend(torch.float16, 1, D, [0, 37])


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize(
    ("H", "D", "lengths"), [(2, 64, [1, 150, 3, 64, 40]), (1, 6, [5, 70]), (1, 160, [2, 40])]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_packed_attention_and_its_cache_writes(dtype, H, D, lengths):
    slots = [*range(len(lengths) - 1, -1, -1), -1]  # the last text is padding
    pos = torch.cat([torch.arange(n) for n in [*lengths, 1]]).to(DEVICE)
    slot = torch.tensor(slots).repeat_interleave(torch.tensor([*lengths, 1])).to(DEVICE)
    qkv = (2 * torch.randn(len(pos), 3, H, D, device=DEVICE)).to(dtype)
    qkv[lengths[0] + 1, 2] = torch.inf  # an overflow in the second text, which must stay there
    cache = torch.zeros(2, len(lengths), H, max(lengths), D, device=DEVICE, dtype=dtype)
    y, expected = (
        packed_attention.attend_packed(qkv.flatten(1), H, slot, pos, cache),
        torch.zeros_like(cache),
    )
    for row, n in zip(slots, lengths, strict=False):
        q, k, v = qkv[slot == row].permute(1, 2, 0, 3)
        expected[:, row, :, :n] = torch.stack([k, v])
        if v.isfinite().all():
            attended = F.scaled_dot_product_attention(
                q.double(), k.double(), v.double(), is_causal=True
            )
            assert_close(y[slot == row], attended.transpose(0, 1).flatten(1), dtype)
        else:
            assert y[slot == row][1].isnan().all()
    assert torch.equal(cache, expected)


SHAPES = [(1, 32, False, 65, 1), (1, 64, True, 65, 3), (1, 128, True, 100, 17)]
if CUDA:  # the other three GPT-2 widths, and odd ones
    SHAPES += [
        (16, 1024, True, 512, 2),
        (20, 1280, True, 512, 40),
        (25, 1600, True, 512, 1),
        (25, 1600, True, 512, 130),
        (18, 2304, True, 512, 2),
        (5, 250, False, 65, 10),
        (1, 256, True, 50257, 3),
    ]


@pytest.mark.parametrize(("heads", "width", "bias", "vocab", "rows"), SHAPES)
def test_whole_runs_in_float16(heads, width, bias, vocab, rows):
    config = {"n_head": heads, "n_embd": width, "bias": bias, "vocab_size": vocab}
    model, reference = tiny_model(dtype=torch.float16, **config), tiny_model(**config)
    prompts = random_prompts([3, 1, 5] * rows)[:rows]
    tokens, logits = with_logits(owner("fused", model), prompts, 4, GREEDY, rows)
    for prompt, new, got in zip(prompts, tokens, logits, strict=True):
        text = torch.tensor([prompt + new[:-1]], device=DEVICE)
        expected = reference(text, text)[0][0, -4:]
        assert centred(got - expected).norm() / expected.norm() < 0.02


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 3, 33] + [100, 300] * CUDA)
def test_logits_are_shifted_before_they_are_rounded_unless_a_processor_looks(dtype, rows):
    model = tiny_model(n_layer=1, n_head=1, n_embd=32)
    model.transformer.ln_f.bias.data += 2
    model.lm_head.weight.data -= 1.5
    gpt, prompts = owner("fused", model.to(dtype)), random_prompts([1] * rows)
    _, shifted = with_logits(gpt, prompts, 1, GREEDY, rows)
    _, own = with_logits(gpt, prompts, 1, GREEDY, rows, repetition_penalty=1.0001)
    assert own.mean().item() == pytest.approx(-96, abs=10) and shifted.mean(2).abs().max() < 0.5
    rounding = torch.finfo(dtype).eps * shifted.abs().max()
    assert centred(shifted - own).abs().max() < rounding + 0.011  # the penalty moves one by 0.01


def run_script(name, *arguments, wrapper=(), **env):
    env = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | env
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests"), env.get("PYTHONPATH", "")])
    command = [*wrapper, sys.executable, ROOT / "tests/kernels" / name, *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "89", "90"])
def test_the_kernels_compile(architecture):
    kernels = run_script("compile_offline.py", architecture).split()
    assert set(kernels) == {
        "_embed",
        "_gemv",
        "_skinny_gemm",
        "_matmul",
        "_add_norm",
        "_attend",
        "_attend_packed",
        "_attend_prefixes",
        "_logprobs",
        "_head",
        "_join",
        "_maxima",
        "_sample",
    }


@pytest.mark.slow
@needs_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    # Triton 3.9 tries a driver call that may fail, and then takes another: no fault of memory.
    wrapper = [
        "compute-sanitizer",
        "--tool=memcheck",
        "--report-api-errors=no",
        "--error-exitcode=1",
    ]
    out = run_script("small_runs.py", wrapper=wrapper, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "finished" in out and "ERROR SUMMARY: 0 errors" in out
