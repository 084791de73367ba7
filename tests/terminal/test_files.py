"""Prompt files with more than prompts in them, and the scores of such files."""

import math
import statistics

import pytest
from helpers import assert_refused, records

from nanogpt_inference import load

pytestmark = pytest.mark.filterwarnings("ignore:using engine")


def test_ids_and_another_prompt_field(run):
    lines = [{"text": "ab", "id": "x"}, {"Text": "c", "id": {"n": [1]}}, {"text": "d"}]
    rows = records(run(lines, "--prompt_field=text", "--logprobs")[1])
    assert [(row["prompt"], row.get("id")) for row in rows[::2]] == [
        ("ab", "x"),
        ("c", {"n": [1]}),
        ("d", None),
    ]
    assert all(len(row["logprobs"]) == len(row["tokens"]) == 9 for row in rows)
    assert_refused(run(lines), "line 1", "--prompt_field", "text, id")


def test_a_lines_own_settings_apply_only_when_asked(run):
    own = [
        {"max_new_tokens": 3.0},
        {"temperature": 0},
        {"top_k": 2, "seed": 5},
        {"top_p": 0.3},
        {"stop": ["a", "b"]},
    ]
    lines = [{"prompt": "abcde"[i], "top_k": None} | settings for i, settings in enumerate(own)]
    assert_refused(
        run(lines), "line 1 sets max_new_tokens", "--per_prompt=True", "--per_prompt=False"
    )
    plain = run([{"prompt": line["prompt"]} for line in lines])[1]
    assert run(lines, "--per_prompt=False")[1] == plain != ""
    rows = records(run(lines, "--per_prompt")[1])
    flags = [
        ["--max_new_tokens=3"],
        ["--temperature=0"],
        ["--top_k=2", "--seed=5"],
        ["--top_p=0.3"],
        ["--stop=a", "--stop=b"],
    ]
    for i, alone in enumerate(flags):
        expected = records(run([{"prompt": lines[i]["prompt"]}], *alone)[1])
        assert [row["tokens"] for row in rows[2 * i : 2 * i + 2]] == [
            row["tokens"] for row in expected
        ]
    assert_refused(
        run([lines[0], {"prompt": "a", "top_k": "many"}], "--per_prompt"), "line 2", "top_k"
    )


def test_score(run):
    greedy = records(run([{"prompt": "ab"}], "--temperature=0", "--logprobs")[1])[0]
    _, out, err = run(
        [{"prompt": "ab", "continuation": greedy["text"], "id": 7}, {"prompt": "ab 你" * 9}],
        "--score",
    )
    first, second = records(out)
    assert (first["id"], first["tokens"], first["greedy"]) == (7, greedy["tokens"], True)
    assert first["logprobs"] == pytest.approx(greedy["logprobs"], abs=1e-4)
    assert (len(second["tokens"]), len(second["logprobs"]), second["greedy"]) == (35, 35, False)
    perplexity = math.exp(-sum(first["logprobs"] + second["logprobs"]) / 44)
    assert f"perplexity {perplexity:,.2f} a token, 50.00% of rows greedy" in err[-1]


def test_other_samplers_names_for_settings(run):
    line = {"prompt": "ab", "max_tokens": 7, "repetition_penalty": 9, "temperature": "0"}
    flags = ["--max_new_tokens=7", "--repetition_penalty=9", "--temperature=0"]
    assert run([line], "--per_prompt")[1] == run([{"prompt": "ab"}], *flags)[1]
    assert_refused(run([line | {"max_new_tokens": 3}], "--per_prompt"), "max_tokens")


@pytest.mark.parametrize(
    "field", [{"min_p": 0.1}, {"topK": 1}, {"temprature": 0}, {"params": {"top_k": 1}}], ids=str
)
def test_a_setting_that_we_cannot_apply_is_refused(run, field):
    lines = [{"prompt": "ab", "topic": "x"} | field]
    assert_refused(run(lines), min(field), "--per_prompt=False")
    assert_refused(run(lines, "--per_prompt"), min(field), "--keep")
    assert run(lines, "--per_prompt=False")[0] == 0


