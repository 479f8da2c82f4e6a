"""Scores passages against a question with a cross-encoder, with nothing cut off."""

import threading

import numpy as np

from vecsel.errors import ModelError
from vecsel.records import Floats
from vecsel.store.lock import letting_go
from vecsel.text.encoder import claim_process, refuse_after_fork
from vecsel.text.split import CHARACTERS_A_TOKEN, fit_spans, pieces_needed
from vecsel.text.terms import Analyzer

# A quick cross-encoder, and a slow one for the calls that it leaves open.
DEFAULT_RERANKERS = {
    "en": ("cross-encoder/ms-marco-MiniLM-L6-v2", "cross-encoder/qnli-electra-base")
}
_WINDOWS = 4  # of a long passage, those with most of the question's terms are read


class Reranker:
    def __init__(self, name: str, device: str) -> None:
        from vecsel.text.export import load_pair_model  # slow to import

        claim_process()
        self.name, self._model = name, load_pair_model(name, device)

    def can_read(self, question: str) -> bool:
        """Tell whether a question leaves at least half of the window to the passage."""
        refuse_after_fork()
        half = self._model.profile.limit // 2
        return (
            len(question) < CHARACTERS_A_TOKEN * half
            and self._model.count([(question, "")])[0] <= half
        )

    def _windows(self, question: str, passage: str, analyzer: Analyzer) -> list[str]:
        def count(pieces: list[str]) -> list[int]:
            return self._model.count([(question, piece) for piece in pieces])

        limit = self._model.profile.limit
        spans = fit_spans(
            passage, [(0, len(passage))], lambda some: pieces_needed(some, question, limit, count)
        )
        windows = [passage[start:end] for start, end in spans]
        if len(windows) > _WINDOWS:
            wanted = set(analyzer.query_terms(question))
            windows.sort(key=lambda window: -len(wanted.intersection(analyzer.query_terms(window))))
        return windows[:_WINDOWS]

    def score(self, question: str, passages: list[str], analyzer: Analyzer) -> Floats:
        """Return each passage's logit: that of its best window, if it needs several."""
        windows = {
            passage: self._windows(question, passage, analyzer)
            for passage in dict.fromkeys(passages)
        }
        pieces = [piece for found in windows.values() for piece in found]
        logits = self._model.score([(question, piece) for piece in pieces])
        if not np.isfinite(logits).all():
            raise ModelError(f"the reranker {self.name!r} gave NaN or infinite scores; use another")
        logit_of = dict(zip(pieces, logits, strict=True))
        return np.array([max(map(logit_of.__getitem__, windows[passage])) for passage in passages])


class Rerankers:
    """The cross-encoders of one `ask`: the first, and perhaps a referee."""

    def __init__(self, names: tuple[str, ...], device: str) -> None:
        from vecsel.text.export import is_exported_pair_model  # slow to import

        self.names, self._device = names, device
        self.first = Reranker(names[0], device)
        self._referee: Reranker | None = None
        self._lock = threading.RLock()
        # Most calls do without the referee, but no later call should have to download it.
        if not all(map(is_exported_pair_model, names[1:])):
            self.referee()

    def referee(self) -> Reranker | None:
        with letting_go(self._lock), self._lock:
            if self._referee is None and len(self.names) > 1:
                self._referee = Reranker(self.names[1], self._device)
            return self._referee
