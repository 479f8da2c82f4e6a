"""The calls of `Index` that other libraries build on."""

import faiss
import numpy as np
import pytest
from oracle import Oracle, as_documents, embeddings
from sentence_transformers import SentenceTransformer

import vecsel


@pytest.fixture
def filled(index):
    oracle = Oracle()
    for documents in (as_documents(embeddings(900, 6)), as_documents(embeddings(90, 6, 1), "e")):
        index.add(documents)
        oracle.add(documents)
    assert index.delete(["d3", "absent", "e2"], missing_ok=True) == 2
    oracle.delete(["d3", "e2"])
    return index, oracle


@pytest.mark.parametrize("weighting", [None, "none", "local", np.arange(6.0)], ids=range(4))
def test_to_faiss_has_the_weights_folded_in(filled, weighting):
    index, oracle = filled
    flat, ids = index.to_faiss(weighting)
    keys, rows = oracle.weighted(weighting)
    assert ids == keys
    flat = faiss.deserialize_index(faiss.serialize_index(flat))
    np.testing.assert_allclose(flat.reconstruct_n(), rows, atol=1e-6)
    (scores,), (places,) = flat.search(query := embeddings(1, 6, seed=2), 5)
    hits = index.search(query, 5, weighting=weighting, recall=1.0)
    assert [ids[place] for place in places] == [(hit.document_id, hit.passage) for hit in hits]
    assert scores == pytest.approx([hit.score for hit in hits], abs=1e-5)


def test_ids_counts_and_vectors_follow_the_filter(filled):
    index, oracle = filled
    keys, rows = oracle.weighted("none", keep=lambda metadata: metadata["n"] < 5)
    assert index.passage_ids({"n": {"$lt": 5}}) == keys
    assert index.ids({"n": {"$lt": 5}}) == list(dict.fromkeys(id for id, _ in keys))
    assert [index.count_passages(id) for id in ("d1", "d3")] == [len(oracle.vectors("d1")), 0]
    results = index.search_many(np.ones((1, 6)), 1000, where={"n": {"$lt": 5}})
    places = [keys.index((hit.document_id, hit.passage)) for hit in results[0]]
    assert (results.vectors(0) == rows[places]).all()


def test_a_texts_own_vector_takes_the_place_of_the_model(hotels):
    question = "Can I bring my dog?"
    (vector,), bare = hotels.encode([question]), vecsel.Index()
    assert vector @ SentenceTransformer(hotels.info()["model"]).encode(question) > 0.999
    bare.add(map(hotels.get, hotels))
    assert bare.search(question, vector=vector) == hotels.search(question)
    assert bare.search_many([question], vectors=[vector])[0] == hotels.search(question)
    assert bare.ask(question, vector=vector) == hotels.ask(question)
    for call, message in (
        (lambda: bare.search(vector, vector=vector), "only one of them"),
        (lambda: bare.search_many([question] * 2, vectors=[vector]), "1 vectors for 2 queries"),
        (lambda: vecsel.Index().to_faiss(), "empty"),
    ):
        with pytest.raises(vecsel.InputError, match=message):
            call()
