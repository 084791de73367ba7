"""Rows come and go, and each comes out as it would alone."""

import gc
import random
import threading
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from unittest.mock import patch

import pytest
import torch
from helpers import (
    CACHED,
    CUDA,
    DEVICE,
    ENGINES,
    FUSED,
    GPT2,
    GREEDY,
    NUMBERS,
    ROOT,
    Passes,
    assert_as_alone,
    graphs_of,
    needs_gpu,
    owner,
    plain_greedy,
    random_prompts,
    spelled,
    tiny_model,
)

from nanogpt_inference.backends import policy
from nanogpt_inference.batching import output_processor, scheduler
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.runner import ModelRunner
from nanogpt_inference.loading import checkpoint
from nanogpt_inference.model import Engine, Sampling

OWN_RANDOM_NUMBERS = ("sampling", "cuda_graphs") if CUDA else ("sampling",)  # FlashInfer's


def run(gpt, prompts, request, own=None):
    return list(Job(gpt, spelled(prompts), request, own))


def tokens(gpt, prompts, request, own=None):
    return [sample.tokens for sample in run(gpt, prompts, request, own)]


@pytest.mark.parametrize("name", ["baseline", *CACHED])
@pytest.mark.parametrize("seed", range(12 if CUDA else 7))
def test_random_jobs_against_the_plain_loop(name, seed, monkeypatch):
    pick = random.Random(seed)
    monkeypatch.setattr(scheduler, "BUSY_CHUNK", pick.randint(1, 5))
    monkeypatch.setattr(scheduler, "CHUNK", pick.randint(1, 16))
    monkeypatch.setattr(output_processor, "BUFFER", pick.choice([3, 256]))
    monkeypatch.setattr(policy, "PREFILL_TOKENS", pick.choice([20, 16384]))
    block = pick.choice([5, 12, 24, 70])
    model = tiny_model(seed, block_size=block)

    def draw_request():
        sampling = Sampling(
            pick.choice([0, 0.7, 2]), pick.choice([None, 1, 9]), pick.choice([None, 0, 0.8])
        )
        stops = [
            NUMBERS.decode(pick.choices(range(65), k=pick.choice([1, 1, 2])))[:-1]
            for _ in range(seed % 4)
        ]
        return {
            "max_new_tokens": pick.randint(0, 30),
            "sampling": GREEDY if name in OWN_RANDOM_NUMBERS else sampling,
            "stop": stops,
            "stop_at_eot": pick.random() < 0.7,
            "seed": pick.choice([None, 1]),
        }

    lengths = [min(block + 2, 1 + int(pick.expovariate(3 / block))) for _ in range(14)]
    prompts = random_prompts(lengths, seed=seed)
    prompts[2] = prompts[1]
    request = Request(
        pick.randint(1, 3),
        stride=pick.choice([1, 1, 3]),
        batch_size=pick.choice([1, 2, 5, 20, 40]),
        **draw_request(),
    )
    own = {i: replace(request, **draw_request()) for i in range(len(prompts)) if seed % 3}
    with pytest.warns() if max(lengths[:2] + lengths[3:]) > block else torch.no_grad():
        job = Job(owner(name, model), spelled(prompts), request, own)
    assert_as_alone(job)


@needs_gpu
@pytest.mark.parametrize("name", ["cuda_graphs", "fused"])
def test_real_weights_while_graphs_replay(gpt2, name):
    model, tokenizer = gpt2.model, gpt2.tokenizer
    pick, words = random.Random(0), (ROOT / "LICENSE").read_text().split() * 9
    prompts = [
        " ".join(words[i : i + min(780, 1 + int(pick.lognormvariate(2.5, 1.5)))]) for i in range(60)
    ]
    sampling = GREEDY if name in OWN_RANDOM_NUMBERS else Sampling(0.9, 200, 0.95)
    request = Request(2, 40, sampling, ["\n", ", a"], batch_size=40, stride=16, seed=3)
    own = {i: replace(request, max_new_tokens=pick.randint(1, 90)) for i in range(60)}
    assert_as_alone(Job(owner(name, model, tokenizer), prompts, request, own))


