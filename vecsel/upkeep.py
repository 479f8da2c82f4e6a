"""Looking after an index: building its caches, verifying it and describing it."""

import logging
from collections.abc import Callable
from typing import Any

from vecsel.errors import StorageError
from vecsel.progress import run_with_clock
from vecsel.search.searcher import Searcher
from vecsel.store.database import storage_errors
from vecsel.store.files import Cache
from vecsel.store.store import Store
from vecsel.store.tables import FORMAT_VERSION

_log = logging.getLogger("vecsel")


def maintain(store: Store, current: Callable[[], Searcher]) -> None:
    """After a commit, and under its lock, merge and build whatever it has made due."""
    try:
        store.merge_due()
        build_caches(store, current())
    except Exception as error:  # the write has been committed, so it must not be reported as failed
        _log.warning("the write is stored, but the upkeep after it failed: %s", error)


def build_caches(store: Store, searcher: Searcher, *, for_cpus: bool = False) -> None:
    """Build each graph and file of postings that is missing or damaged. Needs the writer lock.

    A segment that is searched on a GPU gets a graph only `for_cpus`.
    """
    with storage_errors(store.folder):
        for router in searcher.routers:
            if router.lexicon.needs_file:
                router.lexicon.store()
            if (for_cpus or router.resident is None) and router.needs_graph:
                router.build_graph(searcher.snapshot.moments)


def _bad_caches(store: Store, searcher: Searcher) -> tuple[str, ...]:
    names = []
    for router in searcher.routers if store.folder else ():
        due: dict[Cache, bool] = {"terms": router.lexicon.needs_file, "graph": router.needs_graph}
        names += [f"{router.segment.name:016x}.{kind}" for kind in due if due[kind]]
    return tuple(names)


def verify(store: Store) -> dict[str, Any]:
    """Raise if stored data is damaged. Rebuild the caches that are, if the folder allows it."""
    snapshot = run_with_clock("verifying", store.verify)
    fresh = Searcher(snapshot, store.files, "cpu")
    bad = left = _bad_caches(store, fresh)
    if bad and not store.readonly:
        try:
            store.write(
                lambda: build_caches(store, Searcher(store.snapshot(), store.files, "cpu", fresh))
            )
            left = ()
        except StorageError:
            left = _bad_caches(store, fresh)
    return {
        "documents": sum(part.documents for part in snapshot.parts),
        "passages": snapshot.moments.count,
        "rebuilt_caches": tuple(name for name in bad if name not in left),
        "damaged_caches": left,
    }


def describe(store: Store, searcher: Searcher) -> dict[str, Any]:
    parts, settings = searcher.snapshot.parts, searcher.snapshot.settings
    record = settings.model_record
    return {
        "path": store.folder and str(store.folder),
        "format_version": FORMAT_VERSION,
        "documents": sum(part.documents for part in parts),
        "passages": searcher.snapshot.moments.count,
        "deleted_passages": sum(part.segment.rows - part.passages for part in parts),
        "dimension": settings.dimension,
        "model": settings.model,
        "query_prompt": record and record.query_prompt,
        "passage_prompt": record and record.passage_prompt,
        "language": settings.language,
        "segments": len(parts),
        "graphs": sum(router.has_graph for router in searcher.routers),
        "disk_bytes": store.files.size(),
    }
