"""Stop ids, and samples that keep what ended them."""

import random

import pytest
from helpers import ALPHABET, FUSED, NUMBERS, assert_refused, owner, records, tiny_model

from nanogpt_inference import load
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.outputs import Sample
from nanogpt_inference.batching.request import Request
from nanogpt_inference.model import Sampling


@pytest.mark.parametrize("include_stop", [False, True])
def test_a_sample_ends_at_its_first_stop_id_and_needs_no_tokenizer(include_stop):
    gpt = load(tiny_model(block_size=64), dtype="float32")
    options = {"num_samples": 40, "max_new_tokens": 40, "temperature": 9, "seed": 0}
    options |= {"top_logprobs": 2}
    whole = gpt.generate([1, 2], **options)
    stopped = gpt.generate([1, 2], stop_token_ids=[9, 4], include_stop=include_stop, **options)
    assert {sample.stop for sample in stopped} == {4, 9, None}
    for long, short in zip(whole, stopped, strict=True):
        end = next((i for i, token in enumerate(long.tokens) if token in (4, 9)), None)
        kept = slice(None if end is None else end + include_stop)
        assert short.tokens == long.tokens[kept] and len(short.top_logprobs) == len(short.tokens)
        assert short.logprobs == pytest.approx(long.logprobs[kept], abs=1e-4)
        if end is not None:
            assert (short.finish_reason, short.stop) == ("stop", long.tokens[end])
            assert short.stop_logprob == pytest.approx(long.logprobs[end], abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("stop", "tokens", "text", "reason"),
    [
        ("2 3", [11, 12, 33], "11 12 3", "2 3"),
        ("12 ", [11, 12], "11 12 ", "12 "),
        ("64", [11, 12, 33, 64], "11 12 33 64 ", 64),
        ("", [11, 12, 33, 64], "11 12 33 64 ", 64),
    ],
)
def test_what_ended_a_sample_stays_whatever_the_chunks(seed, stop, tokens, text, reason):
    request = Request(stop=stop, include_stop=True)
    ids, made, pick = [11, 12, 33, 64, 5], Sample(0, 0, "", logprobs=[]), random.Random(seed)
    while not made.finish_reason:
        n = pick.randint(1, 5)
        made.extend(ids[:n], NUMBERS, request, [-float(token) for token in ids[:n]])
        ids = ids[n:]
    assert (made.tokens, made.text, made.stop) == (tokens, text, reason)
    assert made.logprobs == [-token for token in tokens]


def test_a_stream_ends_with_its_stop(out_dir):
    gpt = load(out_dir)
    options = {"stop": "a", "include_stop": True, "temperature": 5, "seed": 0, "stride": 8}
    text = "".join(gpt.stream("b", **options))
    assert text == gpt.generate("b", **options)[0].text and text.index("a") == len(text) - 1


def test_each_prompt_may_have_its_own_ids():
    request = Request(1, 20, Sampling(0), stop_at_eot=False)
    gpt = owner(FUSED, tiny_model())
    (whole,) = Job(gpt, [[1]], request)
    own = {1: Request(1, 20, Sampling(0), stop_token_ids=whole.tokens[0])}
    assert [s.tokens for s in Job(gpt, [[1], [1]], request, own)] == [whole.tokens, []]


def test_the_flags_and_the_output_file(run, tmp_path):
    ids = ",".join(map(str, range(1, len(ALPHABET))))
    flags = ["--stop_token_ids=0", f"--stop_token_ids={ids}", f"--output={tmp_path / 'rows'}"]
    lines = [{"prompt": "ab"}]
    assert run(lines, *flags, "--include_stop")[0] == 0
    assert all(row["tokens"] == [row["stop"]] for row in records((tmp_path / "rows").read_text()))
    assert_refused(run(lines, *flags), "another --include_stop")
    assert_refused(run(lines, *flags[1:], "--include_stop"), "another --stop_token_ids")
    for value in ("a", "-1", "99"):
        assert_refused(run(lines, f"--stop_token_ids={value}"), "--stop_token_ids")
