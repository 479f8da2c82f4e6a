"""Bytes as text, and text or Markdown files as rows."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa

from vecsel.errors import InputError
from vecsel.limits import MOST_CHARACTERS, past_limit
from vecsel.sources.source import Columns, Reading, Source, in_batches


@contextlib.contextmanager
def _decoding(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Windows code pages are never guessed: a wrong guess would change letters unseen."""
    try:
        with path.open("rb") as raw:
            head = raw.read(4)
        if head == b"PK\3\4":
            raise OSError("it is a zip archive, such as a spreadsheet; save it as CSV")
        chosen = (
            encoding if (marked := json.detect_encoding(head)) == "utf-8" and encoding else marked
        )
        with path.open(encoding=chosen) as file:
            yield file
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 10]
        raise InputError(
            f"{path} is not in the encoding {chosen}, near {near!r}; save it as UTF-8, or name its "
            "encoding (encoding=, --encoding), such as cp1252 for Western European Windows, and "
            "read it apart from UTF-8 files"
        ) from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except (LookupError, TypeError):
        raise InputError(f'got encoding={encoding!r}, expected a name such as "cp1252"') from None


def _checked(text: str, path: Path, what: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise past_limit(f"{what}{path}", "characters", MOST_CHARACTERS, "split it")
    return text.removeprefix("\ufeff")  # also where files have been joined


def read_lines(path: Path, encoding: str | None) -> Generator[str, None, None]:
    with _decoding(path, encoding) as file:
        for line in iter(partial(file.readline, MOST_CHARACTERS + 1), ""):
            yield _checked(line, path, "a line of ")


class TextFiles(Source):
    """A row for each file. `files` has each path with its name below the folder that was given."""

    own_id = "path"
    COLUMNS = ("path", "name", "folder", "text")

    def __init__(self, files: list[tuple[Path, str]], reading: Reading) -> None:
        self._files, self._encoding, self.rows = files, reading.encoding, len(files)
        self.name = str(files[0][0]) if len(files) == 1 else "the set of text files"
        self.size = sum(path.stat().st_size for path, _ in files)
        ((name, count),) = Counter(name for _, name in files).most_common(1)
        if count > 1 and "name" in reading.texts:
            raise InputError(f"{count} files have the name {name!r}; name the folder above them")
        # Texts that are sorted into a folder a class need no further option.
        names = (*self.COLUMNS, *reading.keys & {"label"})
        self.schema = pa.schema([(name, pa.string()) for name in names])

    def _row(self, path: Path, name: str, *, text: bool) -> tuple[dict[str, str], int]:
        row = {"path": str(path.resolve()), "name": name, "text": ""}
        row["folder"] = path.absolute().parent.name
        row["label"] = name.partition("/")[0] if "/" in name else row["folder"]
        if any("\ud800" <= character <= "\udfff" for character in row["path"] + name):
            raise InputError(f"the name of {row['path']!a} is not UTF-8; rename it")
        if text:
            with _decoding(path, self._encoding) as file:
                row["text"] = _checked(file.read(MOST_CHARACTERS + 1), path, "")
            if re.search("[\0-\6]", row["text"]):
                raise InputError(
                    f"{path} has control bytes in it, so it is not text in this encoding"
                )
        return row, len(row["text"])

    def batches(self, names: list[str]) -> Iterator[Columns]:
        for rows in in_batches(self._row(*file, text="text" in names) for file in self._files):
            yield Columns(len(rows), {name: [row[name] for row in rows] for name in names})
