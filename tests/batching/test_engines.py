"""Whole jobs, in every engine that can run here."""

import random

import pytest
import torch
from helpers import (
    CUDA,
    DEVICE,
    ENGINES,
    GREEDY,
    collect,
    graphs_of,
    needs_gpu,
    owner,
    plain_greedy,
    random_model,
    random_prompts,
    tiny_model,
)

from nanogpt_inference import bench
from nanogpt_inference.backends import graphs
from nanogpt_inference.loading.tokenizer import ids_only
from nanogpt_inference.model import Sampling


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.filterwarnings("ignore:prompt .* so only the end is used")
def test_every_engine_gives_the_plain_loops_greedy_tokens(name, seed):
    pick = random.Random(seed)
    model = random_model(pick, seed)
    block, vocab = model.config.block_size, model.config.vocab_size
    prompts = random_prompts(
        [pick.randint(1, block // 2 + seed) for _ in range(1 + seed % 3)], vocab, seed
    )
    prompts = [prompt for prompt in prompts for _ in range(1 + (seed % 4 == 1))]
    stride, n = 1 if seed % 2 else pick.randint(2, block), block + 3
    expected = [plain_greedy(model, prompt, n, stride) for prompt in prompts]
    assert collect(owner(name, model), prompts, n, stride=stride) == expected


@pytest.mark.parametrize("name", ENGINES)
def test_a_reused_owner_acts_like_a_fresh_one(name):
    if name == "fused" and not CUDA:
        pytest.skip("too slow in the interpreter")
    model = tiny_model(block_size=128)
    reused = owner(name, model)
    for rows, n in [(3, 8), (12, 8), (100, 8), (2, 8), (2, 200), (2, 8)]:
        prompts = random_prompts([2, 9] * rows, seed=rows + n)[:rows]
        tokens = collect(reused, prompts, n)
        assert tokens == collect(owner(name, model), prompts, n)
        assert tokens[:2] == [plain_greedy(model, prompt, n) for prompt in prompts[:2]]


@pytest.mark.parametrize("name", ENGINES)
def test_padding_ids_are_never_drawn(name):
    model = tiny_model(vocab_size=20, n_tokens=5, n_layer=1, n_embd=8)
    tokens = collect(owner(name, model), [[1]] * 4, 10, Sampling(100.0))
    assert {token for row in tokens for token in row} == set(range(5))


def test_padding_ids_are_refused_and_never_likely():
    model = tiny_model(n_tokens=60)
    with pytest.raises(ValueError, match="token id 60"):
        collect(owner("kv_cache", model), [[1, 60]], 1)
    idx = torch.tensor([[1, 2]], device=DEVICE)
    assert model(idx)[0][..., 60:].isneginf().all()
    assert model(idx, idx)[0][..., 60:].isneginf().all()


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(1, 5, 0.9)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_is_an_error_and_leaves_no_trace(name, sampling):
    dtype = torch.float32 if name == "fused_cpu" else torch.float16
    model = tiny_model(dtype=dtype, vocab_size=9, n_layer=1, n_embd=8)
    gpt, wpe = owner(name, model), model.transformer.wpe.weight.data
    clean = collect(gpt, [[1, 2]], 6)
    kept = wpe.clone()
    wpe[4] = torch.inf
    with pytest.raises(FloatingPointError, match=f"NaN or infinite in {dtype}"):
        collect(gpt, [[1, 2]], 6, sampling)
    wpe.copy_(kept)
    assert collect(gpt, [[1, 2]], 6) == clean


@pytest.mark.parametrize("name", ["cuda_graphs"] + ["fused"] * CUDA)
def test_graphs_are_reused_and_bounded(name, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 24)
    model = tiny_model(block_size=200, n_layer=1)
    gpt = owner(name, model)
    for length in range(180, 0, -3 if CUDA else -15):
        collect(gpt, random_prompts([length, 1]), 20)
    assert len(graphs_of(gpt)) <= 8
    for window in range(10, 40):
        gpt.generate([[1], [2]], max_new_tokens=3, window=window)
    assert len(graphs_of(gpt)) == graphs.MAX_GRAPHS
    assert collect(gpt, [[1], [2]], 9)[0] == plain_greedy(model, [1], 9)


@needs_gpu
@pytest.mark.parametrize("name", ["cuda_graphs", "fused"])
@pytest.mark.parametrize(("rows", "length"), [(1, 32), (512, 32), (24, 900)])
def test_peak_memory(name, rows, length):
    before = torch.cuda.memory_allocated()
    model, _ = bench.load_model(bench.Settings(random_weights=True))
    torch.cuda.reset_peak_memory_stats()
    gpt = owner(name, model, ids_only(50257))
    collect(gpt, random_prompts([length] * rows), 100, Sampling(1, 200, 0.9))
    slots = gpt.runner.capacity.slots
    assert length + 100 <= slots < length + 100 + 64
    needed = 2 * (124_439_808 + rows * slots * 2 * 12 * 768)
    assert torch.cuda.max_memory_allocated() - before <= 1.15 * needed + 0.3e9
