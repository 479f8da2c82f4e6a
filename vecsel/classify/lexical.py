"""Lexical evidence: a linear SVM on a text's words and on its runs of one to four characters."""

import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from sklearn.svm import LinearSVC
from xxhash import xxh3_64_intdigest

from vecsel.classify.calibration import fit_gains
from vecsel.classify.fitting import by_class
from vecsel.classify.words import Halves, fold, groups
from vecsel.records import Floats, Integers, Mask
from vecsel.text.terms import WORD_OR_MARK

_BITS = 20  # runs of characters are hashed to under 2**20, and words to the next 2**20 numbers
_MIX = np.uint64(0x9E3779B97F4A7C15)
_BLOCK_LENGTHS = np.array([0.85, 0.5], np.float32)  # of the runs' and the words' part of a row
_REACH = 40  # words, of 5.5 characters each, over which the start of a text stands out
_LEADS = (0.0, 2.0)  # by how much it may: it names a topic, but says little of an author
_SHARD_CHARACTERS = 10_000_000  # more text than this is fitted in shards, whose SVMs are averaged
_FAMILIAR = 0.4  # the share of a text's words and runs that has to be known
_MOST_WEIGHTS = 1 << 24


class _Counts(NamedTuple):
    """Sparse rows, a text each, over all hashes."""

    hashes: Integers
    counts: Floats  # 1 + the logarithm of each
    earliness: Floats  # from 1, for what opens its text, towards 0
    firsts: Integers


def _count(text: str) -> tuple[Integers, Floats, Floats]:
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip())
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.uint64)
    runs = [codes * _MIX]
    for start in (1, 2, 3):
        runs.append(((runs[-1] ^ runs[-1] >> 29)[:-1] + codes[start:]) * _MIX)
    spelled = map(str.encode, WORD_OR_MARK.findall(fold(text)))
    words = np.fromiter(map(xxh3_64_intdigest, spelled), np.uint64)
    # A key is a hash, then a place, so one sort finds both the counts and the first places.
    keys = [run >> 64 - _BITS << 32 | np.arange(len(run), dtype=np.uint64) for run in runs]
    keys.append(
        (words >> 64 - _BITS | 1 << _BITS) << 32 | (np.arange(len(words)) * 5.5).astype(np.uint64)
    )
    ordered = np.sort(np.concatenate(keys)).view(np.int64)
    firsts = np.flatnonzero(np.diff(ordered >> 32, prepend=-1))
    counts, places = np.diff(firsts, append=len(ordered)), ordered[firsts] & 0xFFFFFFFF
    earliness = np.exp(-np.minimum(places / (5.5 * _REACH), 20), dtype=np.float32)
    return (ordered[firsts] >> 32).astype(np.int32), 1 + np.log(counts, dtype=np.float32), earliness


def _count_all(texts: Sequence[str]) -> _Counts:
    hashes, counts, earliness = zip(*map(_count, texts), strict=True)
    firsts = np.cumsum([0, *map(len, hashes)], dtype=np.int32)
    return _Counts(
        np.concatenate(hashes), np.concatenate(counts), np.concatenate(earliness), firsts
    )


class Features:
    """The hashes that are kept, each with its weight."""

    def __init__(self, hashes: Integers, scales: Floats) -> None:
        self.hashes, self.scales = hashes, scales
        self._columns = np.full(2 << _BITS, -1, np.int32)
        self._columns[hashes] = np.arange(len(hashes))

    def rows(self, counted: _Counts, lead: float) -> Any:
        columns = self._columns[counted.hashes]
        kept = np.flatnonzero(columns >= 0)
        columns, firsts = columns[kept], kept.searchsorted(counted.firsts).astype(np.int32)
        values = (counted.counts * (1 + lead * counted.earliness))[kept] * self.scales[columns]
        blocks = np.repeat(np.arange(0, 2 * len(firsts) - 2, 2), np.diff(firsts))
        blocks += (is_word := counted.hashes[kept] >> _BITS)
        values *= _BLOCK_LENGTHS[is_word] / np.sqrt(np.bincount(blocks, values**2))[blocks]
        return csr_array((values, columns, firsts), shape=(len(firsts) - 1, len(self.hashes)))


