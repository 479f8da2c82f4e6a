"""Ties an index to its one model, so that vectors from two models never meet."""

import copy
import dataclasses
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vecsel.classify.saving import holds_model, load_state
from vecsel.devices import check_device
from vecsel.errors import FormatError, InputTypeError, ModelError
from vecsel.records import Floats
from vecsel.store.draft import Draft
from vecsel.store.lock import letting_go
from vecsel.store.snapshot import NETVLAD, ModelRecord, Settings
from vecsel.text.encoder import Encoder
from vecsel.text.names import DEFAULT_MODEL, model_name
from vecsel.text.reference import agree
from vecsel.text.reranker import DEFAULT_RERANKERS, Rerankers

if TYPE_CHECKING:
    from vecsel.classify.encoder import NetVLADEncoder


def _trained_encoder(model: object, device: str) -> "NetVLADEncoder | None":
    """Return a copy of the encoder that `model` is, or is the folder of, which no refit changes."""
    if isinstance(model, str | os.PathLike):
        if not holds_model(Path(model).expanduser()):
            return None
    elif not hasattr(model, "fit"):
        return None
    from vecsel.classify.encoder import NetVLADEncoder  # imports torch

    if isinstance(model, str | os.PathLike):
        return NetVLADEncoder.load(model, device=device)
    if not isinstance(model, NetVLADEncoder):
        raise InputTypeError(
            f"got a {type(model).__name__} as the model, expected a sentence-transformers name "
            "or folder, or a NetVLADEncoder, such as a classifier's encoder_"
        )
    return copy.copy(model)


def _same_name(first: str, second: str) -> bool:
    return first.removeprefix("sentence-transformers/") == second.removeprefix(
        "sentence-transformers/"
    )


def _same_model(first: ModelRecord, second: ModelRecord) -> bool:
    return agree(first.fingerprint, second.fingerprint, 0.999)


def _with_default(settings: Settings) -> Settings:
    """A new index that is to encode text gets the default model."""
    is_new = settings.model is None and settings.dimension is None
    return dataclasses.replace(settings, model=DEFAULT_MODEL) if is_new else settings


