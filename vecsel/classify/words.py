"""A text's words, and a vector for each: from SBERT's tokens, or from a table."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from tokenizers import Tokenizer

from vecsel.errors import ModelError
from vecsel.records import Integers
from vecsel.store.arrays import expand_runs
from vecsel.text.encoder import claim_process, refuse_after_fork
from vecsel.text.export import load_token_model
from vecsel.text.reference import agree
from vecsel.text.terms import WORD_OR_MARK

Halves = NDArray[np.float16]

_GROUP = 200_000  # characters that are encoded together


class Words(NamedTuple):
    """Those of a text's words that have a vector."""

    spans: Integers  # (words, 2)
    vectors: Halves  # (words, D)


def word_spans(text: str) -> Integers:
    return np.array([match.span() for match in WORD_OR_MARK.finditer(text)], int).reshape(-1, 2)


def fold(text: str) -> str:
    """Lower the case, with one letter for the i and ı whose capitals vary by language."""
    return text.replace("İ", "i").lower().replace("ı", "i")


def groups(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    """Cut texts into runs that are worth encoding together, yet small in memory."""
    start = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text) + 100
        if size >= _GROUP or stop == len(texts):
            yield texts[start:stop]
            start, size = stop, 0


@functools.lru_cache(maxsize=2)
def _token_model(name: str, device: str) -> tuple[Any, Tokenizer]:
    """Return a model, and a tokenizer that cuts a text into the model's windows."""
    claim_process()
    model = load_token_model(name, device)
    tokenizer = Tokenizer.from_str(model.tokenizer.to_str())
    tokenizer.enable_truncation(model.profile.limit)
    return model, tokenizer


class TokenWords:
    """A word is the mean of its tokens' vectors. A long text is read window by window."""

    def __init__(self, name: str, device: str, fingerprint: list[float] | None = None) -> None:
        self.name, self._device = name, device
        self.fingerprint = fingerprint or _token_model(name, device)[0].profile.fingerprint
        self.width = len(self.fingerprint)

    def has_token(self, word: str) -> bool:
        return _token_model(self.name, self._device)[1].token_to_id(word) is not None

    def read(self, texts: Sequence[str]) -> list[Words]:
        refuse_after_fork()
        model, tokenizer = _token_model(self.name, self._device)
        if not agree(model.profile.fingerprint, self.fingerprint, 0.999):
            raise ModelError(
                f"the model {self.name!r} no longer gives the word vectors that were trained on; "
                "restore the original model, or train again"
            )
        windows = [[first, *first.overflowing] for first in tokenizer.encode_batch(list(texts))]
        vectors = iter(model.embed_tokens([window for own in windows for window in own]))
        return [
            _pool(word_spans(text), own, list(itertools.islice(vectors, len(own))))
            for text, own in zip(texts, windows, strict=True)
        ]


def _pool(spans: Integers, windows: list[Any], vectors: list[Any]) -> Words:
    offsets = np.array([span for window in windows for span in window.offsets]).reshape(-1, 2)
    tokens = np.flatnonzero(offsets[:, 1] > offsets[:, 0])  # special ones cover no text
    firsts = offsets[tokens, 1].searchsorted(spans[:, 0], "right")
    counts = offsets[tokens, 0].searchsorted(spans[:, 1]) - firsts
    spans, firsts, counts = spans[counts > 0], firsts[counts > 0], counts[counts > 0]
    shares = np.repeat(1 / counts, counts).astype(np.float32)
    means = csr_array(
        (shares, tokens[expand_runs(firsts, counts)], np.r_[0, counts.cumsum()]),
        shape=(len(spans), len(offsets)),
    )
    return Words(spans, (means @ np.concatenate(vectors)).astype(np.float16))


class TableWords:
    """A word is looked up as it is written, then with its case folded, or else left out."""

    def __init__(self, name: str, words: list[str], vectors: Halves) -> None:
        self.name, self.words, self.vectors, self.width = name, words, vectors, vectors.shape[1]
        numbered = list(enumerate(words))
        self._rows = {fold(word): row for row, word in reversed(numbered)}
        self._rows |= {word: row for row, word in numbered}

    def _read(self, text: str) -> Words:
        spans, find = word_spans(text), self._rows.get
        words = [text[start:end] for start, end in spans.tolist()]
        rows = np.array([find(word, find(fold(word), -1)) for word in words], int)
        spelled = np.array([word[0].isalnum() for word in words], bool)
        if spelled.any() and (rows[spelled] < 0).all():  # its punctuation alone would decide
            rows[:] = -1
        return Words(spans[rows >= 0], self.vectors[rows[rows >= 0]])

    def read(self, texts: Sequence[str]) -> list[Words]:
        return list(map(self._read, texts))


WordVectors = TokenWords | TableWords
