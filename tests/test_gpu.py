"""The GPU route, on a GPU if there is one. test_routes.py and test_keywords.py also take it."""

import os

import faiss
import numpy as np
import pytest
import torch
from conftest import HOTELS, Route, in_child, run_python
from oracle import Oracle, as_documents, embeddings
from sentence_transformers import SentenceTransformer
from topics import QUICK, topic_texts

import vecsel
from vecsel import devices
from vecsel.gpu import resident, scanners
from vecsel.search import routes
from vecsel.text import export
from vecsel.text.names import DEFAULT_MODEL

DEVICE = devices.pick_device("auto")
QUERIES = embeddings(12, 20, seed=1)


def half_precision_index(device, dimension):
    kind = faiss.ScalarQuantizer.QT_fp16
    return faiss.IndexScalarQuantizer(dimension, kind, faiss.METRIC_INNER_PRODUCT)


@pytest.fixture(params=["torch", "faiss"])
def calls(request, monkeypatch):
    """The name of the scanner of each call. With no GPU, a CPU index stands in for FAISS's."""
    Route("gpu", monkeypatch)
    if request.param == "faiss" and not faiss.get_num_gpus():
        monkeypatch.setattr(scanners.FaissScanner, "new_index", staticmethod(half_precision_index))
    monkeypatch.setattr(scanners.FaissScanner, "is_installed", lambda: request.param == "faiss")
    calls = []
    for name, kind in (("torch", scanners.TorchScanner), ("faiss", scanners.FaissScanner)):

        def best(*arguments, name=name, function=kind.best):
            calls.append(name)
            return function(*arguments)

        monkeypatch.setattr(kind, "best", best)
    yield calls
    assert request.param in calls


def filled(vectors):
    index, documents = vecsel.Index(), as_documents(vectors)
    index.add(documents)
    return index, Oracle(documents)


@pytest.mark.parametrize("weighting", ["global", "local", "none", np.arange(20.0)], ids=range(4))
def test_both_scanners_are_exact_under_every_weighting_filter_and_delete(calls, weighting):
    index, oracle = filled(embeddings(5000, 20))
    assert oracle.search_recall(index, QUERIES, weighting=weighting) == 1
    assert oracle.search_recall(index, QUERIES, weighting=weighting, distinct=True) == 1
    assert oracle.search_recall(index, QUERIES[:2], 1100, weighting=weighting) == 1
    before = len(calls)
    side = {"where": {"side": True}, "keep": lambda metadata: metadata["side"]}
    assert oracle.search_recall(index, QUERIES, weighting=weighting, **side) == 1
    for step in range(3):
        index.delete(ids := [f"d{number}" for number in range(step, 90, 3)])
        oracle.delete(ids)
        assert oracle.search_recall(index, QUERIES, weighting=weighting) == 1
    assert set(calls[before:]) == {"torch"}  # FAISS would ignore the mask


def test_a_k_past_faisss_limit_goes_to_torch(calls):
    index, oracle = filled(embeddings(9000, 20))
    index.search(QUERIES[0])
    assert oracle.search_recall(index, QUERIES[:2], 2100) == 1
    assert calls[-1] == "torch"


@pytest.mark.parametrize(
    "change",
    [
        lambda vectors: vectors * 1e12,
        lambda vectors: vectors * 1e-12,
        lambda vectors: vectors + 300,
        lambda vectors: vectors[:7].repeat(500, axis=0) + vectors * 1e-5,
        lambda vectors: np.vstack([vectors[:1] * 1e6, vectors[1:]]),
        np.zeros_like,
    ],
    ids=["huge", "tiny", "far from 0", "nearly equal", "an outlier", "zeros"],
)
def test_what_half_precision_cannot_tell_apart_is_still_ranked_as_on_the_cpu(
    calls, monkeypatch, change
):
    monkeypatch.setattr(resident, "_MOST_DEPTH", 2500)
    documents = as_documents(change(embeddings(3500, 20)))
    (index := vecsel.Index()).add(documents)
    found = list(index.search_many(QUERIES))
    monkeypatch.setattr(routes, "GPU_ROWS", 10**9)
    (index := vecsel.Index()).add(documents)
    assert found == list(index.search_many(QUERIES, recall=1.0))


