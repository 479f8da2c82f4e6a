"""A question to its hits, beside sentence-transformers + FAISS as usually set up."""

import faiss
import pyarrow.parquet as pq
from sentence_transformers import SentenceTransformer

import vecsel
from bench import peers
from bench.corpus import corpus_parser
from bench.harness import MODEL, race, report

K, BEAM = 10, 128


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("questions", nargs="+", help="parquet files with a `text` column")
    arguments = parser.parse_args()
    corpus = arguments.corpus
    corpus.index().close()
    questions = [
        text
        for file in arguments.questions
        for text in pq.read_table(file)["text"][:40].to_pylist()
    ]
    index = vecsel.Index(corpus.folder / "index.vecsel", model=MODEL)
    model, texts = SentenceTransformer(MODEL, device="cpu"), corpus.table["text"].to_pylist()
    graph = faiss.read_index(str(peers.ensure(corpus, "FAISS HNSW32")))
    graph.hnsw.efSearch = BEAM

    def theirs(question: str) -> list[str]:
        return [texts[row] for row in graph.search(model.encode([question]), K)[1][0]]

    seconds = race(
        {
            "hybrid": lambda: [index.search(question, K) for question in questions],
            "dense": lambda: [index.search(question, K, mode="dense") for question in questions],
            "peer": lambda: list(map(theirs, questions)),
        },
        rounds=3,
    )
    peer = 1000 * seconds.pop("peer") / len(questions)
    rows = [
        {"work": f"A text query, {mode}", "ms": own, "its ms": peer, "ratio": peer / own}
        for mode, took in seconds.items()
        for own in [1000 * took / len(questions)]
    ]
    report(f"text-{corpus.folder.name}", corpus.settings, ratios=rows)


if __name__ == "__main__":
    main()
