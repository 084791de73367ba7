"""Stopping, streaming and batching, on scripted and on real models."""

import warnings

import pytest
import torch
from helpers import (
    DEVICE,
    ENGINES,
    GREEDY,
    Passes,
    graphs_of,
    owner,
    plain_greedy,
    tiny_model,
)

from nanogpt_inference.backends import memory
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.batching.request import Request
from nanogpt_inference.loading.tokenizer import Tokenizer
from nanogpt_inference.model import Engine
from nanogpt_inference.terminal.output import Output
from nanogpt_inference.terminal.ranks import Ranks

# Single bytes, two longer tokens, and end-of-text.
BYTES = Tokenizer(
    lambda text: list(text.encode()),
    [bytes([b]) for b in range(256)] + [b"one E", b"ND two", b"<eot>"],
    eot=258,
)


def scripted(*scripts):
    """A model whose row i says scripts[i] and then full stops, and the list of its steps."""
    steps, first_keys = [], []

    def sampler(logits, sampling, batch):
        if not steps:  # a row's key counts its steps, and moves with it
            first_keys.extend(batch.key.tolist())
        rows = [first_keys.index(key - len(steps)) for key in batch.key.tolist()]
        steps.append([[*scripts[row], *b"." * 99][len(steps)] for row in rows])
        return torch.tensor(steps[-1], device=DEVICE)

    return owner(Engine(cache=True, sampler=sampler), tiny_model(vocab_size=259), BYTES), steps


def printed(job, check=lambda: None):
    """The text that a command would print, in its pieces."""
    with Output(job, "text") as output:
        for sample, text in output.write_all(
            Ranks().batches(job, range(job.total), check), shows_growth=True
        ):
            yield text + "|" * bool(sample.finish_reason)


def outcomes(scripts, **request):
    gpt, steps = scripted(*scripts)
    job = Job(gpt, ["p"], Request(num_samples=len(scripts), **request))
    return [(s.text, s.tokens, s.finish_reason) for s in job], len(steps)


def test_one_row_ends_early_and_the_other_goes_on():
    results, _ = outcomes([[97, 258, 98], b"wxyz"], max_new_tokens=4)
    assert results == [("a", [97], "stop"), ("wxyz", list(b"wxyz"), "length")]


def test_a_batch_ends_when_all_its_rows_have():
    assert outcomes([[258], [97, 97, 258]], max_new_tokens=50) == (
        [("", [], "stop"), ("aa", [97, 97], "stop")],
        3,
    )


def test_going_on_past_end_of_text():
    assert outcomes([[97, 258, 98]], max_new_tokens=3, stop_at_eot=False)[0] == [
        ("a<eot>b", [97, 258, 98], "length")
    ]


@pytest.mark.parametrize(
    ("script", "stop", "text", "tokens"),
    [
        ([256, 257], "END", "one ", [256]),
        (b"aEENDb", "END", "aE", list(b"aE")),
        (b"END", "END", "", []),
        ("a你好".encode(), "好", "a你", list("a你".encode())),
        (b"1234567!", "!", "1234567", list(b"1234567")),
        (b"ab?c.", [".", "?"], "ab", list(b"ab")),
        (b"xabc", ["abc", "b"], "xa", list(b"xa")),
        ([256, 257], ["two", "e E"], "on", [256]),
    ],
)
def test_stop_strings(script, stop, text, tokens):
    assert outcomes([script], max_new_tokens=8, stop=stop)[0] == [(text, tokens, "stop")]


def test_no_new_tokens():
    assert outcomes([b"a"], max_new_tokens=0) == ([("", [], "length")], 0)


@pytest.mark.parametrize(
    ("script", "stop", "text"),
    [
        ("🙂你好".encode(), "", "🙂你好"),
        (b"aENaENDb", "END", "aENa"),
        (b"aEN", "END", "aEN"),
        (b"\xff" + "好".encode()[:2], "", "\ufffd\ufffd"),
    ],
)
def test_streaming_shows_text_as_soon_as_it_is_certain(script, stop, text):
    job = Job(scripted(script)[0], ["> "], Request(max_new_tokens=len(script), stop=stop))
    shown = list(printed(job))
    assert "".join(shown) == f"> {text}|" and sum(map(bool, shown)) > 1


