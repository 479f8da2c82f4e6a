"""Building shards: some tasks deal rows out by document id, then one task indexes each shard.

Each task writes only its own files, whole, so Ray can run it again after a kill.
"""

import contextlib
import itertools
import re
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from vecsel.cache import cache_folder
from vecsel.devices import import_faiss
from vecsel.errors import FormatError, InputError
from vecsel.index import Index
from vecsel.ingest.columns import ROWS_KEY, Reader, Rows
from vecsel.ingest.grouping import join_rows, take_rows
from vecsel.integrations.ray.cluster import ray_errors
from vecsel.integrations.ray.layout import BUILD, MANIFEST, Manifest, Place, shard_of
from vecsel.integrations.ray.serving import open_shard
from vecsel.progress import Progress
from vecsel.records import IngestCounts, Split
from vecsel.store.database import storage_errors
from vecsel.store.disk import TEMPORARY

PIECE_BYTES = 1 << 28  # of a source, dealt by one task, which holds them all
_RETRIES = 5
_OWN_FILE = re.compile("|".join([re.escape(MANIFEST), BUILD.pattern, TEMPORARY.pattern]))


@dataclass(frozen=True)
class Plan:
    root: Place
    build: str
    shards: int
    vectors: bool
    texts: bool
    split: Split | None
    model: str | None
    language: str | None
    device: str

    def parts(self, shard: int) -> Place:
        return self.root / self.build / "parts" / f"{shard:05}"


def _table(rows: Rows) -> pa.Table:
    columns = {"id": rows.ids, "text": rows.texts, "metadata": rows.records}
    arrays = {name: pa.array(values, pa.large_string()) for name, values in columns.items()}
    if rows.margins:
        arrays["before"], arrays["after"] = map(pa.array, zip(*rows.margins, strict=True))
    if rows.vectors is not None:
        arrays["vector"] = pa.FixedSizeListArray.from_arrays(
            rows.vectors.ravel(), rows.vectors.shape[1]
        )
    return pa.table(arrays)


def deal(plan: Plan, number: int, readers: list[Reader]) -> None:
    """Write one piece's rows into files for each shard, numbered so as to keep their order."""
    waiting: dict[int, list[Rows]] = {}
    size, flushes = 0, itertools.count()
    marks = readers[0].source.schema.metadata if readers[0].exported else {ROWS_KEY: b"1"}

    def flush() -> None:
        name = f"{number:09}-{next(flushes):06}.parquet"
        for shard, pieces in waiting.items():
            table = _table(join_rows(pieces)).replace_schema_metadata(marks)
            place = plan.parts(shard)
            place.files.create_dir(place.path)
            pq.write_table(
                table,
                (place / name).path,
                filesystem=place.files,
                use_dictionary=False,
                write_page_checksum=True,
            )
        waiting.clear()

    with storage_errors(Path(plan.root.path)):
        for rows in itertools.chain.from_iterable(reader.rows() for reader in readers):
            shards = np.array([shard_of(id, plan.shards) for id in rows.ids])
            for shard in np.unique(shards).tolist():
                waiting.setdefault(shard, []).append(
                    take_rows(rows, np.flatnonzero(shards == shard))
                )
            size += sum(map(len, rows.records)) + sum(len(text or "") for text in rows.texts)
            if (size := size + getattr(rows.vectors, "nbytes", 0)) > PIECE_BYTES:
                flush()
                size = 0
        flush()


def index_shard(plan: Plan, shard: int) -> tuple[IngestCounts | None, int | None]:
    """Return what was ingested, and the checksum of the shard if it has a document."""
    # A second attempt on this machine finds the vectors that the first one has encoded.
    work, parts = cache_folder() / "building" / f"{plan.build}-{shard}", plan.parts(shard)
    with storage_errors(Path(plan.root.path)):
        if not parts.list():
            return None, None
        if not parts.is_local:
            parts.download(work / "parts")
        options: Any = {"model": plan.model, "language": plan.language, "device": plan.device}
        with Index(work / "index", **options) as index:
            counts = index.ingest(
                Path(parts.path) if parts.is_local else work / "parts",
                id="id",
                text="text" if plan.texts else None,
                vector="vector" if plan.vectors else None,
                split=plan.split,
            )
            index.optimize()
        checksum = open_shard(work / "index")[1] if counts.documents else None
        Manifest(plan.build, []).shard(plan.root, shard).upload(work / "index")
    shutil.rmtree(work)
    return counts, checksum


def _pieces(readers: list[Reader]) -> list[list[Reader]]:
    pieces: list[list[Reader]] = []
    size = PIECE_BYTES
    for reader in itertools.chain.from_iterable(one.pieces(PIECE_BYTES) for one in readers):
        # Files may differ in their dimension, which only a shard's own ingest names clearly.
        if (size := size + reader.source.size) > PIECE_BYTES or reader.vector:
            pieces.append([])
            size = reader.source.size
        pieces[-1].append(reader)
    return pieces


def _run(label: str, function: Any, resources: dict[str, Any], calls: list[Any]) -> list[Any]:
    task = ray.remote(function).options(max_retries=_RETRIES, **resources)
    waiting = futures = [task.remote(*arguments) for arguments in calls]
    try:
        with (
            ray_errors(f"{label} failed", "nothing was published"),
            Progress(label, len(calls), "tasks") as bar,
        ):
            while waiting:
                done, waiting = ray.wait(waiting, timeout=1)
                bar.update(len(ray.get(done)))
            return list(ray.get(futures))
    finally:
        for future in waiting:
            ray.cancel(future, force=True)
        if waiting:
            ray.wait(waiting, num_returns=len(waiting), timeout=30)


def build(
    root: Place, readers: list[Reader], shards: int, resources: dict[str, Any], **options: Any
) -> list[IngestCounts]:
    """Publish new shards at `root`, in place of any that are there. `options` complete the plan."""
    import_faiss()  # a broken installation should fail here, and not after the encoding
    with storage_errors(Path(root.path)):
        if any(not _OWN_FILE.fullmatch(one.base_name) for one in root.list()):
            raise FormatError(f"{root.path} holds other files; name a new or empty folder")
    first = readers[0]
    plan = Plan(
        root,
        f"build-{secrets.token_hex(8)}",
        shards,
        bool(first.vector),
        bool(first.text),
        **options,
    )
    try:
        _run("dealing rows", deal, {}, [(plan, *piece) for piece in enumerate(_pieces(readers))])
        results = _run(
            "indexing shards", index_shard, resources, [(plan, n) for n in range(shards)]
        )
        if not any(checksums := [checksum for _, checksum in results]):
            raise InputError("the source has no row with a text or a vector")
    except BaseException:
        with contextlib.suppress(OSError):
            (root / plan.build).remove()
        raise
    with storage_errors(Path(root.path)):
        (root / plan.build / "parts").remove()
        Manifest(plan.build, checksums).publish(root)
    return [counts for counts, _ in results if counts is not None]