@needs_gpu
@pytest.mark.parametrize("name", ["cuda_graphs", "fused"])
def test_a_large_half_precision_job_is_greedy_up_to_rounding_and_repeats(gpt2, name):
    model, tokenizer, _ = checkpoint.load(GPT2)
    pick, words = random.Random(1), (ROOT / "LICENSE").read_text().split() * 9
    prompts = [
        " ".join(words[i % 150 :][: min(400, 1 + int(pick.lognormvariate(2, 1)))])
        for i in range(1500)
    ]
    own = {i: Request(1, min(200, 1 + int(pick.lognormvariate(3, 1))), GREEDY) for i in range(1500)}
    job = Job(owner(name, model, tokenizer), prompts, own[0], own)
    samples = list(job)
    assert samples == list(job)
    wide = gpt2.model
    for sample in samples[::12]:
        text = torch.tensor([[*job.tokens[sample.prompt_index], *sample.tokens]], device=DEVICE)
        with torch.no_grad():
            logits = wide.head(wide.hidden(text))[0, -1 - len(sample.tokens) : -1]
        made = torch.tensor(sample.tokens, device=DEVICE, dtype=torch.long)
        assert (
            logits.amax(1) - logits.gather(1, made[:, None])[:, 0]
            < (0.1 if name == "fused" else 0.3)
        ).all()


def passes_of(gpt, *job):
    """The number of tokens in each pass of a job."""
    with Passes(gpt.model) as passes:
        run(gpt, *job)
    return passes.tokens


@pytest.mark.parametrize("cache", [True, False])
def test_a_long_prompt_costs_its_neighbours_nothing(cache):
    gpt = owner(Engine(cache=cache), tiny_model(block_size=1024, n_layer=1, n_embd=8))
    lengths = [5] * 30 + [900] + [5] * 33
    passes = passes_of(gpt, random_prompts(lengths), Request(1, 4, GREEDY, stop_at_eot=False))
    assert sum(passes) == (sum(lengths) + 3 * 64 if cache else 4 * sum(lengths) + 6 * 64)


def test_a_long_prompt_adds_few_graphs():
    gpt = owner("cuda_graphs", tiny_model(block_size=1024, n_layer=1, n_embd=8))
    run(gpt, random_prompts([5] * 63 + [900]), Request(1, 4, GREEDY, stop_at_eot=False))
    assert len(graphs_of(gpt)) == 1


def test_rows_that_end_cost_nothing_more_and_a_row_slides_alone():
    gpt = owner("kv_cache", tiny_model(n_layer=1))
    request = Request(1, 1, GREEDY, stop_at_eot=False)
    own = {7: replace(request, max_new_tokens=30)}
    passes = passes_of(gpt, random_prompts([1] * 20), request, own)
    assert passes == [20] + [1] * 23 + [24] * 6
    passes = passes_of(gpt, [[1], [2] * 24, [3, 4]], replace(request, max_new_tokens=3))
    assert sum(passes) <= 2 * 23 + 3 * 3 + 2 * 23  # the first prefill may pad one short prompt


@pytest.mark.parametrize("name", ["kv_cache", "cuda_graphs"])
def test_a_stopped_row_gives_up_its_slot_within_a_few_steps(name):
    job = Job(
        owner(name, tiny_model(block_size=200, n_layer=1)),
        spelled(random_prompts([2] * 100)),
        Request(1, 150, Sampling(3), stop="7", batch_size=4, seed=0),
    )
    made = sum(len(sample.tokens) for sample in job)
    assert (
        made
        <= job.row_steps
        <= made + 100 + (100 * 2 * scheduler.BUSY_CHUNK + 4 * 150) * job.gpt.backend.engine.graphs
    )


