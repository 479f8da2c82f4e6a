"""A model as sentence-transformers runs it, which defines the right vectors."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from vecsel.errors import ModelError
from vecsel.records import Floats

Task = Literal["query", "passage"]

FINGERPRINT_TEXT = "Guests may check in from 15:00; dogs, cats and Ünïcode are welcome!"
# Models that were trained with prompts but do not declare them: pattern, query, passage.
_KNOWN_PROMPTS = (
    (r"(^|[-_])e5-(small|base|large)(?!.*instruct)", "query: ", "passage: "),
    (r"bge-(small|base|large)-en", "Represent this sentence for searching relevant passages: ", ""),
)
_KNOWN_DOT_PRODUCT = r"-dot-|-tas-b"  # where none is declared, sentence-transformers says cosine


@dataclass(frozen=True)
class Profile:
    """What we need to know of a model, whichever way it runs."""

    limit: int | None  # tokens, with the prompt and the special ones
    normalize: bool
    query_prompt: str
    passage_prompt: str
    fingerprint: list[float]  # the vector of FINGERPRINT_TEXT, with no prompt


def agree(first: Any, second: Any, cosine: float) -> bool:
    """Tell whether two vectors, or all pairs of rows, match in direction and in length."""
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    if first.shape != second.shape:
        return False
    lengths = np.linalg.norm(first, axis=-1), np.linalg.norm(second, axis=-1)
    aligned = (first * second).sum(axis=-1) >= cosine * lengths[0] * lengths[1]
    return bool(aligned.all() and np.allclose(*lengths, rtol=0.02))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hold back the bars and notices of transformers, which would break into our own progress."""
    from transformers.utils import logging

    shown, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shown:
            logging.enable_progress_bar()


def _load(name: str, device: str) -> Any:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub.constants
    import torch
    from sentence_transformers import SentenceTransformer

    # It reads the variable once, and the program may have imported it before us.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise ModelError(f'got device={device!r}, but torch finds no GPU; use device="auto"')
    with quietly():
        try:
            # A model that is already here costs no request.
            return SentenceTransformer(name, device=device, local_files_only=True).float()
        except Exception:
            if os.path.isabs(name):
                raise
            return SentenceTransformer(name, device=device).float()


class ReferenceModel:
    def __init__(self, name: str, device: str) -> None:
        try:
            self.model = _load(name, device)
            self.profile = self._describe(name)
        except ModelError:
            raise
        except Exception as error:  # a hub, a file system and several libraries each have their own
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"cannot load the model {name!r}: {cause} "
                "(expected a sentence-transformers name or folder)"
            ) from error

    def _describe(self, name: str) -> Profile:
        model, base_name = self.model, os.path.basename(name).lower()
        query = model.prompts.get("query") or ""
        passage = next(filter(None, map(model.prompts.get, ("document", "passage", "corpus"))), "")
        if not query and not passage:
            default = model.prompts.get(model.default_prompt_name) or ""
            known = (
                prompts for pattern, *prompts in _KNOWN_PROMPTS if re.search(pattern, base_name)
            )
            query, passage = next(known, (default, default))

        declared = getattr(model, "_similarity_fn_name", None)
        similarity = declared or ("dot" if re.search(_KNOWN_DOT_PRODUCT, base_name) else "cosine")
        fingerprint = self.embed([FINGERPRINT_TEXT], "", "passage")[0]
        unit = math.isclose(np.linalg.norm(fingerprint), 1, abs_tol=1e-3)
        if similarity not in ("cosine", "dot") and not (similarity == "euclidean" and unit):
            raise ModelError(
                f"the model {name!r} compares by {similarity} distance, which an inner product "
                "cannot rank; use a cosine or dot-product model"
            )
        limits = [
            model.max_seq_length,
            *(getattr(model[0], f"{side}_length", None) for side in ("query", "document")),
        ]
        limit = min((limit for limit in limits if limit and limit < 1e9), default=None)
        if not callable(getattr(model, "tokenizer", None)):  # word vectors, which cut nothing off
            limit = None
        return Profile(limit, similarity != "dot", query, passage, fingerprint.tolist())

    def count(self, texts: list[str]) -> list[int]:
        return [len(ids) for ids in self.model.tokenizer(texts, verbose=False)["input_ids"]]

    def embed(self, texts: list[str], prompt: str, task: Task) -> Floats:
        encode = self.model.encode_query if task == "query" else self.model.encode_document
        return np.asarray(encode(texts, prompt=prompt, show_progress_bar=False), np.float32)
