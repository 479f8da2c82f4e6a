import pytest
from llama_index.core import Document, StorageContext, VectorStoreIndex
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, SimpleVectorStore
from llama_index.core.vector_stores.types import VectorStoreQuery
from oracle import embeddings

import vecsel
from vecsel.integrations.llama_index import VecselEmbedding, VecselVectorStore


def node(number, source=None):
    metadata = {"n": number, "tags": list("abc")[number % 4 :], "doc_id": "mine"}
    return TextNode(
        id_=f"n{number}",
        text=f"node {number}",
        embedding=embeddings(1, 6, number)[0].tolist(),
        metadata=metadata | ({"note": "x" * (number % 2)} if number % 3 else {}),
        relationships={
            NodeRelationship.SOURCE: RelatedNodeInfo(node_id=source or f"s{number % 5}")
        },
    )


@pytest.fixture
def store():
    store = VecselVectorStore()
    for start in (0, 20):  # so that each source's nodes come in two calls
        store.add([node(number) for number in range(start, start + 20)])
    return store


CONDITIONS = [
    *(("n", operator, 7) for operator in ("==", "!=", ">", ">=", "<", "<=")),
    *(("n", operator, [1, 2]) for operator in ("in", "nin")),
    *(("tags", operator, ["a", "c"]) for operator in ("any", "all")),
    ("tags", "contains", "b"),
    *((key, "is_empty", None) for key in ("tags", "note", "n")),
]


@pytest.mark.parametrize("condition", ["and", "or", "not"])
def test_filters_match_llamaindexs_own_store(store, condition):
    (theirs := SimpleVectorStore()).add([node(number) for number in range(40)])
    for key, operator, value in CONDITIONS:
        parts = [
            MetadataFilter(key=key, operator=operator, value=value),
            MetadataFilter(key="n", operator="<", value=30),
        ]
        query = VectorStoreQuery(
            node(99).embedding, 40, filters=MetadataFilters(filters=parts, condition=condition)
        )
        found, expected = store.query(query), theirs.query(query)
        assert found.ids == expected.ids, (key, operator)
        assert found.similarities == pytest.approx(expected.similarities, abs=1e-5)


def test_nodes_come_back_whole_and_are_replaced_and_deleted(store):
    assert store.get_nodes(["n7"]) == [node(7).model_copy(update={"embedding": None})]
    assert store.client.count_passages("s2") == 8
    store.add([node(7, "elsewhere"), node(12)])
    assert sorted(one.ref_doc_id for one in store.get_nodes(["n7", "n12"])) == ["elsewhere", "s2"]
    store.delete_nodes(["n7", "n12", "absent"])
    store.delete("s0")
    store.delete("absent")
    assert (len(store.get_nodes()), len(store.client)) == (30, 4)
    assert store.get_nodes([]) == []
    query = VectorStoreQuery(node(1).embedding, 40, doc_ids=["s1", "s2", "s0"])
    assert len(store.query(query).ids) == 14
    with pytest.raises(vecsel.InputError, match="clear"):
        store.delete_nodes()
    store.clear()
    assert store.query(query).nodes == []


def test_a_real_vector_store_index_searches_in_every_way(hotels, path):
    store = VecselVectorStore(path)
    documents = [Document(id_=id, text=hotels.get(id).text) for id in hotels]
    splitter = SentenceSplitter(chunk_size=40, chunk_overlap=0, tokenizer=str.split)
    VectorStoreIndex.from_documents(
        documents,
        StorageContext.from_defaults(vector_store=store),
        embed_model=VecselEmbedding(store),
        transformations=[splitter],
    )
    store = VecselVectorStore(path)
    index = VectorStoreIndex.from_vector_store(store, VecselEmbedding(hotels))
    question = "Can I bring my dog?"
    (vector,) = hotels.encode([question])
    for theirs, ours in (
        ({}, {"mode": "dense"}),
        ({"vector_store_query_mode": "hybrid"}, {}),
        ({"vector_store_query_mode": "sparse"}, {"mode": "keyword"}),
        (
            {"doc_ids": ["aurelia"], "vector_store_kwargs": {"weighting": "local"}},
            {"mode": "dense", "document": "aurelia", "weighting": "local"},
        ),
    ):
        found = index.as_retriever(similarity_top_k=3, **theirs).retrieve(question)
        hits = store.client.search(question, 3, vector=vector, **ours)
        assert [(one.node.ref_doc_id, one.text) for one in found] == [
            (hit.document_id, hit.text) for hit in hits
        ]
        assert "dog" in found[0].text.lower() or "pet" in found[0].text.lower()
    index.update_ref_doc(Document(id_="aurelia", text="Birds only."))
    assert store.client.get("aurelia").passages == ["Birds only."]
    index.delete_ref_doc("aurelia")
    assert index.as_retriever(doc_ids=["aurelia"]).retrieve(question) == []


def test_an_existing_index_gives_nodes(hotels):
    store = VecselVectorStore(hotels)
    index = VectorStoreIndex.from_vector_store(store, VecselEmbedding(store))
    found, hit = index.as_retriever().retrieve("Dogs?")[0], hotels.search("Dogs?", mode="dense")[0]
    assert (found.text, found.metadata, found.node.ref_doc_id) == (
        hit.text,
        hit.metadata,
        hit.document_id,
    )
    with pytest.raises(vecsel.InputError, match="one at a time"):
        index.as_retriever(doc_ids=["aurelia", "tiber"]).retrieve("Dogs?")
