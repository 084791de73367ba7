"""Shared prefixes: they are found, run once, and change no sample and no score."""

import random
import tracemalloc
from array import array
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from helpers import (
    CUDA,
    FUSED,
    GPT2,
    GREEDY,
    KERNELS,
    NUMBERS,
    ROOT,
    assert_as_alone,
    needs_gpu,
    owner,
    random_prompts,
    records,
    spelled,
    tiny_model,
)

from nanogpt_inference import sample
from nanogpt_inference.backends import memory, policy, pytorch
from nanogpt_inference.batching import plan, scheduler
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.benchmark.runners import as_transformers
from nanogpt_inference.loading import checkpoint, encoding, tokenizer
from nanogpt_inference.loading.texts import named
from nanogpt_inference.model import Sampling
from nanogpt_inference.prefix import finding
from nanogpt_inference.prefix.finding import Worth, distinct, find_prefixes
from nanogpt_inference.scoring import scorer
from nanogpt_inference.scoring.scoring import Scoring


@pytest.fixture
def share_everything(monkeypatch):
    """Even two tokens make a prefix, so that small texts can have trees of them."""
    monkeypatch.setattr(plan, "WORTH", Worth(2, 0))
    monkeypatch.setattr(scorer, "Worth", lambda **_: Worth(2, 0))
    monkeypatch.setattr(finding, "LEAST_SHARE", 0)
    if find_spec("triton"):
        monkeypatch.setattr("nanogpt_inference.backends.gpu.LEAST_SAVING", 0)


