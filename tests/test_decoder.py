"""The generation loop, in every engine that can run here."""

import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from helpers import (
    CACHED,
    CUDA,
    DEVICE,
    ENGINES,
    GREEDY,
    collect,
    decoder,
    engine,
    needs_gpu,
    plain_greedy,
    random_prompts,
    tiny_model,
)

import bench
import model as model_py
from model import GPT, Decoder, Engine, Sampling
from nanogpt_inference import engines


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("seed", range(8))
def test_every_engine_gives_the_baselines_greedy_tokens(name, seed):
    pick = random.Random(seed)
    heads, block, vocab = pick.randint(1, 3), pick.randint(2, 14), pick.choice([11, 40, 65])
    model = tiny_model(
        seed,
        block_size=block,
        vocab_size=vocab,
        n_layer=pick.randint(1, 2),
        n_head=heads,
        n_embd=heads * pick.choice([8, 20, 32] if CUDA else [4, 6]),
        bias=pick.random() < 0.5,
        gelu=pick.choice(["exact", "tanh"]),
    )
    prompts = random_prompts(
        [pick.randint(1, block // 2 + seed) for _ in range(1 + seed % 3)], vocab, seed
    )
    prompts = [prompt for prompt in prompts for _ in range(1 + (seed % 4 == 1))]
    stride, n = 1 if seed % 2 else pick.randint(2, block), block + 3
    expected = [plain_greedy(model, prompt, n, stride) for prompt in prompts]
    assert collect(decoder("baseline", model), prompts, n, stride=stride) == expected
    assert collect(decoder(name, model), prompts, n, stride=stride) == expected


@pytest.mark.parametrize("name", ENGINES)
def test_a_reused_decoder_acts_like_a_fresh_one(name):
    if name == "fused" and not CUDA:
        pytest.skip("too slow in the interpreter")
    model = tiny_model(block_size=128)
    reused = decoder(name, model)
    for rows, n in [(3, 8), (12, 8), (100, 8), (2, 8), (2, 200), (2, 8)]:
        prompts = random_prompts([2, 9] * rows, seed=rows + n)[:rows]
        tokens = collect(reused, prompts, n)
        assert tokens == collect(decoder(name, model), prompts, n)
        assert tokens[:2] == [plain_greedy(model, prompt, n) for prompt in prompts[:2]]


def test_an_overtaken_stream_is_an_error():
    d = decoder("kv_cache", tiny_model())
    first = d.stream([[1]], 5, GREEDY)
    next(first)
    collect(d, [[2]], 5)
    with pytest.raises(RuntimeError, match="one stream at a time"):
        next(first)


@pytest.mark.parametrize(
    ("n", "sizes"), [(1, [1]), (2, [1, 1]), (17, [1, 16]), (40, [1, 16, 16, 7])]
)
def test_the_graph_engines_buckets_and_reads(n, sizes, monkeypatch):
    monkeypatch.setattr(model_py, "READ_EVERY", 16)
    model, prompts = tiny_model(block_size=80), random_prompts([3, 50])
    chunks = list(decoder("cuda_graphs", model).stream(prompts, n, GREEDY, stride=4))
    assert [chunk.size(1) for chunk in chunks] == sizes
    assert torch.cat(chunks, dim=1).tolist() == [
        plain_greedy(model, prompt, n, 4) for prompt in prompts
    ]


def test_a_position_frozen_at_capture_is_caught():
    model, prompt, steps = tiny_model(), [1, 2, 3], itertools.count(3)

    def with_a_python_int(model, idx, pos, cache):
        return GPT.decode(model, idx, torch.full_like(pos, next(steps)), cache)

    expected, e = [plain_greedy(model, prompt, 12)], Engine(cache=True, decode=with_a_python_int)
    assert collect(Decoder(model, e), [prompt], 12) == expected
    steps = itertools.count(3)
    assert collect(Decoder(model, replace(e, graphs=True)), [prompt], 12) != expected


@pytest.mark.parametrize("name", CACHED)
def test_new_weights_a_new_engine_and_any_mode_act_as_on_a_new_decoder(name):
    model = tiny_model()
    d = decoder(name, model)
    with torch.inference_mode():
        before = collect(d, [[1, 2]], 6)
    assert collect(d, [[1, 2]], 6) == before
    model.transformer.h[0] = tiny_model(seed=1).transformer.h[0]
    assert before != collect(d, [[1, 2]], 6) == [plain_greedy(model, [1, 2], 6)]
    model.transformer.wpe.weight.data = model.transformer.wpe.weight.data.flip(0)
    assert collect(d, [[1, 2]], 6) == [plain_greedy(model, [1, 2], 6)]
    d.engine = Engine(sampler=lambda logits, _, batch: batch.append(logits.argmax(1) * 0, logits))
    assert collect(d, [[1, 2]], 6) == [[0] * 6] and not d.cache


def test_a_second_thread_is_refused_and_the_first_goes_on():
    model = tiny_model()
    d = decoder("kv_cache", model)
    first = d.stream([[1]], 5, GREEDY)
    chunks = [next(first)]
    with ThreadPoolExecutor(1) as other:
        with pytest.raises(RuntimeError, match="another thread"):
            other.submit(collect, d, [[2]], 5).result()
        chunks += other.submit(list, first).result()  # but a stream may be handed to another thread
        assert torch.cat(chunks, dim=1).tolist() == [plain_greedy(model, [1], 5)]
        assert other.submit(collect, d, [[2]], 5).result() == [plain_greedy(model, [2], 5)]


def spied(model):
    """A cached decoder, and the shapes that it prefills."""
    shapes = []

    def prefill(model, idx, pos, cache):
        shapes.append(tuple(idx.shape))
        return GPT.prefill(model, idx, pos, cache)

    return Decoder(model, Engine(cache=True, prefill=prefill)), shapes


def test_a_stride_lets_cached_decoding_go_on():
    d, shapes = spied(tiny_model(block_size=16))
    collect(d, [[1] * 16], 17, stride=8)
    assert shapes == [(1, 16), (1, 9), (1, 9)]


@pytest.mark.parametrize("name", ENGINES)
def test_padding_ids_are_never_drawn(name):
    model = tiny_model(vocab_size=20, n_tokens=5, n_layer=1, n_embd=8)
    tokens = collect(decoder(name, model), [[1]] * 4, 10, Sampling(100.0))
    assert {token for row in tokens for token in row} == set(range(5))


def test_padding_ids_are_refused_and_never_likely():
    model = tiny_model(n_tokens=60).for_inference(DEVICE, torch.float32)
    with pytest.raises(ValueError, match="token id must be a whole number from 0 to 59"):
        collect(decoder("kv_cache", model), [[1, 60]], 1)
    idx = torch.tensor([[1, 2]], device=DEVICE)
    assert (
        model(idx)[0][..., 60:].isneginf().all() and model(idx, idx)[0][..., 60:].isneginf().all()
    )


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(1, 5, 0.9)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_is_an_error_and_leaves_no_trace(name, sampling):
    model = tiny_model(dtype=torch.float16, vocab_size=9, n_layer=1, n_embd=8)
    d, wpe = decoder(name, model), model.transformer.wpe.weight.data
    clean = collect(d, [[1, 2]], 6)
    kept = wpe.clone()
    wpe[4] = torch.inf
    with pytest.raises(FloatingPointError, match=r"torch\.float16.*bfloat16"):
        collect(d, [[1, 2]], 6, sampling)
    wpe.copy_(kept)
    assert collect(d, [[1, 2]], 6) == clean


@pytest.mark.parametrize(
    ("prompts", "n", "stride"),
    [
        ([], 1, 1),
        ([[]], 1, 1),
        ([[65]], 1, 1),
        ([[-1]], 1, 1),
        ([[1]], -1, 1),
        ([[1]], 1, 0),
        ([[1]], 1, 25),
        ([[1]], 2.0, 1),
        ([[1]], True, 1),
        ([[1]], 1, "1"),
        ([[1.0]], 1, 1),
    ],
)
def test_bad_arguments(prompts, n, stride):
    with pytest.raises(ValueError, match=r"needs|must"):
        collect(decoder("kv_cache", tiny_model()), prompts, n, stride=stride)


def test_the_compiled_step_is_one_graph_and_right():
    model, prompts = tiny_model(), random_prompts([2, 9])
    step = torch.compile(GPT.decode, backend="aot_eager", fullgraph=True)
    d = Decoder(model, Engine(cache=True, whole_cache=True, decode=step))
    assert collect(d, prompts, 6) == [plain_greedy(model, prompt, 6) for prompt in prompts]


@pytest.mark.parametrize("name", ["cuda_graphs"] + ["fused"] * CUDA)
def test_graphs_are_reused_and_bounded(name, monkeypatch):
    monkeypatch.setattr(model_py, "MAX_GRAPHS", 24)
    model = tiny_model(block_size=200, n_layer=1)
    d = decoder(name, model)
    d.reserve(2, 300)
    for length in range(1, 200, 3 if CUDA else 15):
        collect(d, random_prompts([length, 1]), 20)
    assert len(d.graphs) <= 8
    for k in range(1, 30):
        collect(d, [[1], [2]], 3, Sampling(1, k))
    assert len(d.graphs) == model_py.MAX_GRAPHS
    assert collect(d, [[1], [2]], 9)[0] == plain_greedy(model, [1], 9)


@pytest.mark.parametrize("name", ["cuda_graphs"] + ["fused"] * CUDA)
def test_sliding_is_replayed_too(name):
    model, calls = tiny_model(), []
    e = engine(name, model)
    collect(
        Decoder(model, replace(e, prefill=lambda *a: calls.append(1) or e.prefill(*a))),
        [[1] * 24],
        50,
    )
    assert len(calls) == 2


@needs_gpu
@pytest.mark.parametrize("name", ["cuda_graphs", "fused"])
@pytest.mark.parametrize(("rows", "length"), [(1, 32), (512, 32)])
def test_peak_memory(name, rows, length):
    before = torch.cuda.memory_allocated()
    model = bench.load_model(bench.Settings(random_weights=True))
    torch.cuda.reset_peak_memory_stats()
    collect(decoder(name, model), random_prompts([length] * rows), 100, Sampling(1, 200, 0.9))
    needed = 2 * (124_439_808 + rows * (length + 100) * 2 * 12 * 768)
    assert torch.cuda.max_memory_allocated() - before <= 1.15 * needed + 0.3e9


@needs_gpu
def test_the_default_engine_steps_down(monkeypatch):
    assert engines.choose("auto", tiny_model())[0] == "fused"
    wide = tiny_model(n_head=1, n_embd=320)
    engine("cuda_graphs", wide)
    with pytest.warns(UserWarning, match="cuda_graphs: fused serves heads up to 256"):
        assert engines.choose("auto", wide)[0] == "cuda_graphs"
    monkeypatch.setitem(sys.modules, "flashinfer.jit.sampling", None)
    with pytest.warns(UserWarning, match="needs FlashInfer") as notices:
        name, last_resort = engines.choose("auto", wide)
    assert (name, len(notices)) == ("kv_cache+graphs", 1)
    assert collect(Decoder(wide, last_resort), [[1]], 5) == [plain_greedy(wide, [1], 5)]
    with pytest.raises(engines.Unavailable, match="FlashInfer"):
        engines.choose("sampling", wide)


@needs_gpu
def test_a_first_step_keeps_its_place_among_the_callers_work():
    """It runs on the capture's stream, so each of the two streams must wait for the other."""
    d, x = Decoder(tiny_model(), Engine(graphs=True)), torch.ones(1, device=DEVICE)

    def slowly_double(cycles):
        torch.cuda._sleep(cycles)
        x.mul_(2)

    # The first round loads the kernels, which waits for everything.
    for cycles in (1, 10**6, 10**7):
        x.fill_(1)
        torch.cuda._sleep(10**8)
        x.add_(2)
        d.run(slowly_double, cycles)
        assert x.add_(1).item() == 7
