"""One contract for the three back ends."""

import random

import numpy as np
import pytest
import torch
from helpers import (
    CUDA,
    DEVICE,
    KERNELS,
    graphs_of,
    needs_triton,
    owner,
    rows_for,
    tiny_model,
)

from nanogpt_inference.backends.packed import Prefixes, packed, ranges
from nanogpt_inference.backends.rows import Rows, values_of
from nanogpt_inference.benchmark.runners import as_transformers
from nanogpt_inference.model import Sampling

BACKENDS = ["kv_cache", *KERNELS]


@torch.no_grad()
def reference(texts):
    theirs = as_transformers(tiny_model(device="cpu", block_size=100))
    return theirs(texts.cpu()).logits.to(DEVICE)


def extend(backend, texts, cache, rows, cached, lengths, prefixes=None, wants=True):
    rows, cached, lengths = np.array(rows), np.array(cached), np.array(lengths)
    firsts = cached + (prefixes.length if prefixes else 0)
    ids = texts.cpu().numpy()[rows.repeat(lengths), ranges(firsts, lengths)]
    tokens = packed(ids, rows, lengths, backend.device, prefixes, cached)
    wanted = torch.arange(len(tokens.ids), device=DEVICE) if wants else None
    return backend.extend(tokens, cache, wanted), tokens


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("seed", range(2))
def test_extend_adds_to_what_a_row_already_has(name, seed):
    pick = random.Random(seed)
    gpt = owner(name, tiny_model(block_size=100))
    backend = gpt.backend
    texts = torch.randint(65, (3, 100), device=DEVICE)
    expected = reference(texts)
    cache = backend.cache_spec.zeros(3, 100, backend.device)
    cached = np.zeros(3, np.int64)
    for turn, rows in enumerate([[2, 0], [0], [1, 0, 2], [2, 1]]):
        lengths = [pick.choice([1, 4, 8, 30]) for _ in rows]
        wants = turn % 2 == seed
        logits, tokens = extend(backend, texts, cache, rows, cached[rows], lengths, wants=wants)
        cached[rows] += lengths
        if wants:
            torch.testing.assert_close(
                logits[:, :65], expected[tokens.row, tokens.pos], atol=1e-3, rtol=0
            )
        else:
            assert logits is None

    rows, every = Rows(3, 100, backend.device), torch.arange(3)
    rows.pos.copy_(torch.from_numpy(cached))
    rows.last[:, 0] = texts[every, cached]
    with torch.no_grad():
        logits = backend.decode(rows, cache)
    torch.testing.assert_close(logits[:, :65], expected[every, cached], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("n_head", "n_embd"), [(2, 32), (1, 256)] if CUDA else [(1, 8)])
@torch.no_grad()
def test_a_few_tokens_of_one_text_see_each_other_and_a_long_past(name, n_head, n_embd):
    sizes = {"block_size": 300, "n_layer": 1, "n_head": n_head, "n_embd": n_embd}
    gpt = owner(name, tiny_model(**sizes))
    backend = gpt.backend
    texts = torch.randint(65, (2, 300))
    expected = as_transformers(tiny_model(device="cpu", **sizes))(texts).logits[1]
    cache = backend.cache_spec.zeros(2, 300, backend.device)
    cached = 0
    for length in (3, 58, 8, 54, 6, 2):  # the few cross the ends of attention's rounds
        logits, _ = extend(backend, texts, cache, [1], [cached], [length], wants=length <= 8)
        if length <= 8:
            torch.testing.assert_close(
                logits.cpu()[:, :65], expected[cached:][:length], atol=2e-3, rtol=0
            )
        cached += length
    assert not cache[:, :, 0].any() and not cache[:, :, 1, :, cached:].any()