@pytest.mark.parametrize("batch_size", [2, 5, 14])
def test_samples_of_one_prompt_share_one_prefill(batch_size):
    model, shapes = tiny_model(), []
    prompts, gpt = [[1, 2, 3], [4, 5]], owner("kv_cache", model)
    extend = gpt.backend.extend

    def noted(tokens, cache, wanted):
        shapes.extend(tokens.lengths)
        return extend(tokens, cache, wanted)

    gpt.backend.extend = noted
    made = tokens(gpt, prompts, Request(7, 5, GREEDY, stop_at_eot=False, batch_size=batch_size))
    assert made == [plain_greedy(model, prompt, 5) for prompt in prompts for _ in range(7)]
    assert shapes == [2, 1]


@pytest.mark.parametrize("name", CACHED)
def test_many_short_prompts_share_their_prefills_and_move(name):
    model, prompts = tiny_model(), random_prompts([1, 2, 3, 4, 5] * 8)
    request, lengths = (
        Request(2, 1, GREEDY, stop_at_eot=False, batch_size=80),
        [1, 1, 2, 1, 1, 1, 6] * 6,
    )
    own = {i: replace(request, max_new_tokens=lengths[i]) for i in range(40)}
    expected = [plain_greedy(model, prompt, n) for prompt, n in zip(prompts, lengths, strict=False)]
    made = tokens(owner(name, model), prompts, request, own)
    assert made[::2] == made[1::2] == expected


def test_a_large_prefill_runs_in_parts(monkeypatch):
    monkeypatch.setattr(policy, "PREFILL_TOKENS", 12)
    gpt, prompts = owner("kv_cache", tiny_model()), random_prompts([7, 3, 6])
    with Passes(gpt.model) as passes:
        made = tokens(gpt, prompts, Request(2, 5, GREEDY, stop_at_eot=False))
    assert made == [plain_greedy(gpt.model, prompt, 5) for prompt in prompts for _ in range(2)]
    assert passes.tokens[:3] == [12, 5, 6]


@pytest.mark.parametrize("name", ENGINES[3:] if CUDA else ["cuda_graphs"])
def test_the_batch_shrinks_and_a_small_job_captures_few_graphs(name):
    gpt, request = (
        owner(name, tiny_model(block_size=64, n_layer=1)),
        Request(1, 2, GREEDY, stop_at_eot=False),
    )
    own = {3: replace(request, max_new_tokens=60)}
    run(gpt, random_prompts([3] * 10), request, own)
    assert len(graphs_of(gpt)) <= 2
    job = Job(gpt, spelled(random_prompts([3] * 60)), request, own)
    assert len(list(job)[3].tokens) == 60 and job.row_steps <= 60 * 17 + 60


def test_the_backlog_is_bounded_when_the_first_sample_is_the_last_to_end(monkeypatch):
    monkeypatch.setattr(scheduler, "BACKLOG", 1)
    gpt, request = (
        owner("kv_cache", tiny_model(n_layer=1, n_embd=8)),
        Request(1, 1, GREEDY, batch_size=8),
    )
    own = {0: Request(1, 60, GREEDY, stop_at_eot=False)}
    job, backlog = Job(gpt, ["1"] * 300, request, own), []
    order = []
    for batch in job.batches(range(300)):
        backlog.append(len(batch) + len(job.running))
        order += [sample.prompt_index for sample in batch]
    assert max(backlog) == 64 and order == list(range(300))


