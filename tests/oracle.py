"""The definitions of docs/search.md in plain float64 NumPy, sharing no code with vecsel."""

import numpy as np

import vecsel


def scaled_to_max(variance):
    return variance / variance.max() if variance.max() > 0 else np.ones_like(variance)


def variance(vectors):
    return (vectors - vectors[0]).var(axis=0)  # shifted, so that equal rows give exactly 0


class Oracle:
    def __init__(self, documents=()):
        self.documents = {}
        self.add(documents)

    def add(self, documents):
        for document in documents:
            self.documents.pop(document.id, None)
            self.documents[document.id] = document

    def delete(self, ids):
        for id in ids:
            del self.documents[id]

    def vectors(self, id=None):
        ids = self.documents if id is None else [id]
        stored = [np.asarray(self.documents[id].vectors, np.float32) for id in ids]
        return np.concatenate(stored).astype(np.float64)

    def weights(self, document=None):
        return scaled_to_max(variance(self.vectors(document)))

    def weighted(self, weighting=None, document=None, keep=lambda metadata: True):
        """Return the (id, passage) of each row in scope, and its vector times its weights."""
        everything = self.vectors()
        overall, global_weights = variance(everything), self.weights()
        if weighting is None:
            weighting = "global" if len(everything) >= 100 else "none"
        keys, rows = [], [everything[:0]]
        for id in self.documents if document is None else [document]:
            if not keep(self.documents[id].metadata):
                continue
            vectors = self.vectors(id)
            if not isinstance(weighting, str):
                weights = np.asarray(weighting, np.float64)
            elif weighting == "local" and document is not None:
                weights = self.weights(id)
            elif weighting == "local" and overall.any():
                blend = len(vectors) * variance(vectors) + 30 * overall
                weights = blend / blend.mean() * global_weights.mean()
            else:
                weights = 1.0 if weighting == "none" else global_weights
            keys += [(id, passage) for passage in range(len(vectors))]
            rows.append(vectors * weights)
        return keys, np.concatenate(rows)

    def recall(self, results, queries, k, *, distinct=False, **scope):
        """Check the count, order, scope and score of all hits. Return the recall, allowing ties."""
        keys, rows = self.weighted(**scope)
        place = {key: row for row, key in enumerate(keys)}
        firsts = [row for row, key in enumerate(keys) if key[1] == 0]
        found = wanted = 0
        queries = np.asarray(queries, np.float64).reshape(len(queries), rows.shape[1])
        slacks = 2e-6 * (np.abs(queries) @ np.abs(rows).T)
        for hits, scores, slack in zip(results, queries @ rows.T, slacks, strict=True):
            ranked = np.maximum.reduceat(scores, firsts) if distinct and keys else scores
            best = np.sort(ranked)[::-1][:k]
            assert len(hits) == len(best)
            picked = [place[hit.document_id, hit.passage] for hit in hits]
            assert len({hit.document_id for hit in hits} if distinct else set(picked)) == len(hits)
            reported = np.array([hit.score for hit in hits])
            assert (np.abs(reported - scores[picked]) <= slack[picked]).all()
            assert (np.diff(reported) <= 0).all()
            if hits:
                found += np.sum(scores[picked] + 2 * slack[picked] >= best[-1])
                wanted += len(best)
        return found / wanted if wanted else 1.0

    def search_recall(
        self,
        index,
        queries,
        k=10,
        *,
        where=None,
        keep=lambda metadata: True,
        recall=0.99,
        **options,
    ):
        results = index.search_many(queries, k, where=where, recall=recall, **options)
        return self.recall(results, queries, k, keep=keep, **options)


def embeddings(count, dimension, seed=0):
    """Return unit vectors with a few strong directions and unequal variances, like real ones."""
    shape = np.random.default_rng(dimension)
    basis = shape.normal(size=(8, dimension)) * shape.uniform(0.4, 1.6, dimension)
    random = np.random.default_rng(seed)
    vectors = (
        random.normal(size=(count, 8)) @ basis + 0.5 * random.normal(size=(count, dimension)) + 0.3
    )
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def as_documents(vectors, prefix="d", seed=0):
    """Deal vectors into documents of 1 to 40 passages, numbered in their metadata."""
    random, documents, start = np.random.default_rng(seed), [], 0
    while start < len(vectors):
        rows = vectors[start : start + random.choice([1, 1, 2, 5, 12, 40])]
        metadata = {"n": len(documents), "side": bool(rows[:, 0].mean() > 0)}
        documents.append(
            vecsel.Document(f"{prefix}{len(documents)}", vectors=rows, metadata=metadata)
        )
        start += len(rows)
    return documents
