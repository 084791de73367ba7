"""Files of records, whatever holds them."""

import csv
import gzip
import io
import json
import tracemalloc

import pytest
from helpers import assert_refused, records

from nanogpt_inference import sample
from nanogpt_inference.terminal import prompts
from nanogpt_inference.terminal.prompts import read_lines

RECORDS = [
    {"id": "1", "prompt": 'Café, "你好"; yes', "topic": "a"},
    {"id": "2", "prompt": " two\nlines\tand a tab ", "topic": "b"},
    {"id": "3", "prompt": "007", "topic": "c"},
]


def table(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(RECORDS[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(RECORDS)
    return text.getvalue()


FILES = {
    "p.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "p.json": json.dumps(RECORDS, indent=2),
    "one-line.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "array": json.dumps(RECORDS, indent=2),
    "p.csv": table(","),
    "excel.CSV": "\ufeff" + table(";").replace("prompt", "Prompt"),
    "p.tsv": table("\t"),
    "table": table(","),
}


def read(tmp_path, name, text, *arguments, **options):
    data = text.encode() if isinstance(text, str) else text
    (tmp_path / name).write_bytes(data)
    return list(read_lines(str(tmp_path / name), *arguments, **options).values())


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_each_holder_gives_the_same_records(tmp_path, name, packed):
    data = gzip.compress(FILES[name].encode()) if packed else FILES[name]
    lines = read(tmp_path, name + ".gz" * packed, data, keep=["id", "topic"])
    assert [line.kept | {"prompt": line.prompt} for line in lines] == RECORDS
    assert [line.prompt for line in read(tmp_path, name + ".gz" * packed, data, "topic")] == [
        *"abc"
    ]


def test_a_nested_field(tmp_path):
    line = json.dumps({"turns": [{"text": "a"}, {"text": "b"}], "x.y": "c"})
    for field, prompt in {"turns.0.text": "a", "turns.-1.text": "b", "x.y": "c"}.items():
        assert read(tmp_path, "p.jsonl", line, field)[0].prompt == prompt


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt\n1,a\n2,"b, c"\n',
        "Prompt\tid\na\t1\n\nb, c\t2\n",
        'prompt\na\n"b, c"\n',
        "|prompt|id|\n|---|--:|\n|a|1|\n|b, c|2|\n",
        "My prompts\nprompt;id\na;1\nb, c;2\n",
        '[\n "a",\n "b, c"\n]',
    ],
)
@pytest.mark.filterwarnings("ignore:.*above the header")
def test_records_in_a_txt_file_are_records(tmp_path, text):
    assert [line.prompt for line in read(tmp_path, "p.txt", text)] == ["a", "b, c"]


@pytest.mark.parametrize(
    "text",
    [
        "Prompt, friendly service\nGood food\n",
        "Prompt, friendly service\nGood food, too\n",
        "id,prompt\n",
        "Complete this\nprompt\nplease\n",
        "[sighs]\n[1, 2]\n",
    ],
)
@pytest.mark.parametrize("name", ["p.txt", "reviews"])
def test_prose_stays_lines(tmp_path, name, text):
    if (name, text) != ("reviews", "id,prompt\n"):
        assert [line.prompt for line in read(tmp_path, name, text)] == text.splitlines()


@pytest.mark.parametrize(
    "above",
    ["Prompt\n", "Prompt,\n", "Prompt,,May\n", "Prompt\nof May\n\n", "\n" * 25, ",\n" * 25],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:.*above the header")
def test_what_stands_above_the_header_changes_nothing(tmp_path, above):
    clean = "id,prompt\n1,a\n2,b\n"
    assert read(tmp_path, "p.csv", above + clean) == read(tmp_path, "p.csv", clean)


def test_a_table_in_a_txt_file_with_one_bad_row_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 3 has more cells"):
        read(tmp_path, "p.txt", "id,prompt\n1,a\n2,b, c\n3,d\n")


def test_short_rows_under_a_wide_header_take_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 2**20)
    header = ",".join(["prompt", *(f"c{i}" for i in range(5000))])
    tracemalloc.start()
    lines = read(tmp_path, "p.csv", header + "\na" * 2000, keep=["c7"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(lines) == 2000 and lines[0].kept == {"c7": None} and peak < 2e7


@pytest.mark.parametrize(
    "cell",
    ["[1, 2]", "[ 1  2\n 30]", "[1 2 ... 9]", "[np.int64(1)]", "tensor([1, 2])", "(1, 2)"],
    ids=repr,
)
def test_a_column_of_ids_is_never_taken_for_text(tmp_path, cell):
    for text in (f'prompt\n"{cell}"\n', f'prompt,continuation\na,"{cell}"\n'):
        with pytest.raises(ValueError, match="lists of numbers.*JSON Lines"):
            read(tmp_path, "p.csv", text)
    assert read(tmp_path, "p.csv", f'prompt\n"{cell}"\nSort them\n')[0].prompt == cell


def test_lists_that_are_nested_too_deep_are_refused(tmp_path):
    line = '{"prompt": "a", "choices": ' + "[" * 400 + '{"text": "b"}' + "]" * 400 + "}"
    with pytest.raises(ValueError, match="line 1: its lists are nested over 32 deep"):
        read(tmp_path, "p.jsonl", line, "prompt", ["choices.text"])


def test_a_space_after_a_delimiter_is_kept_unless_the_header_has_one_too(tmp_path):
    assert read(tmp_path, "p.csv", 'id, prompt\n1, "a, b"\n')[0].prompt == "a, b"
    assert read(tmp_path, "p.csv", "id,prompt\n1, a\n")[0].prompt == " a"


def test_a_table_holds_choices_as_json_and_a_long_cell(tmp_path):
    text = f'prompt,continuation\n{"a" * 200_000},"[""b"", ""c""]"\n'
    (line,) = read(tmp_path, "p.csv", text)
    assert (len(line.prompt), line.fields["continuation"]) == (200_000, ["b", "c"])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.csv", "text,label\na,1", "no header.*'text,label'.*--prompt_field"),
        ("p.csv", "prompt\na, b", "line 2 has more cells"),
        ("p.csv", 'prompt,id\n"a,1\nb,2', "not valid CSV"),
        ("p.csv", "prompt,id\na,1\nprompt,id\nb,2", "line 3 repeats the header"),
        ("p.csv", "prompt,prompt\na,b", "exactly one"),
        ("p.csv", "id,prompt\n1,", "line 2: its prompt cell is empty"),
        ("p.csv", "prompt\n", "no prompts"),
        ("p.json", '[{"prompt": "a"},', "one JSON array"),
        ("p.json", '[{"prompt": "a"}, 7]', "record 2"),
        ("p.json", '{\n  "data": [{"prompt": "a"}]\n}', "line 1: expected one JSON object"),
        ("p.jsonl.gz", '{"prompt": "a"}', "not gzip's"),
        ("p.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0)[:-6], "damaged"),
        ("p.yaml", "- prompt: a", "JSON Lines or CSV"),
        ("p.parquet", b"PAR1\0", "JSON Lines or CSV"),
    ],
)
def test_what_looks_like_records_is_never_read_as_lines(tmp_path, name, data, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, data)


def test_the_limit_applies_after_unpacking_and_stops_the_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 2**20)
    data = gzip.compress(b"a\n" * 2**19) * 100
    tracemalloc.start()
    with pytest.raises(ValueError, match="over 1 MiB"):
        read(tmp_path, "p.txt.gz", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize("name", ["p.tsv", "p.psv"])
@pytest.mark.parametrize(
    "prompts",
    [
        ['"Well', "he said", 'no"', '"Yes"'],
        ['"Well," he said', "no"],
        ["a", '"never closed', "b"],
    ],
)
@pytest.mark.parametrize("template", ["{i}\t{prompt}", "{prompt}\t{i}", "{i}\t{prompt}\t"])
def test_a_table_that_quotes_nothing_has_a_row_a_line(tmp_path, name, prompts, template):
    lines = [template.format(i=i, prompt=prompt) for i, prompt in enumerate(["prompt", *prompts])]
    text = "\n".join(lines).replace("\t", "|" if name == "p.psv" else "\t")
    assert [line.prompt for line in read(tmp_path, name, text)] == prompts


def test_with_one_column_a_quoted_cell_over_several_lines_is_as_likely(tmp_path):
    with pytest.raises(ValueError, match="lines 2 to 3 may be one quoted cell"):
        read(tmp_path, "p.tsv", 'prompt\n"Well\nno"\n')


def test_a_column_that_is_empty_in_every_row_can_be_kept(cli, out_dir, tmp_path):
    (tmp_path / "p.csv").write_text("prompt,topic\nab,\ncd\n")
    flags = [f"--out_dir={out_dir}", f"--prompts={tmp_path / 'p.csv'}", "--score"]
    assert [row["topic"] for row in records(cli(sample, *flags, "--keep=topic")[1])] == [None] * 2
    assert_refused(cli(sample, *flags, "--keep=topik"), "topik")


def test_a_record_of_a_tokenizers_ids_loses_its_padding(tmp_path):
    line = json.dumps({"input_ids": [9, 9, 1, 2], "attention_mask": [0, 0, 1, 1]})
    assert read(tmp_path, "p.jsonl", line, "input_ids")[0].prompt == [1, 2]