class ModelBinding:
    """`asked` is the model that the caller named, if any. It is loaded when first needed."""

    def __init__(self, model: object, device: str, folder: Path | None) -> None:
        check_device(device)
        self._trained = _trained_encoder(model, device)
        self.asked = (
            model_name(model)
            if self._trained is None
            else NETVLAD + self._trained.fitted().identity
        )
        self.named = self.asked if self._trained is None else None
        self.device, self._folder = device, folder
        self._encoder: Encoder | None = None
        self._checked: Settings | None = None
        self._rerankers: Rerankers | None = None
        self._lock = threading.RLock()

    def unload(self) -> None:
        self._encoder = self._checked = self._rerankers = None

    def _place(self, name: str) -> Path | None:
        return self._folder and self._folder / f"encoder-{name.removeprefix(NETVLAD)}"

    def store(self) -> None:
        """Keep a trained encoder in the index's folder, unless it is there already."""
        place = self._place(self.asked or "")
        if self._trained is not None and place is not None and not holds_model(place):
            self._trained.save(place)

    def verify(self, settings: Settings) -> None:
        """Raise if the index's own copy of a trained encoder is damaged or missing."""
        if settings.whole_documents and (place := self._place(settings.model or "")):
            if not place.is_dir():
                raise FormatError(f"{place} is missing; restore the index from a copy")
            load_state(place)

    def _create(self, name: str) -> Encoder:
        if not name.startswith(NETVLAD):
            return Encoder(name, self.device)
        given = self._trained if name == self.asked else None
        if (trained := given or _trained_encoder(self._place(name), self.device)) is None:
            raise ModelError(
                "this index lacks the NetVLAD encoder that made its vectors; "
                "open it once with that encoder (model=, --model)"
            )
        return Encoder(name, self.device, trained.fitted())

    def _load(self, name: str) -> Encoder:
        with letting_go(self._lock), self._lock:
            if self._encoder is None or self._encoder.name != name:
                self._encoder, self._checked = self._create(name), None
            return self._encoder

    def rerankers(self, choice: object, language: str) -> Rerankers | None:
        """Return the cross-encoder of this name; for "auto", the language's, if it has any."""
        name = model_name(choice, "reranker")
        if name is None or name.lower() == "none":
            return None
        if not (names := DEFAULT_RERANKERS.get(language) if name == "auto" else (name,)):
            return None
        with letting_go(self._lock), self._lock:
            if self._rerankers is None or self._rerankers.names != names:
                self._rerankers = Rerankers(names, self.device)
            return self._rerankers

    def _usable(self, name: str, settings: Settings) -> bool:
        try:
            return settings.dimension in (None, self._load(name).dimension)
        except ModelError:
            return False

    def adopt(self, stored: Settings) -> Settings:
        """Return the settings with the model asked for, or refuse it.

        Another name is accepted for the same model, which may have moved; for an index that has
        none; and in place of a name that was never usable.
        """
        if self.asked is None or (stored.model and _same_name(self.asked, stored.model)):
            return stored
        settings = dataclasses.replace(stored, model=self.asked)
        if stored.model is None:
            self.for_reading(settings)
            return settings
        if stored.model_record is not None:
            fits = self._usable(self.asked, stored) and _same_model(
                self._load(self.asked).record, stored.model_record
            )
        else:
            fits = not self._usable(stored.model, stored) and self._usable(self.asked, stored)
        if not fits:
            raise ModelError(
                f"got model={self.asked!r}, but this index belongs to {stored.model!r}; "
                "open it without a model, or build a new index"
            )
        self.for_reading(settings)
        return settings

    def for_reading(self, settings: Settings) -> Encoder:
        """Return the encoder, checked against what the index holds."""
        if self._encoder is not None and self._checked is settings:
            return self._encoder
        if (name := self.asked or settings.model) is None:
            raise ModelError(
                "this index was filled with vectors and has no model, so it cannot encode text; "
                "pass vectors (--vector) or the embedder that made them, name their model "
                '(model=, --model), or use mode="keyword"'
            )
        encoder = self._load(name)
        if settings.dimension not in (None, encoder.dimension):
            raise ModelError(
                f"the model {name!r} gives {encoder.dimension} values a vector, "
                f"but this index holds {settings.dimension}"
            )
        if settings.model_record is not None:
            if not _same_model(encoder.record, settings.model_record):
                raise ModelError(
                    f"the model {name!r} no longer gives the vectors that this index holds; "
                    "open the index with a copy of the original model, or build a new one"
                )
            encoder.record = settings.model_record  # the prompts that the index was built with
        self._checked = settings
        return encoder

    def encode(self, settings: Settings, texts: list[str], *, queries: bool) -> Floats:
        encoder = self.for_reading(_with_default(settings))
        if not texts:
            return np.empty((0, encoder.dimension), np.float32)
        return encoder.encode_queries(texts) if queries else encoder.encode_passages(texts)

    def for_writing(self, draft: Draft) -> Encoder:
        """Return the encoder, and record it in the draft."""
        draft.settings = _with_default(draft.settings)
        encoder = self.for_reading(draft.settings)
        if draft.settings.model_record is None:
            draft.settings = dataclasses.replace(draft.settings, model_record=encoder.record)
        return encoder

    @staticmethod
    def join_export(settings: Settings, exported: Settings) -> Settings:
        """Return the settings of an index that takes in another's export."""
        if exported.model is None or (settings.model is None and settings.dimension is not None):
            return settings
        if settings.model_record and exported.model_record:
            same = _same_model(settings.model_record, exported.model_record)
        else:
            same = _same_name(settings.model or exported.model, exported.model)
        if not same:
            named = "that encoder" if exported.whole_documents else "no model"
            raise ModelError(
                f"this export was encoded by {exported.model!r}, but the index belongs to "
                f"{settings.model!r}; ingest it into a new index, opened with {named}"
            )
        record = settings.model_record or exported.model_record
        return dataclasses.replace(
            settings, model=settings.model or exported.model, model_record=record
        )
