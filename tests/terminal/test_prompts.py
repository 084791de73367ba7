import tracemalloc

import pytest

from nanogpt_inference.terminal import prompts
from nanogpt_inference.terminal.prompts import read_lines, read_text

CLEAN = ["Café 你好", "  two\u2028parts\x0c, one line ", '{curly} "quoted"']
PLAIN = "\n".join(CLEAN) + "\n"
JSONL = '{"prompt": "Café 你好"}\n{"id": 2, "prompt": "a\\nb"}\n{"prompt": ""}\n'
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "joined within a line": lambda text: (text[:3] + "\ufeff" + text[3:]).encode("utf-8-sig"),
    "utf-32": lambda text: text.encode("utf-32"),
}
UNTIDY = {
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n")).encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "other key case": lambda text: text.replace('"prompt"', '"Prompt"').encode(),
}


def read_prompts(path):
    return {place: line.prompt for place, line in read_lines(path).items()}


def saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return str(tmp_path / name)


@pytest.mark.parametrize("how", SAVED_AS | UNTIDY)
def test_files_as_people_save_them(tmp_path, how):
    save = (SAVED_AS | UNTIDY)[how]
    assert list(read_prompts(saved(tmp_path, "p.txt", save(PLAIN))).values()) == CLEAN
    for name in ("p.jsonl", "p.txt", "p"):
        assert list(read_prompts(saved(tmp_path, name, save(JSONL))).values()) == [
            "Café 你好",
            "a\nb",
            "",
        ]
    if how in SAVED_AS:
        assert read_text(saved(tmp_path, "start.txt", save(PLAIN))) == PLAIN


def test_blank_lines_take_no_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 2**21)
    path = saved(tmp_path, "p.txt", b"a" + b"\r\n" * 10**6 + b"b")
    tracemalloc.start()
    found, peak = read_prompts(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == {f"{path} line 1": "a", f"{path} line 1000001": "b"} and peak < 10e6


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", "one\r\ncafé".encode("cp1252"), "line 2 is not utf-8"),
        ("p.txt", b"one\n" + "two".encode("utf-16-le"), "holds a NUL"),
        ("p.txt", "one\0two".encode("utf-16"), "holds a NUL"),
        ("p.txt", b"\n \n", "has no prompts"),
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"', "line 3: expected one JSON object"),
        ("p", b'{"text": "a"}', 'line 1: expected exactly one "prompt"'),
        ("p.jsonl", b'{"prompt": 7}', "holding a string"),
        ("p.jsonl", b'{"prompt": "a", "PROMPT": "b"}', "exactly one"),
        ("p.jsonl", b'"a"', "line 1: expected one JSON object"),
        ("p", b'// exported\n{"prompt": "a"}', "line 1: expected one JSON object"),
        ("p.txt", b"x" * 101, "split it"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, monkeypatch, name, data, message):
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 100)
    with pytest.raises(ValueError, match=message):
        read_prompts(saved(tmp_path, name, data))