def tree(pick, count, longest, vocab=64):
    """Prompts of which each goes on from a part of an earlier one, or is that part, or is new."""
    prompts = []
    for _ in range(count):
        earlier = pick.choice(prompts) if prompts and pick.random() < 0.85 else []
        prompt = earlier[: pick.randint(len(earlier) // 2, len(earlier) + 2)]
        added = pick.choice([0, 1, longest // 3, longest // 2]) if prompt else longest // 2
        prompts.append((prompt + pick.choices(range(vocab), k=added))[:longest])
    return prompts


@pytest.mark.parametrize("seed", range(20))
def test_a_prefix_is_common_to_its_users_and_none_that_pays_is_missed(seed):
    pick = random.Random(seed)
    texts = [array("i", prompt) for prompt in tree(pick, 300 if seed == 0 else 30, 40, vocab=3)]
    copies, least = pick.randint(1, 2), pick.randint(1, 6)
    prefixes = find_prefixes(texts, copies, Worth(least, 0))
    for prefix in distinct(prefixes):
        common = prefix.text[: prefix.length + 1]
        assert prefix.users == [i for i, text in enumerate(texts) if text[: len(common)] == common]
        assert prefix.length - prefix.inherited >= least and len(prefix.users) * copies > 1
    for i, (text, prefix) in enumerate(zip(texts, prefixes, strict=True)):
        assert prefix is None or i in prefix.users
        more = (prefix.length if prefix else 0) + least + 1
        assert len(text) < more or sum(other[:more] == text[:more] for other in texts) * copies == 1


def planned(*arguments):
    job = Job(*arguments)
    job.plan()
    return job


def few_prefixes(job, count):
    """Leave it room for so few prefixes that they must give way, and rows must wait."""
    depth = max(prefix.depth for prefix in distinct(job._prefixes))
    job._plan = job._plan._replace(capacity=job._plan.capacity._replace(prefixes=max(depth, count)))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("seed", range(16))
def test_random_trees_against_each_prompt_alone(name, seed, share_everything, monkeypatch):
    small = name == "fused" and not CUDA
    if small and seed > 1:
        pytest.skip("too slow in the interpreter")
    pick = random.Random(seed)
    monkeypatch.setattr(scheduler, "BUSY_CHUNK", pick.randint(1, 5))
    monkeypatch.setattr(policy, "PREFILL_TOKENS", pick.choice([20, 16384]))
    block = 10 if small else pick.choice([12, 40, 200])
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 1} if small else {}
    model = tiny_model(seed, block_size=block, **sizes)
    prompts = tree(pick, 4 if small else 18, block)
    request = Request(
        num_samples=pick.choice([1, 2] if small else [1, 1, 3, 20]),
        sampling=Sampling(2, pick.choice([None, 9]), 0.9),
        stop=pick.choice(["", "7 "]),
        stride=pick.choice([1, 3]),
        batch_size=pick.choice([3] if small else [1, 2, 7, 40]),
        seed=seed,
    )
    most = 3 if small else 24 // min(request.num_samples, 6)
    own = {i: replace(request, max_new_tokens=pick.randint(0, most)) for i in range(len(prompts))}
    job = planned(owner(name, model), spelled(prompts), replace(request, max_new_tokens=1), own)
    assert any(job._prefixes)
    if seed % 2:
        few_prefixes(job, 2)
    assert_as_alone(job)


def without_sharing(monkeypatch, run):
    with monkeypatch.context() as patch:
        patch.setattr(finding, "LEAST_SHARE", 2)
        return run()


@pytest.mark.parametrize("seed", range(3))
def test_a_penalty_and_jobs_that_displace_each_other(seed, share_everything, monkeypatch):
    gpt = owner(FUSED, tiny_model(block_size=30))
    request = Request(2, 25, Sampling(2), seed=1, batch_size=5, repetition_penalty=1.5, stride=2)
    prompts = [spelled(tree(random.Random(seed + i), 8, 30)) for i in (0, 9)]

    def jobs():
        return [Job(gpt, some, request) for some in prompts]

    expected = without_sharing(monkeypatch, lambda: [list(job) for job in jobs()])
    assert list(zip(*jobs(), strict=True)) == list(zip(*expected, strict=True))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_prefix_that_overflows_spoils_only_its_own_rows(name, share_everything):
    model = tiny_model(n_embd=8, n_head=1)
    prompts = spelled([[1, 2, 3, 4], [1, 2, 3, 5], [6] * 7 + [1], [6] * 7 + [2]])
    request = Request(1, 2, GREEDY, stop_at_eot=False)
    gpt = owner(name, model)
    clean, written = list(Job(gpt, prompts, request)), []
    model.transformer.wpe.weight.data[5] = torch.inf
    with pytest.raises(FloatingPointError, match="prompt 2"):
        written.extend(Job(gpt, prompts, request))
    assert written == clean[:2]
    assert list(Job(gpt, prompts[:2], request)) == clean[:2]


@pytest.fixture
def extended(monkeypatch):
    """The number of tokens in each prefill of the fused engine."""
    backend = type(owner(FUSED, tiny_model()).backend)
    counts, extend = [], backend.extend

    def counted(self, tokens, cache, wanted):
        counts.append(len(tokens.ids))
        return extend(self, tokens, cache, wanted)

    monkeypatch.setattr(backend, "extend", counted)
    return counts


def interleaved(prefixes, each, length=200):
    heads = [[i, *head] for i, head in enumerate(random_prompts([length - 1] * prefixes))]
    return [[*heads[i % prefixes], i // prefixes, 1, 2] for i in range(prefixes * each)]


def test_each_prefix_is_prefilled_once_unless_it_had_to_make_room(extended):
    gpt = owner(FUSED, tiny_model(block_size=256, n_layer=1))
    prompts = spelled(interleaved(3, 10))
    request = Request(1, 2, GREEDY, batch_size=1)
    expected = list(Job(gpt, prompts, request))
    assert sum(extended) == 3 * 199 + 30 * 3
    assert gpt.runner.capacity.slots <= 64  # a row holds only its own tokens

    extended.clear()
    job = planned(owner(FUSED, gpt.model), prompts, request)
    few_prefixes(job, 2)
    assert list(job) == expected
    assert extended.count(199) == 16  # the fewest possible: every other prompt after the first two


def test_a_prefix_that_is_short_or_rare_is_not_shared():
    gpt = owner(FUSED, tiny_model(block_size=256, n_layer=1))
    rare = random_prompts([200] * 200)
    for prompts in (interleaved(3, 60, length=20), rare + rare[:1]):
        assert not any(planned(gpt, spelled(prompts), Request(1, 2))._prefixes)


def test_memory_is_flat_in_the_number_of_prompts_and_prefixes():
    gpt, sizes = owner(FUSED, tiny_model(block_size=128, n_layer=1, n_embd=8)), []
    for count in (100, 400):
        prompts = spelled(random_prompts([100] * count))
        job = Job(gpt, prompts, Request(8, 2, GREEDY, batch_size=16))
        tracemalloc.start()
        assert sum(1 for _ in job) == 8 * count and all(job._prefixes)
        sizes.append((tracemalloc.get_traced_memory()[1], gpt.runner.capacity))
        tracemalloc.stop()
    assert sizes[1][1] == sizes[0][1] and sizes[1][0] < sizes[0][0] + 300 * 1000


def test_more_rows_fit_where_they_share(monkeypatch):
    gpt = owner(FUSED, tiny_model(block_size=1024))
    monkeypatch.setattr(memory, "free_memory", lambda device: 1e8)
    shared, apart = interleaved(1, 60, 900), random_prompts([903] * 60)
    sizes = [
        planned(gpt, spelled(prompts), Request(1, 8)).batch_size for prompts in (shared, apart)
    ]
    assert sizes[0] == 60 and sizes[1] < 30


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_random_trees_of_scores_against_transformers(name, seed, share_everything, monkeypatch):
    small = name == "fused" and not CUDA
    if small and seed > 1:
        pytest.skip("too slow in the interpreter")
    pick = random.Random(seed)
    monkeypatch.setattr(policy, "SCORING_TOKENS", pick.choice([50, 16384]))
    if seed % 4 == 3:
        monkeypatch.setattr(
            memory, "free_memory", lambda device: 0
        )  # so that prefixes must give way
    sizes = {"block_size": 20, "n_embd": 8} if small else {"block_size": 160}
    theirs = as_transformers(tiny_model(device="cpu", **sizes))
    prompts = tree(pick, 5 if small else 25, sizes["block_size"] - 4) * 2
    pick.shuffle(prompts)
    endings = [pick.choices(range(64), k=pick.randint(1, 4)) for _ in prompts]
    if seed % 2:
        endings[::3] = [None] * len(endings[::3])
    texts = [ending and NUMBERS.decode(ending) for ending in endings]
    scores = Scoring(owner(name, tiny_model(**sizes)), spelled(prompts), texts)
    for prompt, ending, score in zip(prompts, endings, scores, strict=True):
        ids, given = prompt + (ending or []), len(prompt) if ending else 1
        table = theirs(torch.tensor([ids])).logits[0, given - 1 : -1].log_softmax(1)
        assert score.logprobs == pytest.approx(
            table[range(len(table)), ids[given:]].tolist(), abs=1e-3
        )
        assert score.greedy == (table.argmax(1).tolist() == ids[given:])


def test_scoring_runs_the_examples_once_and_each_question_once(extended, monkeypatch):
    monkeypatch.setattr(pytorch, "GPU_POLICY", policy.GPU_POLICY._replace(prefix_flops=0))
    (examples,) = random_prompts([300])
    questions = [[i, *question] for i, question in enumerate(random_prompts([29] * 15, seed=1))]
    prompts = [examples + question for _ in range(4) for question in questions]
    gpt = owner(FUSED, tiny_model(block_size=512, n_layer=1))
    list(Scoring(gpt, spelled(prompts), spelled(random_prompts([5] * 60))))
    assert sum(extended) == 299 + 15 * 30 + 60 * 5
    extended.clear()
    list(Scoring(gpt, spelled(prompts[:15])))  # the texts themselves
    assert sum(extended) == 299 + 15 * 30


def test_a_file_with_shared_prefixes_goes_on_to_the_same_rows(
    cli, out_dir, tmp_path, share_everything
):
    (tmp_path / "p.txt").write_text("abcdef\nxyzxyz\nabcdeg\nabcd\nxyzxyz1\n")
    flags = [f"--out_dir={out_dir}", f"--prompts={tmp_path / 'p.txt'}", "--dtype=float32"]
    flags += ["--num_samples=3", "--max_new_tokens=14", "--temperature=3"]
    file = tmp_path / "rows.jsonl"
    cli(sample, *flags, f"--output={file}")
    whole = file.read_text()
    file.write_text("".join(whole.splitlines(keepends=True)[:7]))
    cli(sample, *flags, f"--output={file}", "--batch_size=2")
    assert file.read_text() == whole and len(records(whole)) == 15


def test_texts_with_a_common_head_get_the_ids_that_they_get_alone():
    gpt2, pick = tokenizer.from_pretrained(GPT2), random.Random(0)
    parts = [
        "the",
        "re",
        " ",
        "  ",
        "\n",
        "\n\n",
        "'s",
        "'",
        "12",
        ".",
        "é",
        "你",
        "\xa0",
        "\x1c",
        "<|",
    ]
    texts = ["", " ", "<|endoftext|>"]
    for _ in range(60):
        head = "".join(pick.choices(parts, k=200))
        texts += [head + "".join(pick.choices(parts, k=pick.randint(0, 3))) for _ in range(4)]
    for some in (texts, texts[3:]):
        encoded = encoding.encode_all(gpt2, named(some))
        assert [ids.tolist() for ids in encoded] == [gpt2.encode(text) for text in some]


@needs_gpu
def test_real_weights_with_prefixes_that_end_inside_a_token(gpt2):
    text, pick = (ROOT / "LICENSE").read_text() * 3, random.Random(0)
    heads = [text[:2500], text[:1203], text[300:1700], text[50:200]]
    prompts = [pick.choice(heads) + text[i * 7 :][: pick.choice([0, 3, 200])] for i in range(40)]
    request = Request(3, 24, Sampling(0.9, 200, 0.95), "\n\n", batch_size=50, seed=3)
    job = planned(owner("fused", gpt2.model, gpt2.tokenizer), prompts, request)
    assert len(distinct(job._prefixes)) > 3
    assert_as_alone(job)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 24, 600] if CUDA else [24])
def test_real_weights_in_half_precision_give_the_references_logprobs(batch_size, reference):
    model, gpt2, _ = checkpoint.load(GPT2)
    text = (ROOT / "LICENSE").read_text() * 3
    prompts = [text[i % 3 * 100 : 2400] + text[i : i + 40] for i in range(max(24, batch_size))]
    request = Request(1, 12, seed=0, batch_size=batch_size, logprobs=True, stop_at_eot=False)
    gpt = owner(FUSED, model, gpt2)
    job = Job(gpt, prompts, request)
    samples = list(job)
    assert all(job._prefixes) and samples == list(job)
    scores = list(Scoring(gpt, prompts, [text[:30]] * len(prompts), delimiter=""))
    for made in (samples[0], samples[-1], scores[1], scores[-1]):
        ids = gpt2.encode(made.prompt) + made.tokens
        with torch.no_grad():
            logits = reference(torch.tensor([ids[:-1]]), logits_to_keep=len(made.tokens)).logits[0]
        expected = logits.log_softmax(1)[range(len(made.tokens)), made.tokens]
        assert made.logprobs == pytest.approx(expected.tolist(), abs=0.05)
