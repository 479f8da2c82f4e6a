"""Text to vectors, with the model's prompts and similarity, and with nothing cut off."""

import functools
import os
from typing import Any

import numpy as np

from vecsel.errors import ModelError
from vecsel.records import Floats, Span
from vecsel.store.snapshot import ModelRecord
from vecsel.text.reference import Task
from vecsel.text.split import fit_spans, pieces_needed

_loaded_in: set[int] = set()  # the processes, this one or its parents, that have run a model


def refuse_after_fork() -> None:
    if _loaded_in - {os.getpid()}:
        raise ModelError(
            "cannot encode text in a process forked after a model was loaded, since the model's "
            'threads do not survive a fork; start workers with "spawn", or search by vector'
        )


def claim_process() -> None:
    """Call this before loading a model."""
    refuse_after_fork()
    _loaded_in.add(os.getpid())


class Encoder:
    def __init__(self, name: str, device: str, model: Any = None) -> None:
        """`model` stands in for the sentence-transformers model of this name."""
        from vecsel.text.export import load_model  # slow to import, and vectors do without it

        claim_process()
        self.name, self._model = name, model or load_model(name, device)
        profile = self._model.profile
        self.dimension = len(profile.fingerprint)
        self.record = ModelRecord(profile.query_prompt, profile.passage_prompt, profile.fingerprint)

    def _needed(self, prompt: str, texts: list[str]) -> list[int]:
        refuse_after_fork()
        if (limit := self._model.profile.limit) is None:
            return [1] * len(texts)
        return pieces_needed(
            texts, prompt, limit, lambda some: self._model.count([prompt + text for text in some])
        )

    def fit(self, text: str, spans: list[Span], prompt: str | None = None) -> list[Span]:
        """Return the spans, with each that is too long for the model cut into pieces that fit."""
        lead = self.record.passage_prompt if prompt is None else prompt
        return fit_spans(text, spans, functools.partial(self._needed, lead))

    def _encode(self, texts: list[str], prompt: str, task: Task) -> Floats:
        windows = [
            [(0, len(text))] if needed == 1 else self.fit(text, [(0, len(text))], prompt)
            for text, needed in zip(texts, self._needed(prompt, texts), strict=True)
        ]
        pieces = [
            text[start:end]
            for text, spans in zip(texts, windows, strict=True)
            for start, end in spans
        ]
        vectors: Floats = self._model.embed(pieces, prompt, task)
        if len(pieces) > len(texts):
            # A long text is the mean of its windows, each counted by its length.
            sizes = np.array(list(map(len, pieces)), np.float32)[:, None]
            firsts = np.cumsum([0, *map(len, windows[:-1])])
            lengths = np.add.reduceat(
                sizes * np.linalg.norm(vectors, axis=1, keepdims=True), firsts
            )
            means = np.add.reduceat(sizes * vectors, firsts)
            # Averaging shortens a vector, which would count against long texts in a dot product.
            means = unit_rows(means) * lengths / np.add.reduceat(sizes, firsts)
            whole = np.array([[len(spans) == 1] for spans in windows])  # as in any other batch
            vectors = np.where(whole, vectors[firsts], means)
        if not np.isfinite(vectors).all():
            raise ModelError(
                f"the model {self.name!r} gave NaN or infinite values; use another model"
            )
        return unit_rows(vectors) if self._model.profile.normalize else vectors

    def encode_passages(self, texts: list[str]) -> Floats:
        return self._encode(texts, self.record.passage_prompt, "passage")

    def encode_queries(self, texts: list[str]) -> Floats:
        return self._encode(texts, self.record.query_prompt, "query")


def unit_rows(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return unit
