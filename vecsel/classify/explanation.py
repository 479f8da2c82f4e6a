"""A text with the weight of each word: as data, for a terminal and as a web page."""

import html
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from vecsel.checks import check_path
from vecsel.escaping import harmless, one_line
from vecsel.store.database import storage_errors
from vecsel.store.disk import replacing

_PAGE = """<!DOCTYPE html>
<html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Word weights</title>
<body style="font: 1.1em/1.7 sans-serif; max-width: 48em; margin: 2em auto">
<p>The darker a word, the more of its vector goes into the text's. Point at one for its weight.
A model trained on few texts may give common words high weights.</p>
<hr>
{}
</body>
</html>
"""


class WordWeight(NamedTuple):
    word: str
    weight: float
    start: int
    end: int


def _shade(weight: float) -> tuple[int, int, int]:
    """From white to an orange on which black stays readable."""
    return 255, round(255 - 115 * weight), round(255 - 255 * weight)


class WordWeights(Sequence[WordWeight]):
    """The words of `text`, in order. A weight lies from 0 to 1; a word with no vector has 0."""

    def __init__(self, text: str, words: list[WordWeight]) -> None:
        self.text, self._words = text, words

    def __len__(self) -> int:
        return len(self._words)

    def __getitem__(self, place: Any) -> Any:
        return self._words[place]

    def __repr__(self) -> str:
        return f"<WordWeights: {one_line(self.text[:40])!r}>"

    def _pieces(
        self, escape: Callable[[str], str], mark: Callable[[str, float], str]
    ) -> Iterator[str]:
        done = 0
        for word, weight, start, end in self._words:
            yield escape(self.text[done:start]) + mark(escape(word), weight)
            done = end
        yield escape(self.text[done:])

    def to_terminal(self) -> str:
        """Return the text with ANSI colours, and with its own control characters spelled out."""

        def mark(word: str, weight: float) -> str:
            return "\x1b[30;48;2;{};{};{}m{}\x1b[0m".format(*_shade(weight), word)

        return "".join(self._pieces(harmless, mark))

    def _repr_html_(self) -> str:
        def mark(word: str, weight: float) -> str:
            style = f"color: black; background: rgb{_shade(weight)}"
            return f'<span style="{style}" title="{weight:.2f}">{word}</span>'

        body = "".join(self._pieces(lambda text: html.escape(harmless(text)), mark))
        return f'<div dir="auto" style="white-space: pre-wrap">{body}</div>'

    def to_html(self) -> str:
        """Return a whole page, which has no script and loads nothing."""
        return _PAGE.format(self._repr_html_())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write that page."""
        target = check_path(path)
        with storage_errors(target), replacing(target) as temporary:
            temporary.write_text(self.to_html(), "utf-8")
