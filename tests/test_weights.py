import numpy as np
import pytest
from oracle import Oracle, as_documents, embeddings

import vecsel
from vecsel import Document


def test_weights_of_a_worked_example(index):
    index.add(
        [
            Document("a", vectors=[[0, 0, 1], [2, 1, 1]]),
            Document("b", vectors=[[4, 0, 1], [6, 1, 1]]),
        ]
    )
    assert index.weights().tolist() == pytest.approx([1, 0.05, 0])  # variances 5, 1/4 and 0
    assert index.weights("a").tolist() == pytest.approx([1, 0.25, 0])
    # u = 2 * (1, 1/4, 0) + 30 * (5, 1/4, 0) = (152, 8, 0), scaled to the mean of g, 0.35.
    best = index.search([1, 1, 1], 1, weighting="local")[0]
    assert best.score == pytest.approx((152 * 6 + 8 * 1) / (160 / 3) * 0.35)


@pytest.mark.parametrize("weighting", [None, "none", "global", "local", np.arange(100.0)])
def test_search_in_one_document_matches_numpy(index, weighting):
    documents = as_documents(7 * embeddings(400, 100))
    index.add(documents)
    oracle, queries = Oracle(documents), embeddings(5, 100, seed=1)
    for document in documents[:12]:
        np.testing.assert_allclose(
            index.weights(document.id), oracle.weights(document.id), rtol=1e-6
        )
        for distinct in (False, True):
            assert (
                oracle.search_recall(
                    index, queries, document=document.id, weighting=weighting, distinct=distinct
                )
                == 1
            )


def test_default_weighting_begins_at_a_hundred_passages(index):
    vectors = embeddings(100, 8)
    index.add(vectors[:99])
    assert index.search(vectors[0]) == index.search(vectors[0], weighting="none")
    index.add(vectors[99:])
    assert index.search(vectors[0]) == index.search(vectors[0], weighting="global")
    assert index.search(vectors[0]) != index.search(vectors[0], weighting="none")


def test_weights_are_ones_where_nothing_varies(index):
    same = np.tile(embeddings(1, 8), (7, 1))
    index.add([Document("same", vectors=same), Document("one", vectors=same[:1])])
    index.add(Document("other", vectors=embeddings(50, 8, seed=1)))
    assert index.weights("same").tolist() == index.weights("one").tolist() == [1] * 8
    index.delete("other")
    assert index.weights().tolist() == [1] * 8
    assert index.search(same[0], weighting="local") == index.search(same[0], weighting="none")


def test_weights_recover_when_a_huge_vector_is_deleted(index):
    documents = as_documents(embeddings(300, 8))
    index.add(documents)
    index.add(Document("huge", vectors=np.full((1, 8), 1e12)))
    index.delete("huge")
    np.testing.assert_allclose(index.weights(), Oracle(documents).weights(), rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_random_writes_keep_the_index_equal_to_a_plain_model(path, seed):
    random, oracle, index = np.random.default_rng(seed), Oracle(), vecsel.Index(path)
    for step in range(120):
        action = random.choice(["add", "delete", "reopen", "optimize"], p=[0.6, 0.27, 0.1, 0.03])
        if action == "add":
            size = random.choice([1, 3, 3000], p=[0.5, 0.45, 0.05])
            document = Document(
                str(random.integers(25)), vectors=embeddings(size, 24, seed=step) + 10
            )
            index.add(document)
            oracle.add([document])
        elif action == "delete" and oracle.documents:
            ids = [random.choice(list(oracle.documents))]
            index.delete(ids)
            oracle.delete(ids)
        elif action == "reopen":
            index.close()
            index = vecsel.Index(path)
        elif action == "optimize":
            index.optimize()
        assert len(index) == len(oracle.documents)
        if oracle.documents:
            np.testing.assert_allclose(index.weights(), oracle.weights(), atol=1e-6)
            weighting = ["none", "global", "local"][step % 3]
            assert (
                oracle.search_recall(index, embeddings(2, 24), weighting=weighting, recall=1.0) == 1
            )
