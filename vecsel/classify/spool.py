"""The word vectors of the training texts, kept on disk so that memory stays bounded."""

import array
from collections.abc import Callable
from typing import IO

import numpy as np

from vecsel.classify.words import Halves

_REWRITE_ROWS = 16_384


class Spool:
    def __init__(self, file: IO[bytes], width: int) -> None:
        self._file, self._width = file, width
        self._firsts = array.array("q", [0])

    def append(self, vectors: Halves) -> None:
        self._write(self._firsts[-1], vectors)
        self._firsts.append(self._firsts[-1] + len(vectors))

    def length(self, document: int) -> int:
        return self._firsts[document + 1] - self._firsts[document]

    def _write(self, row: int, vectors: Halves) -> None:
        self._file.seek(2 * self._width * row)
        self._file.write(vectors.tobytes())

    def _rows(self, start: int, stop: int) -> Halves:
        vectors = np.empty((stop - start, self._width), np.float16)
        self._file.seek(2 * self._width * start)
        self._file.readinto(vectors)  # type: ignore[attr-defined]
        return vectors

    def read(self, document: int, start: int = 0, most: int | None = None) -> Halves:
        first, stop = self._firsts[document] + start, self._firsts[document + 1]
        return self._rows(first, stop if most is None else min(stop, first + most))

    def rewrite(self, change: Callable[[Halves], Halves]) -> None:
        for start in range(0, self._firsts[-1], _REWRITE_ROWS):
            self._write(
                start, change(self._rows(start, min(start + _REWRITE_ROWS, self._firsts[-1])))
            )
