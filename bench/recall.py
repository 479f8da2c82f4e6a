"""The recall that searches really reach: by queries, weighting, k, filter and deletes."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

import vecsel
from bench.corpus import DOCUMENT_PASSAGES, Corpus, corpus_parser
from bench.harness import SEED, Row, report, timed
from bench.truth import Truth


def _weighted(vectors: np.ndarray, live: np.ndarray, weighting: Any) -> np.ndarray:
    """Return the vectors times their weights, worked out here and not by the index."""
    variance = vectors[live].var(axis=0, dtype=np.float64)
    weights = variance / variance.max()
    if not isinstance(weighting, str):
        weights = weighting
    elif weighting == "none":
        return vectors
    elif weighting == "local":
        own = vectors.reshape(-1, DOCUMENT_PASSAGES, vectors.shape[1]).var(axis=1)
        blend = DOCUMENT_PASSAGES * own + 30 * variance
        local = blend / blend.mean(axis=1, keepdims=True) * weights.mean()
        weights = np.repeat(local.astype(np.float32), DOCUMENT_PASSAGES, axis=0)
    return vectors * weights.astype(np.float32)


def _cases(corpus: Corpus) -> Iterator[tuple[str, dict[str, Any], np.ndarray | None]]:
    """Yield a name, the arguments of the search, and the rows in scope."""
    random, dimension = np.random.default_rng(SEED), corpus.vectors.shape[1]
    for weighting in ("global", "none", "local"):
        yield weighting, {"weighting": weighting}, None
    for low in (0.5, 0.0):
        yield f"own weights, {low} to 1", {"weighting": random.uniform(low, 1, dimension)}, None
    for k in (1, 100):
        yield f"k = {k}", {"k": k}, None
    yield "distinct", {"distinct": True}, None
    for recall in (0.9, 0.95):
        yield f"recall={recall}", {"recall": recall}, None
    sources = corpus.table["source"].to_numpy()
    for source in np.unique(sources):
        yield f"only {source}", {"where": {"source": source}}, sources == source
        yield f"all but {source}", {"where": {"source": {"$ne": source}}}, sources != source
    for share in (0.5, 0.1, 0.01, 0.001):
        where = {"place": {"$lt": share}}
        yield f"a random {share:.1%}", {"where": where}, corpus.table["place"].to_numpy() < share


def _measure(
    index: vecsel.Index,
    corpus: Corpus,
    case: str,
    options: dict[str, Any],
    live: np.ndarray,
    scope: np.ndarray | None,
) -> Row:
    vectors = _weighted(corpus.vectors, live, options.get("weighting", "global"))
    row: Row = {"case": case}
    total = 0.0
    index.search(corpus.vectors[0], **options)
    for name, queries in corpus.queries.items():
        seconds, results = timed(lambda queries=queries: index.search_many(queries, **options))
        group = DOCUMENT_PASSAGES if options.get("distinct") else 1
        row[name] = Truth(
            queries, vectors, options.get("k", 10), live if scope is None else scope, group
        ).recall(results)
        total += seconds
    return row | {"per second": sum(map(len, corpus.queries.values())) / total}


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--cases", nargs="*", help="only the cases whose names start with these")
    arguments = parser.parse_args()
    corpus, wanted = arguments.corpus, tuple(arguments.cases or [""])
    count = len(corpus.vectors)
    corpus.index().close()
    live, rows = np.ones(count, bool), []
    with tempfile.TemporaryDirectory(dir=corpus.folder) as folder:
        index = vecsel.Index(
            shutil.copytree(corpus.folder / "index.vecsel", folder, dirs_exist_ok=True)
        )
        for case, options, scope in _cases(corpus):
            if case.startswith(wanted):
                rows.append(_measure(index, corpus, case, options, live, scope))
        # Under a third, so that the graph keeps its dead rows.
        doomed = np.arange(int(0.3 * len(index)))
        index.delete(doomed)
        live[: len(doomed) * DOCUMENT_PASSAGES] = False
        for weighting in ("global", "local"):
            if (case := f"30% deleted, {weighting}").startswith(wanted):
                rows.append(_measure(index, corpus, case, {"weighting": weighting}, live, None))
        index.close()
    report(f"recall-{corpus.folder.name}", corpus.settings, recall=rows)


if __name__ == "__main__":
    main()
