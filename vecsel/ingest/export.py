"""An index as one parquet file, a passage a row, from which `ingest` restores it."""

from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from vecsel.ingest.columns import EXPORT_KEY
from vecsel.progress import Progress
from vecsel.store.batch import Batch
from vecsel.store.disk import replacing
from vecsel.store.snapshot import Snapshot


def _table(batch: Batch, schema: pa.Schema) -> pa.Table:
    spans = iter(batch.spans[:, :3].tolist())
    texts: list[bytes | None] = []
    before: list[bytes] = []
    after: list[bytes] = []
    for text, count in zip(batch.texts, batch.counts.tolist(), strict=True):
        end = 0
        for _ in range(count):
            low, high, start = next(spans)
            texts.append(None if start < 0 else text[low:high])
            before.append(b"" if start < 0 else text[end:low])
            end = end if start < 0 else high
        after += [b""] * (count - 1) + [text[end:]]
    ids = pa.array(batch.ids, pa.string()).take(np.repeat(np.arange(len(batch.ids)), batch.counts))
    vectors = pa.FixedSizeListArray.from_arrays(batch.vectors.ravel(), batch.vectors.shape[1])
    return pa.table([ids, texts, vectors, batch.records, before, after], schema=schema)


def write_parquet(snapshot: Snapshot, path: Path) -> None:
    """Replace `path`, atomically."""
    vector = pa.list_(pa.float32(), snapshot.settings.dimension or -1)
    names = ("id", "text", "vector", "metadata", "before", "after")
    schema = pa.schema(
        [(name, vector if name == "vector" else pa.string()) for name in names],
        metadata={EXPORT_KEY: orjson.dumps(snapshot.settings)},
    )
    with (
        replacing(path) as temporary,
        pq.ParquetWriter(
            temporary,
            schema,
            use_dictionary=["id", "metadata", "before", "after"],
            write_page_checksum=True,
        ) as writer,
        Progress("exporting", snapshot.moments.count, "passages") as bar,
    ):
        for part in snapshot.parts:
            for batch in part.segment.batches(part.alive):
                writer.write_table(_table(batch, schema))
                bar.update(len(batch.vectors))
