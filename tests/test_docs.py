"""The examples in the README and the docs run as written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from vecsel.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [
    "README.md",
    "docs/search.md",
    "docs/answers.md",
    "docs/classes.md",
    "docs/ingest.md",
    "docs/files.md",
    "docs/storage.md",
    "docs/text.md",
    "docs/langchain.md",
    "docs/haystack.md",
    "docs/llamaindex.md",
    "docs/gpu.md",
    "docs/cli.md",
]


def run_examples(page, tmp_path, monkeypatch):
    shutil.copytree(
        ROOT / "indexes", tmp_path / "indexes", ignore=shutil.ignore_patterns("*.vecsel")
    )
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    names = {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        for command in re.findall(r"^vecsel (.*?)(?: &&)?$", code, re.MULTILINE):
            assert main(shlex.split(command)) == 0


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    run_examples(page, tmp_path, monkeypatch)
    if page == "README.md":
        assert "chargers for electric cars" in capsys.readouterr().out
