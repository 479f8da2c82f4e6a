"""The texts on which an export has to agree with its original."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from vecsel.text.reference import (
    FINGERPRINT_PAIR,
    FINGERPRINT_TEXT,
    ReferenceModel,
    ReferencePairModel,
    ReferenceTokenModel,
    Task,
    agree,
    score_alike,
)
from vecsel.text.samples import SAMPLE

_COSINE = 0.9997  # on a few probes; it leaves room for 0.999 on any text
_QUANTIZED_COSINE = 0.9993
_TOKEN_COSINE = 0.998  # a single token has no mean over others to even out its rounding
_PROBES = (
    "a",
    "?",
    "Is breakfast included?",
    "Is parking included?",
    "  ALL CAPS, odd   spacing\tand a\nline break. ",
    "int main(void) { return x[42] >> 3; } // https://example.org/a_b?c=1",
    "Çıkış saati öğlen on ikidir. Die Straße ist gesperrt. Завтрак в семь. 早餐七点开始。 🙂",
    "The committee postponed its decision until the auditors had reported on the pension fund.",
    "1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20",
    FINGERPRINT_TEXT,
)


def _texts(count: Callable[[str], int], limit: int | None) -> tuple[list[str], list[str]]:
    """Return the probes, and one that nearly fills the window. In one batch, all would fill it."""
    long = " ".join(_PROBES * 8)
    while count(long) > (limit or 512):
        long = long[: len(long) * 9 // 10]
    return [probe[: len(long)] for probe in _PROBES], [long]


def _scraps() -> list[str]:
    """Return hundreds of the shortest phrases that get eight bits, where rounding shows most."""
    words = re.findall(r"\s*(?:\w+|\S)", SAMPLE)
    return ["".join(words[start : start + 9 + start % 5]) for start in range(len(words))]


def encoder_check(reference: ReferenceModel, cosine: float = _COSINE) -> Callable[[Any], bool]:
    """Return a test of whether an export gives the original's vectors."""
    query, passage = reference.profile.query_prompt, reference.profile.passage_prompt
    both = _texts(
        lambda text: reference.count([query + passage + text])[0], reference.profile.limit
    )
    prompts: dict[Task, str] = {"query": query, "passage": passage}
    # With equal prompts too, a model may treat the tasks differently.
    sides = [(texts, prompt, task) for task, prompt in prompts.items() for texts in both]
    expected = [reference.embed(*side) for side in sides]
    return lambda export: all(
        agree(export.embed(*side), vectors, cosine)
        for side, vectors in zip(sides, expected, strict=True)
    )


def quantized_check(reference: ReferenceModel, fine: Any) -> Callable[[Any], bool]:
    """The same for eight bits. For the many scraps, the `fine` export stands in for torch."""
    matches = encoder_check(reference, _QUANTIZED_COSINE)
    scraps = _scraps(), reference.profile.passage_prompt, "passage"
    return lambda export: (
        matches(export) and agree(export.embed(*scraps), fine.embed(*scraps), _QUANTIZED_COSINE)
    )


def reranker_check(reference: ReferencePairModel) -> Callable[[Any], bool]:
    """Return a test of whether an export gives the original's scores."""
    question = FINGERPRINT_PAIR[0]
    both = _texts(lambda text: reference.count([(question, text)])[0], reference.profile.limit)
    short, long = ([(question, text) for text in texts] for texts in both)
    expected = np.concatenate([reference.score(short), reference.score(long)])
    return lambda export: score_alike(export.score(short + long), expected)


def token_check(reference: ReferenceTokenModel) -> Callable[[Any], bool]:
    """Return a test of whether an export gives the original's token vectors."""
    encode = reference.tokenizer.encode
    short, long = _texts(lambda text: len(encode(text)), reference.profile.limit)
    encodings = list(map(encode, short + long))
    expected = np.concatenate(reference.embed_tokens(encodings))
    return lambda export: agree(
        np.concatenate(export.embed_tokens(encodings)), expected, _TOKEN_COSINE
    )
