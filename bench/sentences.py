"""Real English sentences, taken from the text of Debian packages."""

import gzip
import html
import re
import subprocess
import zlib
from collections.abc import Iterator
from pathlib import Path

import sentencex

PACKAGES = ("dict-gcide", "wordnet-base", "linux-doc-6.1", "python3.11-doc")
FIRST_ROWS = 500_000  # that those give; these make it a million
MORE_PACKAGES = (
    "anarchism",
    "perl-doc",
    "postgresql-doc-15",
    "dict-foldoc",
    "python-django-doc",
    "libreoffice-help-en-us",
    "fortunes",
    "sword-comm-tdavid",
    "sword-comm-mhcc",
    "sword-text-web",
    "git-doc",
    "gimp-help-en",
    "python-sqlalchemy-doc",
    "python-sklearn-doc",
)


def _unmarked(text: str) -> list[str]:
    blocks = re.split(r"</?(?:p|li|td|div|pre|lb|br|h\d)\b[^>]*>", text)
    return [html.unescape(re.sub(r"<[^>]*>", "", block)) for block in blocks]


def _streams(data: bytes) -> Iterator[str]:
    while data:
        stream = zlib.decompressobj()
        yield stream.decompress(data).decode(errors="replace")
        data = stream.unused_data.lstrip(b"\0")


def _paragraphs(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*")):
        if path.name.startswith("data.") and path.parent.name == "wordnet":
            for gloss in re.findall(r"\| (.*)", path.read_text(encoding="utf-8")):
                yield from (part.strip('" ') for part in gloss.split('; "'))
        elif path.name.endswith(".dict.dz"):
            text = gzip.decompress(path.read_bytes()).decode("latin-1")
            yield from re.sub(r"\[[^\]]*\]|\\[^\\\n]*\\|[{}]", "", text).split("\n\n")
        elif path.name.endswith((".rst.txt", ".pod", ".u8")):
            yield from path.read_text("utf-8", "replace").replace("`", "").split("\n\n")
        elif path.suffix == ".html" and root.name not in PACKAGES:
            yield from _unmarked(path.read_text("utf-8", "replace"))
        elif path.suffix in (".bzz", ".czz"):
            for text in _streams(path.read_bytes()):
                yield from _unmarked(text)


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