@pytest.mark.parametrize("fault", ["no room", "out of memory"])
def test_an_index_too_large_for_the_card_is_searched_on_the_cpu(monkeypatch, caplog, fault):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    route = Route("gpu", monkeypatch)
    monkeypatch.setattr(scanners.FaissScanner, "is_installed", lambda: False)
    index, oracle = filled(embeddings(9000, 20))
    index.search(QUERIES[0])
    index.add(more := as_documents(embeddings(2000, 20, seed=2), "e"))
    oracle.add(more)
    if fault == "no room":
        monkeypatch.setattr(scanners, "has_room", lambda *size: False)
    else:
        monkeypatch.setattr(scanners.TorchScanner, "__init__", out_of_memory)
    route.calls.clear()
    assert oracle.search_recall(index, QUERIES) >= 0.99
    assert set(route.calls) == {"gpu", "scan"}  # the first segment stays on the card
    assert [record.levelname for record in caplog.records].count("WARNING") == 1
    caplog.clear()


def test_a_forked_child_searches_on_the_cpu(monkeypatch):
    route = Route("gpu", monkeypatch)
    index, _ = filled(embeddings(3000, 20))
    expected = index.search(QUERIES[0])
    route.calls.clear()
    found = in_child(lambda: (index.search(QUERIES[0], recall=1.0), set(route.calls)))
    assert found == (expected, {"scan"})


def test_a_gpu_writer_builds_graphs_only_when_it_optimizes(monkeypatch, path):
    Route("gpu", monkeypatch)
    monkeypatch.setattr(routes, "GRAPH_ROWS", 500)
    with vecsel.Index(path) as index:
        index.add(embeddings(600, 8))
        assert index.info()["graphs"] == 0
        index.optimize()
        assert index.info()["graphs"] == 1


@pytest.mark.parametrize("device", ["cuda:99", *["cuda"] * (DEVICE == "cpu")])
def test_a_gpu_that_is_not_there_is_a_clear_error(path, device):
    with pytest.raises(vecsel.ModelError, match='no such GPU; use device="auto"'):
        vecsel.Index(path, device=device)
    assert not path.exists()
    with pytest.raises(vecsel.ModelError, match="no such GPU"):
        vecsel.PrototypeClassifier(device=device).fit(*topic_texts(3))


def test_the_half_precision_encoder_gives_the_vectors_of_sentence_transformers(hotels):
    texts = hotels.get("aurelia").passages[:8]
    model = export._in_torch(export._ENCODER, DEFAULT_MODEL, DEVICE)
    assert next(model.model.parameters()).dtype == torch.half
    expected = SentenceTransformer(DEFAULT_MODEL, device="cpu").encode(texts)
    assert (model.embed(texts, "", "passage") * expected).sum(axis=1).min() > 0.999


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_auto_answers_and_trains_on_the_gpu():
    (index := vecsel.Index()).ingest(HOTELS, id="id")
    assert "Dogs" in index.ask("Can I bring my dog?", document="aurelia").hit.text
    classifier = vecsel.PrototypeClassifier(**QUICK).fit(*topic_texts(30))
    assert classifier.fitted().projection.is_cuda
    assert classifier.score(*topic_texts(20, seed=1)) > 0.9


def test_two_builds_of_faiss_in_one_environment_are_refused(monkeypatch):
    monkeypatch.setattr(devices.metadata, "distributions", lambda name: [name])
    with pytest.raises(vecsel.ModelError, match="pip uninstall -y faiss-cpu faiss-gpu"):
        devices.import_faiss.__wrapped__()


@pytest.mark.skipif(not devices.get_host_cpu_features().get("avx2"), reason="needs x86 with AVX2")
@pytest.mark.parametrize("chosen", [None, "Nehalem"])
def test_faiss_multiplies_with_avx_unless_the_user_chooses_its_kernels(chosen):
    code = """
        import os, threadpoolctl, vecsel.devices
        vecsel.devices.import_faiss()
        print(os.environ.get("OPENBLAS_CORETYPE"))
        for found in threadpoolctl.threadpool_info():
            if "faiss" in found["filepath"] and found["internal_api"] == "openblas":
                print(found["architecture"])
        """
    others = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    own = {"OPENBLAS_CORETYPE": chosen} if chosen else {}
    left, *kernels = run_python(code, env=others | own).split()
    if not kernels:
        pytest.skip("this FAISS brings no OpenBLAS")
    assert left == str(chosen)
    assert set(kernels) <= ({chosen} if chosen else {"Haswell", "SkylakeX"})
