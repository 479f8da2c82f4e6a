"""The integer encoder, against sentence-transformers. It is right on any processor, if slow."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from conftest import HOTELS
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoConfig, AutoModel, AutoTokenizer

import vecsel
from vecsel.text import export
from vecsel.text.compiled import CompiledModel
from vecsel.text.quantized import QuantizedModel, fastest_bits

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOKENIZERS = {"bert": MINILM, "mpnet": "sentence-transformers/all-mpnet-base-v2"}
WORDS = " ".join(pq.read_table(HOTELS)["text"].to_pylist()).split()
FOREIGN = [  # for an English model, whose rounding is fitted to mostly English text
    "회의는 다음 주 화요일로 연기되었으며 참석자들에게는 따로 연락을 드릴 예정입니다.",
    "새로운 기능을 추가하기 전에 기존의 코드를 충분히 읽고 이해하는 것이 중요합니다.",
    "駅の近くに新しい図書館ができたので、週末はそこで勉強しています。",
    "Öğrencilerin çoğu, sınavın beklediklerinden çok daha karmaşık olduğunu düşünüyordu.",
    "Вечером пошёл сильный снег, и движение на дорогах почти остановилось.",
]
RUNS = [
    lead + mark * count
    for lead in ("", "Sign your name and write the date here: ")
    for mark in ("\\", "/", "!", "?", "_", "/*", "no ")
    for count in (14, 28, 100)
]


def phrases(count, longest):
    random = np.random.default_rng(0)
    sizes = np.geomspace(1, longest, count).astype(int)
    starts = random.integers(len(WORDS) - longest, size=count)
    return [" ".join(WORDS[at : at + size]) for at, size in zip(starts, sizes, strict=True)]


def assert_close(ours, theirs, cosine=0.999):
    lengths = np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1)
    assert ((ours * theirs).sum(axis=1) / lengths[0] / lengths[1]).min() >= cosine
    np.testing.assert_allclose(*lengths, rtol=0.01)


@pytest.fixture
def small_model(tmp_path, monkeypatch):
    """Saves a model with no normalisation, and returns it and its folder."""
    monkeypatch.setenv("VECSEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(export, "fastest_bits", lambda: (8, 16))

    def save(kind="bert", pooling="mean", **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8}
        sizes |= {"intermediate_size": 192, "max_position_embeddings": 512 + 2 * (kind == "mpnet")}
        config = AutoConfig.for_model(kind, **sizes | settings, initializer_range=0.08)
        AutoModel.from_config(config).save_pretrained(parts := tmp_path / "parts")
        AutoTokenizer.from_pretrained(TOKENIZERS[kind]).save_pretrained(parts)
        layers = [
            modules.Transformer(str(parts), max_seq_length=512),
            modules.Pooling(128, pooling),
        ]
        model = SentenceTransformer(modules=layers, device="cpu", similarity_fn_name="dot")
        model.save(folder := str(tmp_path / "model"), create_model_card=False)
        return model, folder

    return save


@pytest.mark.parametrize(
    ("kind", "pooling", "layers", "wide"),
    [
        ("bert", "mean", 2, 0),
        ("bert", "cls", 2, 2),
        ("bert", "mean", 9, 1),
        ("mpnet", "mean", 2, 1),
        ("mpnet", "mean", 2, 2),
        ("mpnet", "cls", 2, 2),
    ],
)
def test_a_small_model_matches_at_any_length_whatever_its_batch(
    small_model, monkeypatch, kind, pooling, layers, wide
):
    """`wide` layers run in sixteen bits, and the others in eight."""
    model, folder = small_model(kind, pooling, num_hidden_layers=layers)
    bits = 8 if wide < layers else 16
    if bits == 16 and pooling == "mean":
        monkeypatch.setattr(export, "fastest_bits", lambda: (16,))
    texts = [*phrases(60, 300), "the " * 510, "a <pad> or a [PAD] takes <pad><pad> no place"]
    ours = export.load_model(folder, "cpu")
    assert ours.bits == bits
    coarse = [layers - wide] * 3 + [layers - max(wide, 1)]  # never the first layer's last matrix
    assert [len(linear.fours) for linear in ours._network.linears] == coarse
    vectors, expected = ours.embed(texts, "", "passage"), model.encode(texts)
    assert_close(vectors, expected, 0.999 if bits == 8 else 0.999995)
    few = np.array(ours.count(texts)) <= 10  # a single word can magnify the rounding to eight bits
    assert_close(vectors[few], expected[few], 0.999995)
    alone = np.concatenate([ours.embed([text], "", "passage") for text in texts])
    np.testing.assert_array_equal(alone, vectors)


def test_a_text_that_was_counted_is_not_tokenized_again(small_model, monkeypatch):
    ours, texts = export.load_model(small_model(pooling="cls")[1], "cpu"), phrases(40, 40)
    expected, tokenize, seen = ours.embed(texts, "", "query"), ours._tokenize, []
    monkeypatch.setattr(ours, "_tokenize", lambda some: seen.extend(some) or tokenize(some))
    ours.count(texts[::-3])
    np.testing.assert_array_equal(ours.embed(texts, "", "query"), expected)
    assert sorted(seen) == sorted(texts)


def test_threads_that_encode_at_once_get_the_same_vectors(small_model):
    ours, texts = export.load_model(small_model(pooling="cls")[1], "cpu"), phrases(400, 40)
    with ThreadPoolExecutor(3) as pool:
        alone = list(pool.map(lambda text: ours.embed([text], "", "query"), texts))
    np.testing.assert_array_equal(np.concatenate(alone), ours.embed(texts, "", "query"))


def test_a_damaged_export_is_made_again(small_model, tmp_path):
    export.load_model(folder := small_model(pooling="cls")[1], "cpu")
    (file,) = tmp_path.glob("cache/models/*/model.bin")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.unlink()
    file.write_bytes(data)
    assert export.load_model(folder, "cpu").intact()


def test_sixteen_bits_take_over_where_eight_miss_the_probes(small_model, monkeypatch):
    def embed(self, texts, *arguments, right=QuantizedModel.embed):
        """Only one of the hundreds of scraps comes out wrong."""
        vectors = right(self, texts, *arguments)
        vectors[300:301] *= -1 if self.bits == 8 else 1
        return vectors

    monkeypatch.setattr(QuantizedModel, "embed", embed)
    (model, folder), texts = small_model(), phrases(20, 100)
    assert_close(
        export.load_model(folder, "cpu").embed(texts, "", "query"), model.encode(texts), 0.999995
    )


@pytest.mark.parametrize("change", [{"pooling": "max"}, {"hidden_act": "relu"}])
def test_another_build_is_left_to_openvino(small_model, change):
    model, folder = small_model(**change)
    ours, texts = export.load_model(folder, "cpu"), phrases(10, 30)
    assert isinstance(ours, CompiledModel)
    assert_close(ours.embed(texts, "", "passage"), model.encode(texts))


@pytest.mark.skipif(not fastest_bits(), reason="this processor runs it on OpenVINO")
def test_a_text_over_the_limit_changes_no_other_vector():
    index, texts = vecsel.Index(), phrases(8, 30)
    together = index.encode(["The pool is open. " * 100, *texts])[1:]
    np.testing.assert_array_equal(together, index.encode(texts))


@pytest.mark.skipif(not fastest_bits(), reason="this processor runs it on OpenVINO")
def test_the_default_model_matches_on_any_length_or_script_and_on_repeats():
    texts, ours = phrases(300, 100) + FOREIGN + RUNS, export.load_model(MINILM, "cpu")
    assert isinstance(ours, QuantizedModel)
    assert_close(ours.embed(texts, "", "query"), SentenceTransformer(MINILM).encode(texts))
