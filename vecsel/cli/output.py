"""What the commands print: tables for people, JSON for programs."""

import json
import shutil
import textwrap
import unicodedata
from collections.abc import Mapping
from typing import Any

from vecsel.records import Hit

_BIDI_OVERRIDES = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def one_line(text: str) -> str:
    """Return text on one line, with anything that a terminal would obey spelled out."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs") or character in _BIDI_OVERRIDES
        else character
        for character in " ".join(text.split())
    )


def print_json(value: Any) -> None:
    print(json.dumps(value))  # ASCII only, so it too is safe on a terminal


def print_fields(fields: Mapping[str, Any]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        if isinstance(value, tuple):
            value = ", ".join(value)
        elif name.endswith("prompt") and value:
            value = repr(value)
        elif isinstance(value, int | float):
            value = f"{round(value, 2):,}"
        print(f"{name.replace('_', ' '):{width}}  {one_line(value or '-')}")


def print_hits(hits: list[Hit]) -> None:
    if not hits:
        print("no passages in scope")
        return
    rows = [("score", "document", "passage", "text")] + [
        (f"{hit.score:.4f}", one_line(hit.document_id), str(hit.passage), one_line(hit.text or "-"))
        for hit in hits
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    columns = shutil.get_terminal_size((0, 0)).columns  # 0 in a pipe, where a hit stays on one line
    for score, document, passage, text in rows:
        head = f"{score:>{widths[0]}}  {document:{widths[1]}}  {passage:>{widths[2]}}  "
        lines = textwrap.wrap(text, max(columns - len(head), 30)) if columns else [text]
        print(head + ("\n" + " " * len(head)).join(lines))
