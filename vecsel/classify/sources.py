"""Where word vectors come from: a pretrained model, the training texts, or a file."""

import importlib.util
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vecsel.classify.words import TableWords, TokenWords, WordVectors, fold
from vecsel.errors import InputError, InputTypeError, ModelError, NotFoundError
from vecsel.progress import Progress, run_with_clock
from vecsel.store.database import storage_errors
from vecsel.text.names import DEFAULT_MODEL, MULTILINGUAL_MODEL, model_name
from vecsel.text.terms import WORD_OR_MARK

_ENGLISH = 0.55  # the least share of longer words that the English model has whole
_ENOUGH_CHARACTERS = 1_000_000  # for vectors trained on the texts alone
_SEEN_WORDS = 15_000_000  # word2vec passes over the texts until it has seen about this many
_COMMON_WORDS = 100_000  # of a file, kept besides those of the training texts
_FILE_SUFFIXES = (".txt", ".vec", ".bin", ".gz", ".bz2")
_NO_GENSIM = (
    "gensim is not installed; run scripts/install-gensim from vecsel's source, which needs a C++ "
    "compiler, or take conda-forge's gensim"
)


def _has_gensim() -> bool:
    return importlib.util.find_spec("gensim") is not None


def _words(text: str) -> list[str]:
    return list(WORD_OR_MARK.findall(fold(text)))


def _word2vec(kind: str, texts: Sequence[str], seed: int) -> TableWords:
    if not _has_gensim():
        raise ModelError(f"cannot train {kind} word vectors: {_NO_GENSIM}")
    from gensim.models.callbacks import CallbackAny2Vec
    from gensim.models.word2vec import LineSentence, Word2Vec

    with storage_errors(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        total = 0
        for words in map(_words, texts):
            file.write(" ".join(words).encode() + b"\n")
            total += len(words)
        epochs = min(max(_SEEN_WORDS // total, 3), 50)
        with Progress("training word vectors", epochs, "passes") as bar:

            class Counter(CallbackAny2Vec):
                def on_epoch_end(self, model: Any) -> None:
                    bar.update()

            table = Word2Vec(
                LineSentence(file),
                vector_size=96,
                sg=kind == "skipgram",
                min_count=2 if total > 100_000 else 1,
                max_final_vocab=300_000,
                epochs=epochs,
                seed=seed,
                workers=1,  # with more, the result would differ from run to run
                callbacks=[Counter()],
            ).wv
    return TableWords(kind, table.index_to_key, table.vectors.astype(np.float16))


def _read_file(path: Path, texts: Sequence[str]) -> TableWords:
    if not path.is_file():
        raise NotFoundError(f"there is no file of word vectors at {path}")
    if not _has_gensim():
        raise ModelError(f"cannot read the word vectors in {path}: {_NO_GENSIM}")
    from gensim import utils
    from gensim.models import KeyedVectors

    try:
        with utils.open(str(path), "rb") as file:
            header = file.readline(100).split()
        counted = len(header) == 2 and all(map(bytes.isdigit, header))  # GloVe has no such line
        table = run_with_clock(
            f"reading {path.name}",
            lambda: KeyedVectors.load_word2vec_format(
                str(path), binary=".bin" in path.name.lower(), no_header=not counted
            ),
        )
    except (ValueError, TypeError, EOFError, OSError, MemoryError) as error:
        raise InputError(
            f"cannot read {path} as word vectors: {str(error)[:200]} (expected GloVe's or "
            "word2vec's text, or word2vec's binary format under a name with .bin)"
        ) from error
    used = {word for text in texts for word in _words(text)}
    rows = {
        word: row
        for word, row in table.key_to_index.items()
        if row < _COMMON_WORDS or fold(word) in used
    }
    vectors = table.vectors[list(rows.values())]
    if not vectors.size or not 0 < (largest := np.abs(vectors).max()) < np.inf:
        raise InputError(f"{path} has a value that is NaN or infinite, or has only zeros")
    return TableWords(path.name, list(rows), (vectors / largest).astype(np.float16))


def _choose(texts: Sequence[str], device: str) -> str:
    sample = [text[:1000] for text in texts[:: len(texts) // 300 + 1]]
    words = [word for text in sample for word in _words(text) if word.isalpha()]
    telling = [word for word in words if len(word) > 3 or not word.isascii()]
    english = TokenWords(DEFAULT_MODEL, device)
    if sum(word.isascii() and english.has_token(word) for word in telling) >= _ENGLISH * len(
        telling
    ):
        return DEFAULT_MODEL
    if sum(map(len, texts)) >= _ENOUGH_CHARACTERS:
        if _has_gensim():
            return "cbow"
        logging.getLogger("vecsel").warning(
            "using %s, though word vectors trained on these texts may do better: %s",
            MULTILINGUAL_MODEL,
            _NO_GENSIM,
        )
    return MULTILINGUAL_MODEL


def word_vectors(choice: object, texts: Sequence[str], seed: int, device: str) -> WordVectors:
    """At least one text must have a word."""
    if not isinstance(choice, str | os.PathLike) or not os.fspath(choice):
        raise InputTypeError(
            f'got word_vectors={choice!r}, expected "auto", "sbert", "cbow", "skipgram", '
            "a sentence-transformers name or folder, or a file"
        )
    if choice == "auto":
        choice = _choose(texts, device)
    if choice in ("cbow", "skipgram"):
        return _word2vec(str(choice), texts, seed)
    path = Path(choice).expanduser()
    if choice != "sbert" and (path.is_file() or path.suffix.lower() in _FILE_SUFFIXES):
        return _read_file(path.absolute(), texts)
    return TokenWords(str(model_name(DEFAULT_MODEL if choice == "sbert" else choice)), device)
