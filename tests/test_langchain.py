import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.indexing import InMemoryRecordManager
from langchain_core.indexing import index as synchronize
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests.integration_tests import VectorStoreIntegrationTests

import vecsel
from vecsel.integrations.langchain import VecselVectorStore


class TestWithAnEmbedding(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, path):
        return VecselVectorStore(self.get_embeddings(), index=path)


class TestWithOurEncoder(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self):
        return VecselVectorStore()


class Unit(DeterministicFakeEmbedding):
    def _get_embedding(self, seed):
        vector = np.array(super()._get_embedding(seed))
        return list(vector / np.linalg.norm(vector))


TEXTS = [f"text {number}" for number in range(150)]
PLAIN = {"mode": "dense", "weighting": "none"}


@pytest.fixture(scope="module")
def stores():
    documents = [Document(text, id=text, metadata={"n": n}) for n, text in enumerate(TEXTS)]
    kinds = VecselVectorStore, InMemoryVectorStore
    return [kind.from_documents(documents, Unit(size=6)) for kind in kinds]


def test_filters_and_relevance_match_langchains_own_store(stores):
    ours, theirs = stores
    expected = theirs.similarity_search_with_score(
        "a", 9, filter=lambda one: one.metadata["n"] > 40
    )
    options = {"k": 9, "filter": {"n": {"$gt": 40}}, **PLAIN}
    for search in (ours.similarity_search_with_score, ours.similarity_search_with_relevance_scores):
        documents, scores = zip(*search("a", **options), strict=True)
        assert list(documents) == [document for document, _ in expected]
        assert scores == pytest.approx([score for _, score in expected], abs=1e-5)
    options["score_threshold"] = expected[3][1] - 1e-4
    retriever = ours.as_retriever(search_type="similarity_score_threshold", search_kwargs=options)
    assert retriever.invoke("a") == list(documents[:4])


def test_maximal_marginal_relevance_matches_langchains_own_store(stores):
    ours, theirs = stores
    expected = theirs.max_marginal_relevance_search("a", lambda_mult=0.3)
    assert expected != theirs.similarity_search("a")
    options = {"lambda_mult": 0.3, **PLAIN}
    assert ours.as_retriever(search_type="mmr", search_kwargs=options).invoke("a") == expected
    vector = ours.embeddings.embed_query("a")
    assert ours.max_marginal_relevance_search_by_vector(vector, **options) == expected
    assert ours.max_marginal_relevance_search("a", filter={"n": -1}) == []


def test_search_is_hybrid_with_any_embedding(stores):
    hybrid, dense = (
        [found.id for found in stores[0].similarity_search("77", 150, mode=mode)]
        for mode in (None, "dense")
    )
    assert hybrid.index("text 77") < dense.index("text 77")
    assert [found.id for found in stores[0].similarity_search("77", mode="keyword")] == ["text 77"]


def test_an_existing_index_gives_its_own_hits(hotels):
    options = {"k": 3, "document": "aurelia", "weighting": "local"}
    found = VecselVectorStore(index=hotels).as_retriever(search_kwargs=options).invoke("Dogs?")
    assert [(one.id, one.page_content, one.metadata["start"]) for one in found] == [
        (f"aurelia#{hit.passage}", hit.text, hit.start) for hit in hotels.search("Dogs?", **options)
    ]


@pytest.mark.parametrize("embedding", [None, Unit(size=6)])
def test_texts_may_be_split_blank_or_repeated(embedding):
    store = VecselVectorStore(embedding, split="sentence")
    texts = ["old", "Cats purr. Dogs bark.", " "]
    assert store.add_texts(texts, [{}, {"n": 1}, {}], ids=["a", "a", "b"]) == ["a", "a", "b"]
    assert store.similarity_search("Dogs bark.", 1)[0].id == "a#1"
    assert [found.page_content for found in store.get_by_ids("ab")] == texts[1:]
    store.delete(filter={"n": 1})
    assert list(store.index) == ["b"]
    for call in (store.delete, lambda: store.add_texts(["a"], ids=["a", "b"])):
        with pytest.raises(vecsel.InputError):
            call()


def test_langchains_indexing_api_keeps_the_store_in_step():
    store, manager = VecselVectorStore(Unit(size=6)), InMemoryRecordManager("test")
    for texts in ("abc", "bcd"):
        synchronize(map(Document, texts), manager, store, cleanup="full", key_encoder="sha256")
    assert sorted(found.page_content for found in store.similarity_search("a", 9)) == list("bcd")


async def test_a_threshold_works_without_blocking(stores):
    options = {
        "search_type": "similarity_score_threshold",
        "search_kwargs": {"score_threshold": 0.9},
    }
    retriever = stores[0].as_retriever(**options)
    assert await retriever.ainvoke("text 3") == retriever.invoke("text 3") != []


def test_what_would_go_wrong_unseen_is_refused(hotels):
    store = VecselVectorStore(index=hotels)
    for call, message in (
        (lambda: VecselVectorStore(Unit(size=384), index=hotels), "gives other vectors"),
        (lambda: store.delete(["aurelia#0"]), "only whole documents"),
        (lambda: store.similarity_search("a", score_threshold=0.5), "needs search_type"),
        (lambda: store.similarity_search("a", where={}), "option 'where'"),
        (lambda: store.similarity_search("a", filter=bool), "a function cannot"),
    ):
        with pytest.raises(vecsel.VecselError, match=message):
            call()

    class Same(Unit):
        def embed_documents(self, texts):
            return hotels.encode(texts, kind="passage").tolist()

    assert VecselVectorStore(Same(size=384), index=hotels).get_by_ids(["aurelia"])
