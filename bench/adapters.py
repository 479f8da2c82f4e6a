"""What each adapter adds to a query, beyond the search and the framework's own result objects."""

import os

os.environ |= {"HAYSTACK_TELEMETRY_ENABLED": "false", "LANGSMITH_TRACING": "false"}

import haystack
from langchain_core.documents import Document
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from llama_index.core.vector_stores.types import VectorStoreQuery
from llama_index.core.vector_stores.utils import metadata_dict_to_node

from bench.corpus import DOCUMENT_PASSAGES, corpus_parser
from bench.harness import race, report
from vecsel.integrations import langchain, llama_index
from vecsel.integrations.haystack import VecselDocumentStore, VecselRetriever

K = 10


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    arguments = parser.parse_args()
    corpus = arguments.corpus
    texts, queries = corpus.table["text"][: arguments.rows].to_pylist(), corpus.queries["held-out"]
    rows = list(enumerate(zip(texts, corpus.vectors[: len(texts)].tolist(), strict=True)))
    lists = queries.tolist()  # frameworks pass lists, whose conversion counts against the adapter

    chain = langchain.VecselVectorStore()
    stack = VecselDocumentStore()
    llama = llama_index.VecselVectorStore()
    chain.add_embeddings([pair for _, pair in rows], [{"n": n} for n, _ in rows])
    stack.write_documents(
        [
            haystack.Document(str(n), text, meta={"n": n}, embedding=vector)
            for n, (text, vector) in rows
        ]
    )
    llama.add(
        [
            TextNode(
                text=text,
                embedding=vector,
                metadata={"n": n},
                relationships={
                    NodeRelationship.SOURCE: RelatedNodeInfo(node_id=str(n // DOCUMENT_PASSAGES))
                },
            )
            for n, (text, vector) in rows
        ]
    )
    retriever = VecselRetriever(stack, top_k=K)
    adapters = {
        "LangChain": (
            chain.index,
            lambda query: chain.similarity_search_by_vector(query, K),
            lambda hit: Document(hit.text, id=hit.document_id, metadata=hit.metadata),
        ),
        "Haystack": (
            stack.index,
            lambda query: retriever.run(query_embedding=query),
            lambda hit: haystack.Document(
                hit.document_id, hit.text, meta=hit.metadata, score=hit.score
            ),
        ),
        "LlamaIndex": (
            llama.client,
            lambda query: llama.query(VectorStoreQuery(query, K)),
            lambda hit: metadata_dict_to_node(hit.metadata, hit.text),
        ),
    }

    def measure(index, adapted, own_object) -> dict[str, float]:
        seconds = race(
            {
                "search, ms": lambda: sum(len(index.search(query, K)) for query in queries),
                "with its objects, ms": lambda: sum(
                    len(list(map(own_object, index.search(query, K)))) for query in queries
                ),
                "adapter, ms": lambda: sum(bool(adapted(query)) for query in lists),
            }
        )
        row = {name: 1000 * took / len(queries) for name, took in seconds.items()}
        return row | {"added, ms": row["adapter, ms"] - row["with its objects, ms"]}

    results = [{"framework": name, **measure(*parts)} for name, parts in adapters.items()]
    report("adapters", {"rows": len(rows)}, adapters=results)


if __name__ == "__main__":
    main()
