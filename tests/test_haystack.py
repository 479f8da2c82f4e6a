import dataclasses

import numpy as np
import pytest
from haystack import Document, Pipeline
from haystack.dataclasses import ByteStream, SparseEmbedding
from haystack.document_stores.errors import DuplicateDocumentError
from haystack.errors import FilterError
from haystack.testing.document_store import DocumentStoreBaseExtendedTests

from vecsel.integrations.haystack import VecselDocumentStore, VecselRetriever


class TestHaystacksOwnSuite(DocumentStoreBaseExtendedTests):
    @pytest.fixture
    def document_store(self, path):
        return VecselDocumentStore(path)

    @staticmethod
    def assert_documents_are_equal(received, expected):
        """Embeddings are stored as float32."""
        assert received == [
            dataclasses.replace(one, embedding=one.embedding and np.float32(one.embedding).tolist())
            for one in expected
        ]

    def test_write_documents(self, document_store):
        assert document_store.write_documents([Document(id="a", content="one")]) == 1
        with pytest.raises(DuplicateDocumentError):
            document_store.write_documents([Document(id=id, content="two") for id in "ba"])
        assert document_store.filter_documents() == [Document(id="a", content="one")]


def test_the_retriever_gives_the_hits_of_the_index(hotels):
    retriever = VecselRetriever(VecselDocumentStore(hotels), top_k=3, weighting="local")
    stars = {"field": "meta.stars", "operator": "<=", "value": 3}
    for inputs, options in (
        ({"document": "aurelia"}, {"document": "aurelia"}),
        ({"filters": stars}, {"where": {"stars": {"$lte": 3}}}),
    ):
        found = retriever.run(query="Dogs?", **inputs)["documents"]
        hits = hotels.search("Dogs?", 3, weighting="local", **options)
        assert [(one.meta["document_id"], one.content, one.score) for one in found] == [
            (hit.document_id, hit.text, hit.score) for hit in hits
        ]
        assert len({one.id for one in found}) == 3


def test_given_embeddings_are_searched_alone_or_with_words():
    store = VecselDocumentStore()
    documents = [
        Document(id="north", content="polar bears", embedding=[0.0, 1.0]),
        Document(id="east", content="rising sun", embedding=[1.0, 0.0]),
        Document(id="bare", content="zebras"),
        Document(
            id="picture",
            blob=ByteStream(b"\0\1", mime_type="image/png"),
            embedding=[0.5, 0.5],
            sparse_embedding=SparseEmbedding([3], [0.5]),
        ),
    ]
    store.write_documents(documents)
    assert store.filter_documents() == documents
    assert (
        store.filter_documents({"field": "id", "operator": "==", "value": "east"}) == documents[1:2]
    )

    def ids(mode=None, **inputs):
        return [one.id for one in VecselRetriever(store, mode=mode).run(**inputs)["documents"]]

    assert ids(query_embedding=[-0.1, -1]) == ["east", "picture", "north"]
    assert ids(query="zebra", query_embedding=[0, 0])[0] == "bare"
    assert ids("keyword", query="suns") == ["east"]
    with pytest.raises(FilterError, match="cannot filter on 'content'"):
        store.filter_documents({"field": "content", "operator": "==", "value": "zebras"})


def test_a_pipeline_is_saved_and_loaded(path):
    store, pipeline = VecselDocumentStore(path, split="sentence"), Pipeline()
    store.write_documents([Document(id="a", content="Cats purr. Dogs bark.", meta={"n": 1})])
    filters = {"field": "meta.n", "operator": "==", "value": 1}
    retriever = VecselRetriever(store, top_k=1, filters=filters, filter_policy="merge")
    pipeline.add_component("retriever", retriever)
    loaded = Pipeline.loads(pipeline.dumps(), allowed_modules=["vecsel.integrations.haystack"])
    (found,) = loaded.run({"query": "puppy"})["retriever"]["documents"]
    assert (found.id, found.content) == ("a#1", "Dogs bark.")
    assert loaded.to_dict() == pipeline.to_dict()
