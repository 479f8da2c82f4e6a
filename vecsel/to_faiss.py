"""An index's live vectors as a plain FAISS index."""

from typing import Any

import numpy as np

from vecsel.devices import import_faiss
from vecsel.errors import InputError
from vecsel.records import Floats
from vecsel.search.codes import weighted_rows
from vecsel.search.searcher import Searcher
from vecsel.store.arrays import expand_runs


def flat_index(searcher: Searcher, weighting: str | Floats) -> Any:
    """Return the live rows, in order, each times its weights."""
    if (dimension := searcher.snapshot.settings.dimension) is None:
        raise InputError("this index is empty, so it has no dimension yet; add documents first")
    flat, weighing = import_faiss().IndexFlatIP(dimension), searcher.weighing(weighting, None)
    for part, router in zip(searcher.snapshot.parts, searcher.routers, strict=True):
        segment = part.segment
        for documents in segment.groups(part.alive):
            segment.check_documents(documents)
            counts = segment.counts[documents]
            rows = expand_runs(segment.first_rows[documents], counts)
            flat.add(weighted_rows(router.table, *weighing, np.asarray(rows)))
    return flat
