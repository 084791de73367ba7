"""model.py's own loop, in each of the lesson's engines."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from helpers import (
    DEVICE,
    GREEDY,
    LESSON,
    Passes,
    lesson_engine,
    needs_gpu,
    plain_greedy,
    random_model,
    random_prompts,
    tiny_model,
)

from nanogpt_inference import model as model_py
from nanogpt_inference.model import GPT, Decoder, Engine, Sampling


def chunks_of(model, engine, prompts, n, sampling=GREEDY, stride=1):
    engine = lesson_engine(engine, model) if isinstance(engine, str) else engine
    idx = torch.tensor(prompts, device=DEVICE)
    return list(Decoder(model, engine, len(idx), idx.size(1) + n).loop(idx, n, sampling, stride))


def tokens_of(*args, **kwargs):
    return torch.cat(chunks_of(*args, **kwargs), dim=1).tolist()


@pytest.mark.parametrize("name", LESSON)
@pytest.mark.parametrize("seed", range(8))
def test_every_engine_gives_the_plain_loops_greedy_tokens(name, seed):
    pick = random.Random(seed)
    model = random_model(pick, seed)
    block, vocab = model.config.block_size, model.config.vocab_size
    prompts = random_prompts([pick.randint(1, block // 2 + seed)] * (1 + seed % 3), vocab, seed)
    stride, n = 1 if seed % 2 else pick.randint(2, block), block + 3
    expected = [plain_greedy(model, prompt, n, stride) for prompt in prompts]
    assert tokens_of(model, name, prompts, n, stride=stride) == expected


@pytest.mark.parametrize("name", LESSON)
def test_a_reused_decoder_acts_like_a_fresh_one_in_any_mode(name):
    model = tiny_model(block_size=128)
    with torch.inference_mode():
        decoder = Decoder(model, lesson_engine(name, model), rows=2, length=150)
    for length, n in [(9, 8), (2, 140), (70, 8), (2, 8)]:
        prompts = random_prompts([length] * 2, seed=length + n)
        with torch.inference_mode(n > 8):
            chunks = list(decoder.loop(torch.tensor(prompts, device=DEVICE), n, GREEDY))
        assert torch.cat(chunks, 1).tolist() == [plain_greedy(model, p, n) for p in prompts]


@pytest.mark.parametrize(
    ("n", "sizes"), [(1, [1]), (2, [1, 1]), (17, [1, 16]), (40, [1, 16, 16, 7])]
)
def test_the_graph_engines_widths_and_reads(n, sizes, monkeypatch):
    monkeypatch.setattr(model_py, "READ_EVERY", 16)
    model, prompts = tiny_model(block_size=80), random_prompts([50, 50])
    chunks = chunks_of(model, "cuda_graphs", prompts, n, stride=4)
    assert [chunk.size(1) for chunk in chunks] == sizes
    assert torch.cat(chunks, dim=1).tolist() == [plain_greedy(model, p, n, 4) for p in prompts]


def test_a_position_frozen_at_capture_is_caught():
    model, prompt, steps = tiny_model(), [1, 2, 3], itertools.count(3)

    def with_a_python_int(idx, pos, cache):
        return GPT.decode(model, idx, torch.full_like(pos, next(steps)), cache)

    model.decode = with_a_python_int
    expected, engine = [plain_greedy(model, prompt, 12)], Engine(cache=True)
    assert tokens_of(model, engine, [prompt], 12) == expected
    steps = itertools.count(3)
    assert tokens_of(model, replace(engine, graphs=True), [prompt], 12) != expected


def test_a_stride_lets_cached_decoding_go_on():
    model = tiny_model(block_size=16)
    with Passes(model) as passes:
        tokens_of(model, Engine(cache=True), [[1] * 16], 17, stride=8)
    assert passes.tokens == [16] + [9, 1, 1, 1, 1, 1, 1, 1] * 2


def test_sliding_is_replayed_too():
    model = tiny_model()
    with Passes(model) as passes:
        tokens_of(model, Engine(cache=True, graphs=True), [[1] * 24], 50)
    assert passes.tokens == [24, 24]  # it runs once, and is recorded once


@pytest.mark.parametrize("name", LESSON)
def test_padding_ids_are_never_drawn(name):
    model = tiny_model(vocab_size=20, n_tokens=5, n_layer=1, n_embd=8)
    tokens = tokens_of(model, name, [[1]] * 4, 10, Sampling(100.0))
    assert {token for row in tokens for token in row} == set(range(5))


@pytest.mark.parametrize("name", LESSON)
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(1, 5, 0.9)])
def test_overflow_is_an_error(name, sampling):
    model = tiny_model(dtype=torch.float16, vocab_size=9, n_layer=1, n_embd=8)
    model.transformer.wpe.weight.data[4] = torch.inf
    with pytest.raises(FloatingPointError, match="bfloat16"):
        tokens_of(model, name, [[1, 2]], 6, sampling)


@pytest.mark.parametrize(
    ("prompt", "n", "options"),
    [
        ([], 1, {}),
        ([1], -1, {}),
        ([1], 1, {"stride": 0}),
        ([1], 1, {"stride": 25}),
        ([1], 1, {"temperature": -1}),
        ([1], 1, {"temperature": float("nan")}),
        ([1], 1, {"top_k": -1}),
        ([1], 1, {"top_p": 1.5}),
    ],
)
def test_bad_arguments(prompt, n, options):
    with pytest.raises(ValueError, match="needs|must|may"):
        tiny_model().generate(torch.tensor([prompt], device=DEVICE).long(), n, **options)


def test_a_decode_step_compiles_to_one_graph():
    model, prompts = tiny_model(), random_prompts([9, 9])
    model.decode = torch.compile(model.decode, backend="aot_eager", fullgraph=True)
    expected = [plain_greedy(model, prompt, 6) for prompt in prompts]
    assert tokens_of(model, Engine(cache=True), prompts, 6) == expected


@needs_gpu
def test_a_first_step_keeps_its_place_among_the_callers_work():
    """It runs on the capture's stream, so each of the two streams must wait for the other."""
    decoder, x = Decoder(tiny_model(), Engine(graphs=True), 1, 1), torch.ones(1, device=DEVICE)

    def slowly_double(cycles):
        torch.cuda._sleep(cycles)
        x.mul_(2)

    # The first round loads the kernels, which waits for everything.
    for cycles in (1, 10**6, 10**7):
        x.fill_(1)
        torch.cuda._sleep(10**8)
        x.add_(2)
        decoder.run(slowly_double, cycles)
        assert x.add_(1).item() == 7