def test_memory_follows_the_tokens_made_not_the_limit():
    gpt = owner("kv_cache", tiny_model())
    gc.collect()
    tracemalloc.start()
    samples = run(gpt, [[1]], Request(64, 10**6, Sampling(5), stop=" ", seed=0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(samples) == 64 and peak < 5e6 and gpt.runner.capacity.slots == 24
    largest = [
        t.nbytes for t in gc.get_objects() if type(t) is torch.Tensor and t.dtype == torch.long
    ]
    assert max(largest) < 8e6


@pytest.mark.parametrize("name", ["baseline", "kv_cache", FUSED] + ["cuda_graphs"] * (not CUDA))
def test_a_samples_random_numbers_go_with_its_prompt(name):
    gpt, prompts = owner(name, tiny_model()), random_prompts([1, 4, 9, 2, 6])
    request = Request(2, 8, Sampling(2, 40, 0.95), seed=5, stop_at_eot=False)
    whole = tokens(gpt, prompts, request)
    assert len({tuple(sample) for sample in whole}) == 10
    assert tokens(gpt, prompts, replace(request, batch_size=3)) == whole
    assert tokens(gpt, prompts[:2], request) + tokens(gpt, prompts[2:], request) == whole
    assert tokens(gpt, prompts[::-1], request)[::2] == whole[::2][::-1]
    assert (
        tokens(gpt, [prompts[0], prompts[1], prompts[0]], replace(request, num_samples=1))[::2]
        == whole[:2]
    )
    assert tokens(gpt, prompts[:1], replace(request, seed=9), {0: request}) == whole[:2]
    assert tokens(gpt, prompts, replace(request, seed=6)) != whole


@pytest.mark.parametrize("name", CACHED)
def test_jobs_repeat_by_their_seed_or_by_torchs(name):
    gpt, request = owner(name, tiny_model()), Request(3, 12, Sampling(2), batch_size=2, stop="7")
    job, runs = Job(gpt, ["1", "2"], request), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(list(job))
    assert runs[0] == runs[1] != runs[2] != list(job)
    assert run(gpt, [[1]], replace(request, seed=4)) == run(gpt, [[1]], replace(request, seed=4))


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_touches_only_a_live_row(name):
    dtype = torch.float32 if name == "fused_cpu" else torch.float16
    model = tiny_model(dtype=dtype, n_layer=2 if CUDA or name != "fused" else 1, n_embd=8)
    gpt, wpe = owner(name, model), model.transformer.wpe.weight.data
    prompts, request = (
        [[1], [2, 3], [4, 5, 6]],
        Request(1, 2, GREEDY, stop_at_eot=False, batch_size=2),
    )
    clean = tokens(gpt, prompts, request)
    # It stops at the first token; more steps may be queued.
    stopped = replace(request, max_new_tokens=9, stop=" ")
    wpe[4] = torch.inf
    made = tokens(gpt, [[9, 9, 9, 9], *prompts], request, {0: stopped})
    assert made[1:] == clean

    job, written = (
        Job(gpt, spelled([*prompts[:2], [7] * 6, [1]]), replace(request, batch_size=3)),
        [],
    )
    with pytest.raises(FloatingPointError, match=f"prompt 2: .* in {dtype}"):
        written.extend(job)
    assert [sample.tokens for sample in written] == clean[:2]
    assert tokens(gpt, prompts, request) == clean


def test_a_row_that_slid_and_overflowed_unread_leaves_no_nan():
    model = tiny_model(block_size=12)
    gpt, request = (
        owner("cuda_graphs", model),
        Request(1, 3, GREEDY, stop_at_eot=False, stride=3, batch_size=1),
    )
    first = plain_greedy(model, [1] * 12, 2, stride=3)
    assert first[0] != first[1]
    decode, stop = (
        gpt.backend.decode,
        replace(request, max_new_tokens=40, stop=NUMBERS.decode(first)),
    )

    def overflowing(rows, cache):  # from the step after the stop string on
        logits = decode(rows, cache)
        cache[0][:, :, :, 11] += torch.where(rows.pos[:, None, None] == 10, torch.nan, 0.0)
        return logits

    gpt.backend.decode = overflowing
    assert tokens(gpt, [[1] * 12, [2]], request, {0: stop}) == [[], plain_greedy(model, [2], 3)]


@pytest.mark.parametrize("name", CACHED)
def test_jobs_of_one_owner_take_turns(name):
    model = tiny_model()
    gpt, request = owner(name, model), Request(1, 30, GREEDY, batch_size=2, stop="1", stride=2)
    jobs = [
        Job(gpt, spelled(random_prompts([2, 9, 4, 1, 3], seed=seed)), request) for seed in range(3)
    ]
    expected = [list(job) for job in jobs]
    assert list(zip(*jobs, strict=True)) == list(zip(*expected, strict=True))

    def in_turns(job):
        return [sample for batch in job.in_turns(job.batches(range(5))) for sample in batch]

    results = {}
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: in_turns(jobs[i])}))
        for i in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[i] for i in range(3)] == expected


