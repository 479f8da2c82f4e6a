import numpy as np
import pytest
from matplotlib.image import imread
from oracle import Oracle, as_documents, embeddings

import vecsel
from vecsel import Document


@pytest.mark.parametrize("scoped", [False, True])
def test_views_are_the_searches_and_shifts_follow_the_weights(scoped):
    documents = as_documents(embeddings(400, 16))
    index, oracle = vecsel.Index(), Oracle(documents)
    index.add(documents[:-3])
    index.add(documents[-3:])
    id = max(documents, key=lambda document: len(document.vectors)).id if scoped else None
    agreements = set()
    for query in embeddings(40, 16, seed=1):
        explanation = index.explain(query, 3, document=id)
        bests = {
            (view.hits[0].document_id, view.hits[0].passage) for view in explanation.views.values()
        }
        assert explanation.agree == (len(bests) == 1)
        agreements.add(explanation.agree)
        assert explanation.views["none"].dimensions == []
        keys, plain = oracle.weighted("none", id)
        for name in ("local", "global"):
            view = explanation.views[name]
            assert view.hits == index.search(query, 3, document=id, weighting=name)
            weights = oracle.weights(id if name == "local" else None)
            weighted = oracle.weighted(name, id)[1]
            best, rival = (
                keys.index((hit.document_id, hit.passage)) for hit in (view.hits[0], view.rival)
            )
            scores, unweighted = weighted @ query, np.argmax(plain @ query)
            assert rival == (np.argsort(-scores)[1] if best == unweighted else unweighted)
            assert view.rival.score == pytest.approx(scores[rival], abs=1e-5)
            extra = query * (weighted / weights.mean() - plain)
            shifts = extra[best] - extra[rival]
            largest = np.argsort(-np.abs(shifts))[:5]
            assert [one.dimension for one in view.dimensions] == largest.tolist()
            np.testing.assert_allclose(
                [one.shift for one in view.dimensions], shifts[largest], atol=1e-5
            )
            behind = (np.sort(scores)[-100:] - scores.max()) / (
                weights @ oracle.vectors().var(axis=0)
            )
            assert view.crowding == pytest.approx(np.exp(behind / 0.1).sum(), rel=1e-3)
    assert agreements == {False, True}


def test_crowding_counts_the_passages_that_tie():
    index = vecsel.Index()
    index.add(np.eye(8)[[0, 1, 1, 1, 2, 3, 4, 5]])
    assert index.explain(np.eye(8)[0]).crowding == pytest.approx(1, abs=0.01)
    assert index.explain(np.eye(8)[1]).crowding == pytest.approx(3, abs=0.01)


def test_the_picture_shows_the_query_and_the_best_passage_in_three_panels(hotels, tmp_path):
    hotels.explain("Is parking $5 or $\\frac{?", document="aurelia").plot(tmp_path / "a.png")
    pixels = imread(tmp_path / "a.png")[:560, :, :3]
    for panel in np.array_split(pixels, 3, axis=1):
        for colour in ((0.839, 0.153, 0.157), (0.173, 0.627, 0.173)):
            assert (np.abs(panel - colour).max(axis=2) < 0.01).sum() > 30


def test_a_single_passage_is_drawn_and_its_text_stays_text(tmp_path):
    index = vecsel.Index()
    index.add(Document("a", "<script>--></script>\x00 早餐", vectors=[[1.0]]))
    explanation = index.explain([1.0])
    assert (explanation.crowding, explanation.views["local"].rival) == (1, None)
    explanation.plot(tmp_path / "a.svg")
    assert "<script>" not in (tmp_path / "a.svg").read_text()
    with pytest.raises(vecsel.InputError, match="ending in"):
        explanation.plot(tmp_path / "a.docx")
    with pytest.raises(vecsel.StorageError):
        explanation.plot(tmp_path / "absent" / "a.png")
    with pytest.raises(vecsel.InputError, match="nothing to draw"):
        index.explain([1.0], where={"city": "Rome"}).plot(tmp_path / "b.png")
    assert [path.name for path in tmp_path.iterdir()] == ["a.svg"]
