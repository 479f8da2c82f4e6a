"""A model as sentence-transformers runs it, which defines the right vectors and scores."""

import contextlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from vecsel.errors import ModelError
from vecsel.records import Floats

Task = Literal["query", "passage"]
Pair = tuple[str, str]  # a question and a passage

FINGERPRINT_TEXT = "Guests may check in from 15:00; dogs, cats and Ünïcode are welcome!"
FINGERPRINT_PAIR = ("Are dogs welcome?", FINGERPRINT_TEXT)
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


@dataclass(frozen=True)
class PairProfile:
    limit: int  # tokens of both texts, with the special ones
    fingerprint: float  # the score of FINGERPRINT_PAIR


@dataclass(frozen=True)
class TokenProfile:
    limit: int  # tokens, with the special ones
    fingerprint: list[float]  # the mean token vector of FINGERPRINT_TEXT


def token_fingerprint(model: Any) -> list[float]:
    (vectors,) = model.embed_tokens([model.tokenizer.encode(FINGERPRINT_TEXT)])
    return list(vectors.mean(axis=0).tolist())


def unpadded_batches(encodings: list[Any], tokens: int) -> list[list[int]]:
    """Group places by length, so that nothing is padded and no text depends on its batch."""
    by_length = defaultdict(list)
    for place, encoding in enumerate(encodings):
        by_length[len(encoding)].append(place)
    return [
        places[start : start + size]
        for length, places in sorted(by_length.items(), reverse=True)
        for size in [max(1, tokens // max(length, 1))]
        for start in range(0, len(places), size)
    ]


def score_alike(first: Any, second: Any) -> bool:
    """Tell whether a cross-encoder's logits match, up to what 16-bit arithmetic moves them."""
    return bool(np.allclose(first, second, rtol=0.02, atol=0.1))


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


def _load(kind: str, name: str, device: str) -> Any:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub.constants
    import sentence_transformers

    # It reads the variable once, and the program may have imported it before us.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    create = getattr(sentence_transformers, kind)
    with quietly():
        try:
            # A model that is already here costs no request.
            return create(name, device=device, local_files_only=True).float()
        except Exception:
            if os.path.isabs(name):
                raise
            return create(name, device=device).float()


@contextlib.contextmanager
def _loading(what: str, name: str, expected: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # a hub, a file system and several libraries each have their own
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"cannot load the {what} {name!r}: {cause} (expected {expected})"
        ) from error


class ReferenceModel:
    def __init__(self, name: str, device: str) -> None:
        with _loading("model", name, "a sentence-transformers name or folder"):
            self.model = _load("SentenceTransformer", name, device)
            self.profile = self._describe(name)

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
        size = 32 if self.model.device.type == "cpu" else 256
        vectors = encode(texts, prompt=prompt, batch_size=size, show_progress_bar=False)
        return np.asarray(vectors, np.float32)


class ReferencePairModel:
    def __init__(self, name: str, device: str) -> None:
        with _loading("reranker", name, "a cross-encoder's name or folder, or none"):
            self.model = _load("CrossEncoder", name, device)
            # Any other model would be given a head of random weights, without an error.
            saved_as = self.model.model.config.architectures or []
            if type(self.model.model).__name__ not in saved_as or self.model.num_labels != 1:
                raise ValueError("it was not trained to give one score to a pair of texts")
            self.profile = PairProfile(
                min(self.model.max_seq_length, 8192), float(self.score([FINGERPRINT_PAIR])[0])
            )

    def count(self, pairs: list[Pair]) -> list[int]:
        return [len(ids) for ids in self.model.tokenizer(pairs, verbose=False)["input_ids"]]

    def score(self, pairs: list[Pair]) -> Floats:
        """Return logits, whatever activation the model declares."""
        logits = self.model.predict(pairs, activation_fn=lambda x: x, show_progress_bar=False)
        return np.asarray(logits, np.float32)


class ReferenceTokenModel:
    """A model's last vectors before pooling, one a token."""

    def __init__(self, name: str, device: str) -> None:
        from tokenizers import Tokenizer

        with _loading("model", name, "a sentence-transformers name or folder, with token vectors"):
            self.model = _load("SentenceTransformer", name, device).eval()
            self.tokenizer = Tokenizer.from_str(self.model.tokenizer.backend_tokenizer.to_str())
            self.tokenizer.no_padding()
            self.tokenizer.no_truncation()
            self.profile = TokenProfile(
                min(self.model.max_seq_length, 512), token_fingerprint(self)
            )

    def embed_tokens(self, encodings: list[Any]) -> list[Floats]:
        import torch

        found: dict[int, Floats] = {}
        for batch in unpadded_batches(encodings, 16_384):
            ids = torch.tensor([encodings[place].ids for place in batch], device=self.model.device)
            features = {
                "input_ids": ids,
                "attention_mask": torch.ones_like(ids),
                "modality": "text",
            }
            with torch.inference_mode():
                vectors = self.model(features)["token_embeddings"].float().cpu().numpy()
            found.update(zip(batch, vectors, strict=True))
        return [found[place] for place in range(len(encodings))]
