"""Parquet as the usual tools write it."""

import datetime
import tracemalloc
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import vecsel

WRITERS = Path(__file__).parent / "fixtures" / "writers"
ROWS = [
    {
        "doc": n % 3,
        "text": f"passage {n}",
        "vector": [n / 4, 1.0],
        "day": datetime.date(2024, 1, n + 1),
        "at": datetime.datetime(2024, 1, 1, n),
        "stars": n or None,
        "room": {"beds": n, "tags": ["quiet"]},
        "city": "Oslo" if n < 3 else "São Paulo",
    }
    for n in range(6)
]
TABLE = pa.Table.from_pylist(ROWS)


def by_pandas(folder):
    frame = pd.DataFrame(ROWS, index=list("uvwxyz")).astype({"text": "category", "stars": "Int8"})
    frame.to_parquet(folder, partition_cols=["city"])


def by_polars(folder):
    types = {"vector": pl.Array(pl.Float32, 2), "text": pl.Categorical, "doc": pl.UInt8}
    pl.DataFrame(ROWS).cast(types).write_parquet(folder, partition_by="city")


def by_duckdb(folder):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.register("given", TABLE)
        query = "SELECT * REPLACE (vector::FLOAT[2] AS vector, doc::DECIMAL(9) AS doc) FROM given"
        connection.execute(f"COPY ({query}) TO '{folder}' (FORMAT parquet, PARTITION_BY (city))")


def check(index):
    assert list(index) == ["0", "1", "2"]
    for n, row in enumerate(ROWS):
        (hit,) = index.search([1, 0], where={"room.beds": n}, weighting="none")
        assert (hit.document_id, hit.passage, hit.text) == (str(n % 3), n // 3, row["text"])
        assert hit.score == n / 4
        kept = {name: row[name] for name in ("stars", "room", "city")}
        assert hit.metadata.items() >= kept.items()
        assert (hit.metadata["day"], hit.metadata["at"]) == (str(row["day"]), row["at"].isoformat())


@pytest.mark.parametrize("writer", [by_pandas, by_polars, by_duckdb, "spark", "datasets"])
def test_each_tools_folder_gives_the_same_documents(writer, tmp_path):
    folder = WRITERS / writer if isinstance(writer, str) else tmp_path / "rows"
    if callable(writer):
        writer(folder)
    counts = (index := vecsel.Index()).ingest(folder, id="doc", vector="vector")
    check(index)
    assert counts.skipped_columns == ()
    assert [Path(name).name for name in counts.skipped_files] == ["README.md"] * (
        writer == "datasets"
    )


def test_sparks_own_vectors_and_maps_are_read():
    (index := vecsel.Index()).ingest(WRITERS / "spark", id="doc", vector="features")
    check(index)
    assert index.get(0).metadata["fees"] == {"a": 1}


@pytest.mark.parametrize("bits", [pa.float16(), pa.float32(), pa.float64()])
@pytest.mark.parametrize(
    ("lists", "strings"),
    [
        (pa.list_, pa.dictionary(pa.int8(), pa.string())),
        (pa.large_list, pa.large_string()),
        (lambda kind: pa.list_(kind, 2), pa.string_view()),
    ],
)
def test_every_kind_of_list_and_string_is_read(tmp_path, lists, strings, bits):
    columns = {"vector": TABLE["vector"].cast(lists(bits)), "doc": TABLE["doc"].cast(pa.string())}
    table = dict(zip(TABLE.column_names, TABLE.columns, strict=True)) | columns
    table |= {name: table[name].cast(strings) for name in ("doc", "text", "city")}
    pq.write_table(pa.table(table), tmp_path / "rows.parquet", row_group_size=4)
    (index := vecsel.Index()).ingest(tmp_path / "rows.parquet", id="doc", vector="vector")
    check(index)


def test_nested_times_and_durations_are_kept(tmp_path):
    visits = pa.list_(pa.struct({"at": pa.timestamp("ns", "Europe/Rome")}))
    columns = {
        "visits": pa.array([[{"at": 10**9 + 1}, None]], visits),
        "stay": pa.array([1_500_000_001], pa.duration("ns")),
        "opens": pa.array([1], pa.time64("ns")),
        "v": [[1.0]],
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    (index := vecsel.Index()).ingest(tmp_path / "rows.parquet", text=None, vector="v")
    assert index.search([1])[0].metadata == {
        "visits": [{"at": "1970-01-01T00:00:01+00:00"}, None],
        "stay": 1.5,
        "opens": "00:00:00",
    }


def test_a_partitions_values_share_one_type(tmp_path):
    table = pa.table({"v": [[1.0]] * 2, "zip": ["01067", "10115"], "open": [True, False]})
    pq.write_to_dataset(table, tmp_path / "in", partition_cols=["zip", "open"])
    (index := vecsel.Index()).ingest(tmp_path / "in", text=None, vector="v")
    assert [index.get(id).metadata for id in index] == table.drop_columns("v").to_pylist()


def test_a_great_deal_of_text_goes_in_and_out_in_bounded_memory(
    monkeypatch, tmp_path, path, rounds, record_property
):
    """At full length it is over 2 GB, which is more than an Arrow string column can hold."""
    size, count = rounds(1 << 14, 1 << 20), 2300
    monkeypatch.setattr("vecsel.store.batch.BATCH_BYTES", 32 * size)
    monkeypatch.setattr("vecsel.store.segment.BATCH_BYTES", 32 * size)
    texts = pa.array((f"{n} {'a' * 1023} ".ljust(size) for n in range(count)), pa.large_string())
    table = pa.table({"id": np.arange(count) % 1150, "text": texts, "v": [[1.0]] * count})
    pq.write_table(table, tmp_path / "big.parquet", store_schema=False)
    del table, texts
    tracemalloc.start()
    try:
        with vecsel.Index(path) as index:
            assert index.ingest(tmp_path / "big.parquet", id="id", vector="v").passages == count
            index.export(tmp_path / "out.parquet")
            (hit,) = index.search("2299", mode="keyword")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (hit.document_id, hit.passage, len(hit.text)) == ("1149", 1, size)
    assert pq.read_metadata(tmp_path / "out.parquet").num_rows == count
    assert peak < size * count / 3 + 20e6
    record_property("bytes of text in one column", size * count)
    record_property("Python's peak memory for it", peak)