@pytest.mark.parametrize("name", CACHED)
def test_a_job_sees_new_weights_and_any_mode(name):
    model, request = tiny_model(), Request(1, 6, GREEDY, stop_at_eot=False)
    gpt = owner(name, model)
    with torch.inference_mode():
        assert tokens(gpt, [[1, 2]], request) == [plain_greedy(model, [1, 2], 6)]
    before = tokens(gpt, [[1, 2]], request)
    layer = model.transformer.h[0].mlp.c_proj
    layer.weight = torch.nn.Parameter(-layer.weight)
    assert before != tokens(gpt, [[1, 2]], request) == [plain_greedy(model, [1, 2], 6)]
    model.transformer.wpe.weight.data = model.transformer.wpe.weight.data.flip(0)
    assert tokens(gpt, [[1, 2]], request) == [plain_greedy(model, [1, 2], 6)]


def test_with_graphs_the_host_reads_a_chunk_only_after_it_has_queued_the_next(monkeypatch):
    events, read_later = [], ModelRunner.read_later

    def noted(runner, n, steps):
        number, wait = sum(kind == "queue" for kind, _ in events), read_later(runner, n, steps)
        events.append(("queue", number))
        return lambda chores: events.append(("read", number)) or wait(chores)

    monkeypatch.setattr(ModelRunner, "read_later", noted)
    gpt = owner("cuda_graphs", tiny_model(block_size=64))
    run(gpt, [[1]], Request(1, 1 + 4 + 2 * 16, GREEDY, stop_at_eot=False))
    assert " ".join(f"{kind}{number}" for kind, number in events) == (
        "queue0 queue1 read0 queue2 read1 queue3 read2 read3"
    )


@contextmanager
def time_for_chores(most):
    """As if the host could do so many in each wait for the device."""
    read_later = ModelRunner.read_later
    done = []

    def slowly(runner, n, steps):
        wait = read_later(runner, n, steps)

        def wait_with(chores):
            done.extend(chore() for chore in islice(chores, most))
            return wait()

        return wait_with

    with patch.object(ModelRunner, "read_later", slowly):
        yield done


def test_a_first_batch_has_the_first_token_and_an_idle_host_hands_later_ones_over_early():
    job = Job(owner("cuda_graphs", tiny_model(block_size=128)), [[1], [2]], Request(1, 90, GREEDY))
    with time_for_chores(100):
        counts = [[len(sample.tokens) for sample in job.running] for _ in job.batches(range(2))]
    assert counts[0] == [1, 0]  # only the first is shown
    assert counts[-2][1] > 45


def test_no_result_and_no_decision_depends_on_how_long_the_host_waits():
    gpt = owner("cuda_graphs", tiny_model(block_size=128))
    request = Request(2, 70, Sampling(2.0), "7 7", batch_size=8, seed=1, top_logprobs=2)

    def with_time_for(most):
        job = Job(gpt, random_prompts(range(1, 13)), request)
        with time_for_chores(most) as done:
            batches = list(job.batches(range(job.total)))
        assert done or not most
        return batches, job.row_steps

    assert with_time_for(0) == with_time_for(1) == with_time_for(100)
