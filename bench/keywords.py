"""Keyword search beside bm25s and tantivy, and what hybrid search adds to a dense one."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bm25s
import numpy as np
import pyarrow.parquet as pq
import tantivy

import vecsel
from bench.corpus import corpus_parser
from bench.harness import MODEL, SEED, THREADS, Row, race, report
from vecsel.search.bm25 import K1, B
from vecsel.text.terms import analyzer_for, chunks
from vecsel.threads import in_chunks

K, QUERIES = 10, 500
_terms = analyzer_for("en").query_terms  # the peers get the same terms, found the same way

Search = Callable[[list[str]], Any]


def _bm25s(passages: list[list[str]]) -> Search:
    index = bm25s.BM25(k1=K1, b=B, backend="numba")
    index.index(passages, show_progress=False)
    return lambda texts: index.retrieve(
        list(map(_terms, texts)), k=K, show_progress=False, n_threads=min(THREADS, len(texts))
    )


def _tantivy(passages: list[list[str]], folder: str) -> Search:
    builder = tantivy.SchemaBuilder()
    builder.add_text_field("text", tokenizer_name="whitespace", index_option="freq")
    schema = builder.build()
    index = tantivy.Index(schema, folder)
    writer = index.writer(heap_size=2_000_000_000, num_threads=1)  # one segment
    for terms in passages:
        writer.add_document(tantivy.Document(text=" ".join(terms)))
    writer.commit()
    writer.wait_merging_threads()
    index.reload()
    searcher = index.searcher()

    def one(text: str) -> Any:
        clauses = [
            (tantivy.Occur.Should, tantivy.Query.term_query(schema, "text", term, "freq"))
            for term in _terms(text)
        ]
        return searcher.search(tantivy.Query.boolean_query(clauses), K, count=False).hits

    def search(texts: list[str]) -> Any:
        if len(texts) == 1:
            return one(texts[0])
        return in_chunks(len(texts), lambda part: list(map(one, texts[part])))

    return search


def _keyword(
    name: str, texts: list[str], index: vecsel.Index, peers: dict[str, Search]
) -> list[Row]:
    ours = partial(index.search_many, k=K, mode="keyword")
    expected = peers["bm25s"](texts).scores
    np.testing.assert_allclose(ours(texts).scores.clip(min=0), expected, rtol=1e-4)
    batches = race(
        {method: partial(run, texts) for method, run in {"vecsel": ours, **peers}.items()}
    )
    singles = race(
        {"vecsel": lambda: [index.search(text, K, mode="keyword") for text in texts]}
        | {method: lambda run=run: [run([text]) for text in texts] for method, run in peers.items()}
    )
    return [
        {
            "queries": name,
            "method": method,
            "per second": len(texts) / batches[method],
            "one, ms": 1000 * singles[method] / len(texts),
        }
        for method in batches
    ]


def _hybrid(name: str, texts: list[str], index: vecsel.Index) -> Row:
    seconds = race(
        {
            mode: lambda mode=mode: [index.search(text, K, mode=mode) for text in texts]
            for mode in ("dense", "hybrid")
        },
        rounds=5,
    )
    found, exact = (index.search_many(texts[:200], K, recall=recall) for recall in (0.99, 1.0))
    return {
        "queries": name,
        **{f"{mode}, ms": 1000 * taken / len(texts) for mode, taken in seconds.items()},
        "hybrid recall": np.mean(found.scores >= exact.scores[:, -1:]),
    }


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument(
        "questions", type=Path, nargs="+", help="parquet files with a `text` column"
    )
    arguments = parser.parse_args()
    corpus = arguments.corpus
    corpus.index().close()
    index = vecsel.Index(corpus.folder / "index.vecsel", model=MODEL)
    analyze = analyzer_for("en").terms
    passages = [
        [term for chunk in chunks(text.encode()) for term in analyze(chunk)]
        for text in corpus.table["text"].to_pylist()
    ]
    keyword, hybrid = [], []
    with tempfile.TemporaryDirectory() as folder:
        peers = {"bm25s": _bm25s(passages), "tantivy": _tantivy(passages, folder)}
        for path in arguments.questions:
            column = pq.read_table(path)["text"]
            texts = column.take(np.random.default_rng(SEED).permutation(len(column))[:QUERIES])
            keyword += _keyword(path.parent.name, texts.to_pylist(), index, peers)
            hybrid.append(_hybrid(path.parent.name, texts.to_pylist(), index))
    report("keywords", corpus.settings, keyword=keyword, hybrid=hybrid)


if __name__ == "__main__":
    main()