def _choose_features(counted: _Counts, labels: Integers) -> Features:
    """Weigh each by its rarity, and by how much likelier it is in its best class than elsewhere."""
    total, sizes = len(labels), np.bincount(labels)[:, None]
    holders = np.bincount(counted.hashes)
    hashes = np.flatnonzero(holders >= (2 if total >= 200 else 1))
    commonest = np.argsort(-holders[hashes], kind="stable")[: _MOST_WEIGHTS // len(sizes)]
    hashes = np.sort(hashes[commonest]).astype(np.int32)
    present = Features(hashes, np.ones(len(hashes), np.float32)).rows(counted, 0) > 0
    members = csr_array((np.ones(total, np.float32), (labels, np.arange(total))))
    inside, holders = (members @ present).toarray(), holders[hashes].astype(np.float32)
    prior = 0.5 * total / holders
    odds = (inside + 0.5) / (sizes + prior) * (total - sizes + prior) / (holders - inside + 0.5)
    scales = (np.log((1 + total) / (1 + holders)) + 1) * np.sqrt(np.log(odds.max(0)).clip(0) + 0.1)
    return Features(hashes, scales.astype(np.float32))


def _svm(rows: Any, labels: Integers, seed: int) -> Floats:
    """Return a column a class: its weights, then its intercept."""
    sizes = np.bincount(labels)
    emphasis = dict(enumerate(np.sqrt(sizes.mean() / sizes)))
    machine = LinearSVC(C=2, tol=0.1, dual=True, class_weight=emphasis, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # of many classes, or of slow convergence
        machine.fit(rows, labels)
    weights: Floats = np.c_[machine.coef_, machine.intercept_].T.astype(np.float32)
    return np.c_[-weights, weights] if len(sizes) == 2 else weights


def _shards(texts: list[str], documents: Integers, labels: Integers, seed: int) -> list[Integers]:
    """Deal out the documents. Every shard has the first few of each class."""
    count = sum(len(texts[document]) + 50 for document in documents) // _SHARD_CHARACTERS + 1
    ordered, ranks = by_class(documents, labels, np.random.default_rng(seed))
    dealt = np.arange(len(ordered)) % count
    return [ordered[(dealt == shard) | (ranks < 3)] for shard in range(count)]


class Lexicon:
    def __init__(self, features: Features, lead: float, weights: Floats | Halves) -> None:
        self.features, self.lead = features, lead
        self.weights: Floats = weights.astype(np.float16).astype(np.float32, order="C")  # as saved

    def read(self, texts: Sequence[str]) -> tuple[Floats, Mask]:
        """Return each text's scores, and whether enough of it is known for them to count."""
        scores, matched = [self.weights[:0]], [np.empty(0, bool)]
        for group in groups(texts):
            rows = self.features.rows(counted := _count_all(group), self.lead)
            scores.append(rows @ self.weights[:-1] + self.weights[-1])
            matched.append(np.diff(rows.indptr) > _FAMILIAR * np.diff(counted.firsts))
        return np.concatenate(scores), np.concatenate(matched)

    def with_class(self, place: int) -> "Lexicon":
        return Lexicon(self.features, self.lead, np.insert(self.weights, place, 0, axis=1))


def fit_lexicon(
    texts: list[str], labels: Integers, validation: Integers, cosines: Floats, seed: int
) -> tuple[Lexicon, Floats]:
    """Return a lexicon of all texts, and the validation part's scores from one without it."""

    def counts(documents: Integers) -> _Counts:
        return _count_all([texts[document] for document in documents])

    documents, held = np.arange(len(texts)), [texts[document] for document in validation]
    shard = _shards(texts, np.delete(documents, validation), labels, seed)[0]
    features = _choose_features(counted := counts(shard), labels[shard])
    trials = {}
    for lead in _LEADS:
        weights = _svm(features.rows(counted, lead), labels[shard], seed)
        trials[lead], _ = Lexicon(features, lead, weights).read(held)
    lead = min(trials, key=lambda lead: fit_gains([cosines, trials[lead]], labels[validation])[1])

    first, *others = _shards(texts, documents, labels, seed)
    features = _choose_features(counted := counts(first), labels[first])
    weights = _svm(features.rows(counted, lead), labels[first], seed)
    for shard in others:
        weights += _svm(features.rows(counts(shard), lead), labels[shard], seed)
    weights /= 1 + len(others)
    return Lexicon(features, lead, weights), trials[lead]
