"""The eight-bit encoder, against sentence-transformers. It is right on any processor, if slow."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from conftest import HOTELS
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer, BertConfig, BertModel

from vecsel.text import export
from vecsel.text.compiled import CompiledModel
from vecsel.text.quantized import QuantizedModel, bytes_are_fastest

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = " ".join(pq.read_table(HOTELS)["text"].to_pylist()).split()


def phrases(count, longest):
    random = np.random.default_rng(0)
    sizes = np.geomspace(1, longest, count).astype(int)
    starts = random.integers(len(WORDS) - longest, size=count)
    return [" ".join(WORDS[at : at + size]) for at, size in zip(starts, sizes, strict=True)]


def assert_close(ours, theirs):
    lengths = np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1)
    assert ((ours * theirs).sum(axis=1) / lengths[0] / lengths[1]).min() >= 0.999
    np.testing.assert_allclose(*lengths, rtol=0.01)


@pytest.fixture
def small_bert(tmp_path, monkeypatch):
    """Saves a model with no normalisation, and returns it and its folder."""
    monkeypatch.setenv("VECSEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(export, "bytes_are_fastest", lambda: True)

    def save(pooling="mean", **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8}
        config = BertConfig(**sizes, intermediate_size=192, initializer_range=0.08, **settings)
        BertModel(config).save_pretrained(parts := tmp_path / "parts")
        AutoTokenizer.from_pretrained(MINILM).save_pretrained(parts)
        layers = [
            modules.Transformer(str(parts), max_seq_length=512),
            modules.Pooling(128, pooling),
        ]
        model = SentenceTransformer(modules=layers, device="cpu", similarity_fn_name="dot")
        model.save(folder := str(tmp_path / "model"), create_model_card=False)
        return model, folder

    return save


def test_a_small_bert_matches_at_any_length_whatever_its_batch(small_bert, tmp_path):
    (model, folder), texts = small_bert(), [*phrases(60, 300), "the " * 510]
    ours = export.load_model(folder, "cpu")
    assert isinstance(ours, QuantizedModel)
    vectors = ours.embed(texts, "", "passage")
    assert_close(vectors, model.encode(texts))
    alone = np.concatenate([ours.embed([text], "", "passage") for text in texts])
    np.testing.assert_array_equal(alone, vectors)

    (file,) = tmp_path.glob("cache/models/*/model.bin")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.unlink()
    file.write_bytes(data)
    assert export.load_model(folder, "cpu").intact()


@pytest.mark.parametrize("change", [{"pooling": "cls"}, {"hidden_act": "relu"}])
def test_another_build_is_left_to_openvino(small_bert, change):
    model, folder = small_bert(**change)
    ours, texts = export.load_model(folder, "cpu"), phrases(10, 30)
    assert isinstance(ours, CompiledModel)
    assert_close(ours.embed(texts, "", "passage"), model.encode(texts))


@pytest.mark.skipif(not bytes_are_fastest(), reason="this processor runs it on OpenVINO")
def test_the_default_model_matches_on_phrases_of_every_length():
    texts, ours = phrases(300, 100), export.load_model(MINILM, "cpu")
    assert isinstance(ours, QuantizedModel)
    assert_close(ours.embed(texts, "", "query"), SentenceTransformer(MINILM).encode(texts))
