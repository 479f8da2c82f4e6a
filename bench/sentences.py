"""Real English sentences, taken from the text of four Debian packages."""

import gzip
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import sentencex

PACKAGES = ("dict-gcide", "wordnet-base", "linux-doc-6.1", "python3.11-doc")


def _paragraphs(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*")):
        if path.name.startswith("data.") and path.parent.name == "wordnet":
            for gloss in re.findall(r"\| (.*)", path.read_text(encoding="utf-8")):
                yield from (part.strip('" ') for part in gloss.split('; "'))
        elif path.name == "gcide.dict.dz":
            text = gzip.decompress(path.read_bytes()).decode("latin-1")
            yield from re.sub(r"\[[^\]]*\]|\\[^\\\n]*\\|[{}]", "", text).split("\n\n")
        elif path.name.endswith(".rst.txt"):
            yield from path.read_text(encoding="utf-8").replace("`", "").split("\n\n")


def _is_prose(sentence: str) -> bool:
    letters = sum(character.isalpha() or character == " " for character in sentence)
    return 5 <= len(sentence.split()) <= 60 and letters > 0.9 * len(sentence)


def package_sentences(package: str, folder: Path) -> Iterator[str]:
    """Yield a package's sentences in order. It is downloaded and unpacked, not installed."""
    root = folder / package
    if not root.exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", package], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "-x", next(folder.glob(f"{package}_*.deb")), root], check=True)
    for paragraph in _paragraphs(root):
        for sentence in sentencex.segment("en", " ".join(paragraph.split())):
            if _is_prose(sentence):
                yield sentence.strip()
