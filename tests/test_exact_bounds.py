"""`recall=1.0` on vectors that are made to break the bounds of its codes."""

import numpy as np
import pytest
from oracle import Oracle, as_documents

import vecsel


def _runs(random, dimension):
    """Neighbours of one sign give the largest of the sums that a tile keeps in sixteen bits."""
    runs = np.arange(dimension) // 32 == random.integers(dimension // 32, size=(1064, 1))
    both = runs * random.choice([-1, 1], (1064, 1)) + random.normal(0, 0.01, runs.shape)
    return both[:1000], both[1000:]


def _rounded_away(random, dimension):
    """Rows line up with what a query loses beside its one large value, as far as rows can."""
    signs = random.choice([-1.0, 1.0], dimension)
    rows = signs * np.where(random.random((500, dimension)) < 0.1, -1, 1)
    rows[:, 0] = random.choice([-1, 1], 500)
    queries = signs * random.uniform(0.4, 0.49, (64, dimension))
    queries[:, 0] = 127
    return np.concatenate([rows, -rows]), queries


@pytest.mark.parametrize("dimension", [100, 768])
@pytest.mark.parametrize("make", [_runs, _rounded_away])
def test_no_row_of_the_result_is_ruled_out(make, dimension):
    vectors, queries = make(np.random.default_rng(0), dimension)
    index, documents = vecsel.Index(), as_documents(vectors)
    index.add(documents)
    for some in (queries, queries[:2]):  # by tiles, and without
        assert Oracle(documents).search_recall(index, some, weighting="none", recall=1.0) == 1