@pytest.mark.parametrize("name", ENGINES)
def test_many_prompts_in_order_with_stops(name):
    model, prompts = (
        tiny_model(vocab_size=32, n_layer=1, n_embd=8),
        ["\1", "\2\3\4\5", "\6\7", "\x08"],
    )
    letters = Tokenizer(BYTES.encode, BYTES.pieces[:32])
    texts = [letters.decode(plain_greedy(model, letters.encode(prompt), 5)) for prompt in prompts]
    stop, gpt = texts[1][-1], owner(name, model, letters)
    samples = list(Job(gpt, prompts, Request(2, 5, GREEDY, stop, batch_size=3)))
    assert [(s.prompt_index, s.sample_index, s.prompt, s.text) for s in samples] == [
        (i, j, prompts[i], texts[i].split(stop)[0]) for i in range(4) for j in range(2)
    ]
    assert len(graphs_of(gpt)) <= 3  # not one set for each batch


def test_a_sliding_row_does_not_slow_the_others():
    model, prompts = tiny_model(vocab_size=259), ["a", "x" * 24, "bc"]
    job = Job(owner("kv_cache", model, BYTES), prompts, Request(1, 3, GREEDY, stop_at_eot=False))
    with Passes(model) as passes:
        samples = list(job)
    assert passes.shapes == [(2, 23), (3, 1)] + [(1, 23), (3, 1)] * 2
    assert [s.tokens for s in samples] == [plain_greedy(model, BYTES.encode(p), 3) for p in prompts]


def test_ctrl_c_keeps_the_samples_that_ended(capsys):
    gpt, steps = scripted(b"going", [97, 258])
    shown = []

    def check():
        if len(steps) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        shown.extend(printed(Job(gpt, ["> "], Request(num_samples=2)), check))
    assert "".join(shown) == "> goi|> a|"
    assert capsys.readouterr().err == "interrupted: sample 1 is cut short\n"


def test_each_sample_appears_as_soon_as_those_before_it_are_out():
    gpt, steps = scripted([97, 98, 258], b"wxyz!", [99, 258])
    shown = [""] * 5
    for text in printed(Job(gpt, [">"], Request(3, 5))):
        shown[len(steps) - 1] += text
    assert shown == [">a", "b", "|", ">wxyz", "!|>c|"]


def test_a_long_stop_string_is_looked_at_only_where_it_could_begin():
    class Counted(bytes):
        calls = 0

        def startswith(self, prefix):
            Counted.calls += 1
            return super().startswith(prefix)

    request = Request(stop="ab" * 50_000)
    vars(request)["stops"] = (Counted(request.stops[0]),)
    assert (
        Sample(0, 0, "", data=b"x" * 200_000 + b"acaba").settled(request) == b"x" * 200_000 + b"ac"
    )
    assert Counted.calls == 2


def test_the_batch_size_follows_memory(monkeypatch):
    gpt = owner("kv_cache", tiny_model(vocab_size=259), BYTES)
    monkeypatch.setattr(memory, "free_memory", lambda device: 4e6)
    job = Job(gpt, ["a"] * 500, Request(num_samples=4))
    job.plan()
    assert 4 <= job.batch_size < 64 and job.batch_size % 4 == 0
    with pytest.raises(ValueError, match="lower `batch_size`"):
        gpt.generate(["a"] * 500, batch_size=500)
    monkeypatch.setattr(memory, "free_memory", lambda device: 5e4)
    with pytest.raises(ValueError, match="lower `max_new_tokens`"):
        gpt.generate("a", max_new_tokens=10**6)


def test_prompts_at_the_limits():
    gpt = owner("kv_cache", tiny_model(vocab_size=259), BYTES)
    assert list(Job(gpt, [""], Request()).tokens[0]) == [258]
    with pytest.warns(UserWarning, match="prompt 1 and 1 more: over 24 tokens"):
        job = Job(gpt, ["a", "x" + "y" * 24, "z" * 30], Request())
    assert list(job.tokens[1]) == list(b"y" * 24)
    for prompts in (["a" * 1_000_001], ["\ud800"], [], "a string"):
        with pytest.raises(ValueError, match="prompt"):
            Job(gpt, prompts, Request())
    with pytest.raises(ValueError, match="prompt 1 has the token id 122"):
        owner("kv_cache", tiny_model(vocab_size=128, n_tokens=100), BYTES).generate(["a", "z"])


@pytest.mark.parametrize(
    ("n", "stride", "cache", "notices"),
    [(500, 1, True, 1), (500, 2, True, 0), (70, 1, True, 0), (500, 1, False, 0)],
)
def test_a_job_that_mostly_slides_is_told_of_stride(n, stride, cache, notices):
    gpt = owner(Engine(cache=cache), tiny_model(device="cpu", block_size=64, n_embd=128))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        Job(gpt, ["1"], Request(10, n, stride=stride)).plan()
    assert len(seen) == notices
    assert all("`stride`=16" in str(w.message) and "as few as 49" in str(w.message) for w in seen)
