"""Where the classifier's word vectors come from."""

import gzip
import sys

import numpy as np
import pytest
from gensim.models import KeyedVectors
from sentence_transformers import SentenceTransformer
from topics import QUICK, requests, topic_texts

import vecsel
from vecsel.classify import sources
from vecsel.classify.sources import word_vectors
from vecsel.classify.words import TokenWords
from vecsel.text.compiled import CompiledTokenModel
from vecsel.text.export import load_token_model
from vecsel.text.names import DEFAULT_MODEL, MULTILINGUAL_MODEL
from vecsel.text.reference import ReferenceTokenModel, agree

TURKISH = "Başbakan bugün mecliste uzun bir konuşma yaptı ve muhalefet sıralarından tepki gördü."


@pytest.mark.parametrize("name", [DEFAULT_MODEL, MULTILINGUAL_MODEL])
def test_a_word_is_the_mean_of_its_sbert_tokens(name):
    text, original = "Ünïcode: hyperparameters don't sleep", SentenceTransformer(name, device="cpu")
    tokens = original.encode(text, output_value="token_embeddings").numpy()
    offsets = original.tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    ((spans, vectors),) = TokenWords(name, "cpu").read([text])
    assert [text[start:end] for start, end in spans] == [
        "Ünïcode",
        ":",
        "hyperparameters",
        "don",
        "'",
        "t",
        "sleep",
    ]
    expected = [
        tokens[[low < end and high > start for low, high in offsets]].mean(0)
        for start, end in spans
    ]
    assert agree(vectors, expected, 0.995)
    assert isinstance(load_token_model(name, "cpu"), CompiledTokenModel)


def test_a_model_that_is_not_exported_gives_the_same_tokens():
    compiled = load_token_model(DEFAULT_MODEL, "cpu")
    reference = ReferenceTokenModel(DEFAULT_MODEL, "cpu")
    encodings = compiled.tokenizer.encode_batch(requests("new")[0])
    assert agree(
        *(np.concatenate(one.embed_tokens(encodings)) for one in (compiled, reference)), 0.995
    )


def test_every_window_of_a_long_text_is_read():
    filler, words = "the road goes on " * 254, TokenWords(DEFAULT_MODEL, "cpu")
    long, alone, blank = words.read([filler + "volcano erupts", "volcano erupts", "\u200b"])
    assert len(long.spans) == 4 * 254 + 2
    assert agree(long.vectors[-2:], alone.vectors, 0.999)  # they start the fifth window
    assert blank.vectors.shape == (0, 384)


def test_a_changed_model_is_refused():
    with pytest.raises(vecsel.ModelError, match="no longer gives"):
        TokenWords(DEFAULT_MODEL, "cpu", [1.0] * 384).read(["dog"])


@pytest.mark.parametrize("kind", ["cbow", "skipgram"])
def test_trained_vectors_put_a_topics_words_together(kind):
    words = word_vectors(kind, topic_texts(200)[0], 0, "cpu")
    ((_, vectors),) = words.read(["COW barn xylophone judge"])
    cow, barn, judge = vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
    assert cow @ barn > cow @ judge + 0.1


@pytest.mark.parametrize("name", ["glove.txt", "glove.txt.gz", "word2vec.vec", "word2vec.bin"])
def test_files_of_word_vectors_are_read(name, tmp_path):
    table, file = KeyedVectors(3), tmp_path / name
    table.add_vectors(["apple", "Apple", "İzmir", "ırmak"], np.arange(12).reshape(4, 3) * 1e5)
    table.save_word2vec_format(str(file), binary="bin" in name, write_header="glove" not in name)
    if name.endswith("gz"):
        assert gzip.decompress(file.read_bytes()).startswith(b"apple 0.0")
    ((spans, vectors),) = word_vectors(file, ["apple"], 0, "cpu").read(
        ["Apple APPLE pear izmir IRMAK"]
    )
    assert spans[:, 0].tolist() == [0, 6, 17, 23]
    np.testing.assert_allclose(vectors, table.vectors[[1, 0, 2, 3]] / 11e5, atol=1e-3)


def test_a_model_keeps_the_vectors_of_its_file(tmp_path):
    texts, labels = topic_texts(20)
    vocabulary, file = sorted({word for text in texts for word in text.split()}), tmp_path / "v.txt"
    rows = np.random.default_rng(0).normal(size=(len(vocabulary), 16))
    file.write_text(
        "".join(
            f"{word} {' '.join(map(str, row))}\n"
            for word, row in zip(vocabulary, rows, strict=True)
        )
    )
    options = QUICK | {"word_vectors": file, "lexical": False, "steps": 200}
    vecsel.PrototypeClassifier(**options).fit(texts, labels).save(tmp_path / "model")
    with pytest.raises(vecsel.InputError, match="fewer than 2 of the classes"):
        vecsel.PrototypeClassifier(**options).fit(["xx", "yy"], [0, 1])
    file.unlink()
    assert vecsel.PrototypeClassifier.load(tmp_path / "model").score(*topic_texts(20, 1)) > 0.9


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"not vectors at all\n",
        b"a 1 2\nb 1 2 3\n",
        b"a 1 nan\n",
        b"5 3\na 1 2 3\n",
        b"\xff\xfe",
    ],
)
def test_a_bad_file_is_named(content, tmp_path):
    (file := tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(vecsel.InputError, match=r"bad\.txt"):
        word_vectors(file, ["a"], 0, "cpu")
    with pytest.raises(vecsel.NotFoundError, match=r"absent\.txt"):
        word_vectors("absent.txt", ["a"], 0, "cpu")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (requests("requests")[0], DEFAULT_MODEL),
        (["red cotton shirt, size XL", "usb cable 2m", "garden chair"], DEFAULT_MODEL),
        ([TURKISH], MULTILINGUAL_MODEL),
        (
            ["Le gouvernement a présenté hier son projet de réforme des retraites."],
            MULTILINGUAL_MODEL,
        ),
        (["早餐七点开始。"], MULTILINGUAL_MODEL),
        ([TURKISH * 100] * 150, "cbow"),
    ],
)
def test_the_default_follows_the_language_and_the_amount_of_text(texts, expected):
    assert sources._choose(texts, "cpu") == expected


def test_without_gensim_the_default_still_works_and_what_needs_it_says_so(
    monkeypatch, caplog, tmp_path
):
    monkeypatch.setitem(sys.modules, "gensim", None)
    assert sources._choose([TURKISH * 100] * 150, "cpu") == MULTILINGUAL_MODEL
    assert "install-gensim" in caplog.text
    caplog.clear()
    (file := tmp_path / "glove.txt").write_text("a 1 2\n")
    for choice in ("cbow", "skipgram", file):
        with pytest.raises(vecsel.ModelError, match="install-gensim"):
            word_vectors(choice, ["a"], 0, "cpu")
