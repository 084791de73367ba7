"""The Triton kernels on int8 weights and an int8 cache, against torch on the same codes."""

import importlib

import pytest
import torch
from helpers import CUDA, DEVICE
from torch.nn import functional as F

from nanogpt_inference.backends.packed import Prefixes

pytest.importorskip("triton")
attention, packed_attention, products, tiles = (
    importlib.import_module(f"nanogpt_inference.kernels.gpu.{name}")
    for name in ("decode_attention", "packed_attention", "matmul", "tiles")
)
PLANS = {min(width, 1600): plans for width, plans in tiles.INT8_PLANS.items()}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(got, expected):
    assert (got.float() - expected).abs().max() < 3e-3 * expected.abs().max()


@pytest.mark.parametrize(
    ("C", "rows"), [(C, rows) for C, plans in PLANS.items() for rows in plans if CUDA or rows <= 32]
)
def test_every_row_of_the_tile_table(C, rows):
    shapes = [(3 * C, C), (C, C), (4 * C, C), (C, 4 * C), (1000, C)]
    for tile, (N, K) in zip(tiles.int8_plan(rows, C)[:5], shapes, strict=True):
        layer = torch.nn.Linear(K, N if CUDA else 9, False, DEVICE).requires_grad_(False)
        layer.weight.data = torch.randint_like(layer.weight, -127, 128, dtype=torch.int8)
        layer.scales = torch.rand(len(layer.weight), device=DEVICE) / 1000
        x = torch.randn(rows, K, device=DEVICE).half()
        parts = products.matmul(x, layer, tile, layer, split=True)
        assert_close(parts.float().sum(0), x.float() @ (layer.weight * layer.scales[:, None]).T)


def opened(cache, D):
    """The keys and values (2, B, H, S, D) that an int8 cache holds, and their scales."""
    codes = cache[0, ..., :-8].unflatten(-1, (2, -1))[..., :D]
    scales = cache[0, ..., -8:-4].contiguous().view(torch.float16).float()[..., None]
    return (codes * scales).movedim(3, 0), scales.movedim(3, 0)


def filled(rows, H, D, S):
    """A cache that the prefill's kernel wrote, of tokens whose sizes differ widely."""
    cache = torch.zeros(1, rows, H, S, 2 * (D + -D % 8) + 8, dtype=torch.int8, device=DEVICE)
    qkv = torch.randn(rows, S, 3, H, D, device=DEVICE) * torch.rand(rows, S, 3, H, 1, device=DEVICE)
    qkv[:, 1] *= 1e-5
    qkv[:, 2] = 0
    qkv = qkv.half()
    numbers = torch.arange(rows * S, device=DEVICE)
    packed_attention.attend_packed(qkv.view(rows * S, -1), H, numbers // S, numbers % S, cache)
    assert_holds(cache, qkv[:, :, 1:].permute(2, 0, 3, 1, 4))
    return cache


def assert_holds(cache, expected):
    values, scales = opened(cache, expected.size(-1))
    assert ((values - expected).abs() <= 0.501 * scales).all()
    assert (scales <= expected.float().abs().amax(-1, keepdim=True) / 126.8 + 2e-7).all()


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize(
    ("H", "D", "positions"),
    [(1, 64, [300]), (3, 20, [70, 0, 33]), (2, 3, [5, 9]), (1, 256, [20])]
    + [(12, 64, [1023, 0, 500] * 40), (12, 64, [90, 3] * 300), (12, 64, [3, 260] * 300)] * CUDA,
    ids=lambda value: len(value) if isinstance(value, list) else None,
)
def test_decode_attention(H, D, positions, shares):
    B, pos = len(positions), torch.tensor(positions, device=DEVICE)
    cache = filled(B, H, D, max(positions) + 1)
    own = opened(cache, D)[0]
    starts = filled(2, H, D, 70 if shares else 3)
    start = torch.arange(B, device=DEVICE) % 2
    shared = shares * (70 - 31 * start)
    prefixes = Prefixes(starts[None], start, shared) if shares else None
    qkv = (2 * torch.randn(B, 3, H, D, device=DEVICE)).half()
    arrived = torch.zeros(B, H, dtype=torch.int32, device=DEVICE)
    step = attention.Step(pos, arrived, start.argsort(), prefixes)
    y = attention.attend(qkv.flatten(1), [cache], 0, step)
    for row, p in enumerate(positions[:4]):
        new = qkv[row, 1:, :, None].float()
        begun = opened(starts, D)[0][:, start[row], :, : shared[row]]
        k, v = torch.cat([begun, own[:, row, :, :p], new], 2)
        expected = F.scaled_dot_product_attention(qkv[row, 0, :, None].float(), k, v)
        assert_close(y[row], expected.flatten())
        assert_holds(cache[:, row, None, :, p, None], new[:, None])


@pytest.mark.parametrize("tile", sorted(set(tiles.INT8_ATTENTION.values())), ids=str)
def test_decode_attention_with_every_tile_of_the_table(tile, monkeypatch):
    monkeypatch.setattr(tiles, "decode_attention", lambda *_: (*tile, 1))
    test_decode_attention(1, 64, [3, 70], shares=False)


@pytest.mark.parametrize("shares", [False, True])
def test_single_warps_take_the_rows_in_another_order(shares, monkeypatch):
    monkeypatch.setattr(tiles, "decode_attention", lambda *_: (4, 1, 1))
    monkeypatch.setattr(tiles, "SHORT", 8)
    test_decode_attention(2, 64, [3, 40, 17], shares)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("broken", [torch.inf, torch.nan])
def test_an_overflow_is_not_rounded_away(broken):
    cache = filled(1, 1, 16, 4)
    qkv = torch.ones(1, 48, device=DEVICE).half()
    pos, arrived = torch.tensor([2], device=DEVICE), torch.zeros(1, device=DEVICE).int()
    attention.attend(qkv * broken, [cache], 0, attention.Step(pos, arrived))
    assert attention.attend(qkv, [cache], 0, attention.Step(pos + 1, arrived)).isnan().all()
