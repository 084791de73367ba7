"""The docs' flags and links exist, and their `sh` and `python` blocks print what they show."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import GPT2, ROOT

from nanogpt_inference import bench, sample

PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLE = r"(?s)```(sh|python)\n(.*?)```(?:\n\n```text\n(.*?)```)?"
SLOW = pytest.mark.slow
EXAMPLES = [
    pytest.param(*example, id=f"{page.stem}-{i}", marks=[] if page.stem == "README" else SLOW)
    for page, text in PAGES.items()
    for i, example in enumerate(re.findall(EXAMPLE, text))
]


def matches(printed, shown):
    """Line breaks may differ, and three dots stand for anything."""
    pattern = re.escape(" ".join(shown.split())).replace(re.escape("..."), ".*")
    return re.fullmatch(pattern, " ".join(printed.split()))


@pytest.mark.parametrize(("kind", "code", "shown"), EXAMPLES)
def test_example(kind, code, shown, tmp_path):
    for file in [*ROOT.glob("*.py"), ROOT / "nanogpt_inference", ROOT / "docs"]:
        (tmp_path / file.name).symlink_to(file)
    if GPT2 != "gpt2":
        (tmp_path / "gpt2").symlink_to(GPT2)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env["CUDA_VISIBLE_DEVICES"] = ""  # a GPU draws other random numbers
    command = ["bash", "-eo", "pipefail"] if kind == "sh" else [sys.executable]
    done = subprocess.run(
        [*command, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert shown and matches(done.stdout, shown), done.stdout


def test_the_reference_has_every_flag():
    for settings in (sample.Settings, bench.Settings):
        for field in dataclasses.fields(settings):
            assert f"`--{field.name}`" in PAGES[ROOT / "docs/reference.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = re.sub(r"`[^`\n]+`", "", PAGES[page])  # code can look like a link
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (page.parent / path).resolve() if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