def test_keep_copies_fields_to_each_row(run):
    lines = [{"prompt": "ab", "label": 1, "about": {"topic": "x"}}, {"prompt": "c", "label": [2]}]
    for more in ([], ["--score"]):
        rows = records(run(lines, "--keep=label,about.topic", "--num_samples=1", *more)[1])
        assert [(row["label"], row["about.topic"]) for row in rows] == [(1, "x"), ([2], None)]
    assert_refused(run(lines, "--keep=lable"), "lable", "--keep")
    assert_refused(run([{"prompt": "a", "text": "b"}], "--keep=text"), "text", "of their own")


def test_token_ids_in_a_file(run):
    by_ids, by_text = (records(run([{"prompt": prompt}])[1])[0] for prompt in ([2, 3], "ab"))
    assert (by_ids["prompt"], by_ids["prompt_ids"], by_ids["text"]) == (
        "ab",
        [2, 3],
        by_text["text"],
    )
    assert "prompt_ids" not in by_text
    (score,) = records(run([{"prompt": "a", "continuation": [3, 4]}], "--score")[1])
    assert (score["continuation"], score["tokens"]) == ("bc", [3, 4])
    assert_refused(run([{"prompt": [2]}, {"prompt": [99]}]), "line 2", "id 99")


def test_rows_are_the_librarys_dicts(run, out_dir):
    gpt = load(out_dir, dtype="float32")
    flags = ["--top_logprobs=2", "--logit_bias=2:-inf", "--logit_bias=3:1.5", "--stop=e"]
    options = {"top_logprobs": 2, "logit_bias": {2: -math.inf, 3: 1.5}, "stop": "e"}
    made = gpt.generate("ab", num_samples=2, max_new_tokens=9, temperature=3, seed=1337, **options)
    assert records(run([{"prompt": "ab"}], *flags)[1]) == [sample.as_dict() for sample in made]
    rows = records(run([{"prompt": "abc"}], "--score", "--top_logprobs=2")[1])
    assert rows == [gpt.score("abc", top_logprobs=2)[0].as_dict()]
    assert_refused(run([{"prompt": "ab"}], "--logit_bias=2"), "ID:BIAS")


def test_choices_and_accuracy(run, out_dir):
    endings = ["a", "bcdefg", "你", "hijk"]
    gpt = load(out_dir, dtype="float32")
    lines = []
    right = [0, 0]
    for i, prompt in enumerate(["ab", "c d", "好", "xyz", "e", "N=1"]):
        logprobs = [gpt.score(prompt, ending)[0].logprobs for ending in endings]
        best = [logprobs.index(max(logprobs, key=by)) for by in (sum, statistics.mean)]
        label = best[0] if i < 5 else 3
        lines.append({"prompt": prompt, "endings": endings, "label": [label, str(label)][i % 2]})
        right = [count + (choice == label) for count, choice in zip(right, best, strict=True)]
    _, out, err = run(lines, "--score", "--continuation_field=endings")
    assert [row["choice_index"] for row in records(out)] == [0, 1, 2, 3] * 6
    assert right[0] != right[1]
    assert f"accuracy {right[0] / 6:.2%} by sum and {right[1] / 6:.2%} by mean" in err[-1]

    assert (
        sum("--continuation_field" in s and "endings" in s for s in run(lines, "--score")[2]) == 1
    )
    wrong = [lines[0] | {"label": 4}]
    assert_refused(run(wrong, "--score", "--continuation_field=endings"), "line 1", "0 to 3")
    assert_refused(run(lines, "--score", "--continuation_field=ending"), "line 1", "no ending")


def test_the_last_line_gives_the_loss_and_bits_a_byte(run):
    _, out, err = run([{"prompt": "a", "continuation": "b你🙂"}], "--score")
    nats = -sum(records(out)[0]["logprobs"])
    assert f"loss {nats / 3:.4f}, {nats / math.log(2) / 8:.4f} bits a byte" in err[-1]


def test_what_cannot_be_scored_is_left_out_with_one_notice(run):
    lines = [{"prompt": "a"}, {"prompt": "ab", "continuation": ""}, {"prompt": "abcd"}]
    _, out, err = run(lines, "--score")
    assert [len(row["tokens"]) for row in records(out)] == [0, 0, 3]
    assert sum("line 1 and 1 more: nothing to score" in line for line in err) == 1
    assert ", 0.00% of rows greedy" in err[-1]