@pytest.mark.parametrize("name", KERNELS)
def test_it_does_so_after_a_prefix_too(name):
    gpt = owner(name, tiny_model(block_size=100))
    backend = gpt.backend
    texts = torch.randint(65, (3, 100), device=DEVICE)
    texts[2, :20] = texts[0, :20]
    prefix_cache = backend.cache_spec.zeros(1, 24, backend.device)
    extend(backend, texts, prefix_cache, [0], [0], [20], wants=False)
    prefixes = Prefixes(prefix_cache, np.array([0, -1, 0]), np.array([20, 0, 20]))
    cache = backend.cache_spec.zeros(3, 16, backend.device)
    extend(backend, texts, cache, [0, 1], [0, 0], [8, 3], prefixes.of(slice(2)), wants=False)
    logits, tokens = extend(backend, texts, cache, [0, 1, 2], [8, 3, 0], [4, 2, 5], prefixes)
    assert tokens.pos.tolist() == ranges(np.array([28, 3, 20]), np.array([4, 2, 5])).tolist()
    torch.testing.assert_close(
        logits[:, :65], reference(texts)[tokens.row, tokens.pos], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("name", BACKENDS)
def test_a_token_depends_on_its_rows_key_and_settings_alone_and_the_logits_stay(name):
    backend = owner(name, tiny_model()).backend
    logits = 2 * torch.randn(12, 65, device=DEVICE)
    keys = torch.randint(2**62, (12,), device=DEVICE)
    rows = rows_for(12, Sampling(), keys)
    rows.samplings = (Sampling(0), Sampling(1), Sampling(2, 9), Sampling(1, None, 0.7))
    for i in range(12):
        rows.sampling[i] = i % 4
        rows.temperature[i], rows.top_k[i], rows.top_p[i] = values_of(rows.samplings[i % 4])
    before = logits.clone()
    backend.sample(logits, rows)
    assert torch.equal(logits, before) and not torch.equal(rows.made[:, 0], logits.argmax(1))
    for i in range(12):
        alone = rows_for(1, rows.samplings[i % 4], keys[i])
        backend.sample(logits[i, None], alone)
        assert alone.made[0, 0] == rows.made[i, 0]


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("V", "top"), [(7, 7), (1000, 0), (50304, 6)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logprobs_against_float64(name, dtype, V, top):
    backend = owner(name, tiny_model()).backend
    torch.manual_seed(V)
    logits = (4 * torch.randn(6, V)).to(dtype)
    logits[1] -= 100  # as GPT-2's are
    logits[2, max(top, V // 2) :] = -torch.inf
    logits[3, [1, V // 2, V - 1]] = 30  # a tie
    logits[4, 2] = torch.nan
    logits[5, V - 2] = torch.inf
    tokens = torch.tensor([logits[0].argmax(), V - 1, 0, V // 2, 0, 0])
    found = backend.logprobs(logits.to(DEVICE), tokens.to(DEVICE), top, entropy=True)
    assert not found.logprobs[4:].isfinite().any()

    found = found._make(field[:4].cpu() for field in found)
    exact = logits[:4].double().log_softmax(1)
    close = {"atol": 4e-5, "rtol": 0, "check_dtype": False}
    torch.testing.assert_close(found.logprobs, exact[range(4), tokens[:4]], **close)
    assert found.greedy.tolist() == (exact.argmax(1) == tokens[:4]).tolist()
    entropy = torch.distributions.Categorical(logits=exact).entropy()
    torch.testing.assert_close(found.entropy, entropy, **close | {"atol": 1e-4})
    torch.testing.assert_close(found.top_logprobs, exact.topk(top).values, **close)
    torch.testing.assert_close(found.top_logprobs, exact.gather(1, found.top_ids), **close)
    assert all(len(set(ids)) == top for ids in found.top_ids.tolist())


@needs_triton
@pytest.mark.parametrize(("M", "V", "K"), [(1, 65, 64), (131, 1001, 72), (2100, 300, 16)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_head_that_writes_no_logits_against_float64(M, V, K):
    from nanogpt_inference.kernels.gpu.head import head_logprobs

    torch.manual_seed(M)
    x, weight = torch.randn(M + 1, K).half(), torch.randn(V + 5, K).half()
    x[M, 3] = torch.inf
    weight[V:] = 100  # padding
    exact = (x[:M].double() @ weight[:V].double().T).log_softmax(1)
    tokens = torch.randint(V, (M + 1,))
    tokens[:M:3] = exact.argmax(1)[::3]
    found = head_logprobs(x.to(DEVICE), weight.to(DEVICE), tokens.to(DEVICE), V)
    assert not found[0][M].isfinite()

    logprobs, greedy, entropy = (field[:M].cpu() for field in found[:3])
    close = {"atol": 1e-4, "rtol": 0, "check_dtype": False}
    torch.testing.assert_close(logprobs, exact[range(M), tokens[:M]], **close)
    torch.testing.assert_close(entropy, -(exact.exp() * exact).sum(1), **close)
    assert torch.equal(greedy, exact.argmax(1) == tokens[:M])


@needs_triton
def test_the_padding_of_a_captured_prefill_is_written_to_no_row(monkeypatch):
    gpt = owner("fused", tiny_model(block_size=100, n_layer=1))
    backend = gpt.backend
    cache = backend.cache_spec.zeros(2, 8, backend.device)
    monkeypatch.setattr(backend, "_may_capture", lambda cache: True)
    extend(
        backend,
        torch.ones(2, 8, dtype=torch.long, device=DEVICE),
        cache,
        [1],
        [0],
        [5],
        wants=False,
    )
    assert cache[:, :, 1, :, :5].all() and cache.count_nonzero() == cache[:, :, 1, :, :5].numel()
    assert bool(graphs_of(gpt)) == CUDA
