import datetime
import decimal
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import HOTELS
from oracle import embeddings

import vecsel

VECTORS = embeddings(6, 4)
TABLE = pa.table(
    {
        "doc": ["a", "b", "a", "c", "b", "a"],
        "text": [f"passage {n}" for n in range(6)],
        "vector": VECTORS.tolist(),
        "city": ["Rome", "Oslo", "Rome", None, "Oslo", "Rome"],
    }
)
COLUMNS = {"id": "doc", "vector": "vector"}


def written(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
    return path


def _folder(folder):
    written(TABLE[:2], folder / "part-0.parquet")
    written(TABLE[2:], folder / "part-1.parquet")
    (folder / "_SUCCESS").touch()
    return folder


def _other_types(folder):
    types = [
        pa.dictionary(pa.int32(), pa.string()),
        pa.large_string(),
        pa.list_(pa.float32(), 4),
        pa.string_view(),
    ]
    table = pa.table(
        [column.cast(kind) for column, kind in zip(TABLE.columns, types, strict=True)],
        ["Doc", "TEXT", "vector", "city"],
    )
    return written(table, folder / "a.parquet")


@pytest.mark.parametrize(
    "source",
    [
        lambda folder: TABLE,
        lambda folder: TABLE.to_pandas(),
        lambda folder: pl.from_arrow(TABLE),
        lambda folder: written(TABLE, folder / "données [1].parquet"),
        _folder,
        lambda folder: str(_folder(folder) / "*.parquet"),
        lambda folder: [_folder(folder), folder / "part-0.parquet"],
        _other_types,
    ],
)
def test_every_kind_of_source_gives_the_same_documents(source, tmp_path):
    index = vecsel.Index()
    counts = index.ingest(source(tmp_path), **COLUMNS)
    assert (counts.rows, counts.documents, counts.passages, counts.replaced) == (6, 3, 6, 0)
    document = index.get("a")
    assert document.passages == ["passage 0", "passage 2", "passage 5"]
    assert (document.vectors == VECTORS[[0, 2, 5]]).all()
    assert document.metadata == {"city": "Rome"}


@pytest.mark.parametrize("order", ["together", "scattered"])
def test_rows_of_one_id_form_one_document_across_batches_and_files(
    index, tmp_path, order, monkeypatch
):
    monkeypatch.setattr("vecsel.search.routes.GRAPH_ROWS", 10**9)
    ids = np.random.default_rng(0).zipf(1.2, 80_000) % 5000
    ids = np.sort(ids)[::-1] if order == "together" else ids
    rows = np.arange(len(ids))
    table = pa.table({"id": ids, "text": rows.astype(str), "vector": np.c_[rows, ids].tolist()})
    files = [
        written(table[start : start + 30_000], tmp_path / f"{start}.parquet")
        for start in (0, 30_000, 60_000)
    ]
    assert index.ingest(files, id="id", vector="vector").passages == len(ids)
    assert len(index) == len(set(ids))
    for id in set(ids.tolist()):
        document, expected = index.get(id), np.flatnonzero(ids == id).tolist()
        assert document.vectors[:, 0].tolist() == list(map(int, document.passages)) == expected


@pytest.mark.parametrize("id", ["doc", None])
def test_the_same_ingest_twice_duplicates_nothing(index, id):
    first = index.ingest(TABLE, id=id, vector="vector")
    hits = index.search(VECTORS[0])
    assert index.ingest(TABLE, id=id, vector="vector").replaced == first.documents == len(index)
    assert index.search(VECTORS[0]) == hits


def test_generated_ids_keep_different_inputs_and_repeated_rows_apart(index, tmp_path):
    one_name = tmp_path / "rows.parquet"
    base = {"text": ["same", "same"], "vector": [[1.0], [1.0]], "n": [1, 1]}
    for change in ({}, {"text": ["other"] * 2}, {"vector": [[2.0]] * 2}, {"n": [2, 2]}):
        index.ingest(written(pa.table(base | change), one_name), vector="vector")
    assert len(index) == 8


def test_vectors_need_no_text(index):
    index.ingest(TABLE.drop_columns("text"), text=None, **COLUMNS)
    index.ingest(
        pa.table({"doc": ["d", "d"], "text": [None, "x"], "vector": VECTORS[:2].tolist()}),
        **COLUMNS,
    )
    assert index.get("a").text is None
    assert index.get("d").passages == [None, "x"]


def test_metadata_is_kept_row_by_row_and_unsupported_columns_are_reported(index, tmp_path):
    extra = {
        "page": [1, 2],
        "at": pa.array([1, 10**9], pa.timestamp("ns")),
        "day": [datetime.date(2024, 5, 6)] * 2,
        "price": [decimal.Decimal("1.50")] * 2,
        "tags": [["a"], []],
        "photo": [b"\0", b"\1"],
    }
    written(
        pa.table({"doc": [7, 7], "text": ["x", "y"], "vector": [[1], [2]], **extra}),
        tmp_path / "in" / "year=2024" / "a.parquet",
    )
    assert index.ingest(tmp_path / "in", **COLUMNS).skipped_columns == ("photo",)
    (hit,) = index.search([1], where={"page": 2})
    assert hit.text == "y"
    assert hit.metadata == {
        "page": 2,
        "at": "1970-01-01T00:00:01",
        "day": "2024-05-06",
        "price": 1.5,
        "tags": [],
        "year": 2024,
    }
    index.ingest(tmp_path / "in", **COLUMNS, metadata=["page"])
    assert index.get(7).metadata == {"page": 1}


def test_text_rows_are_split_and_empty_ones_counted(index):
    frame = pd.DataFrame(
        {"id": ["a", "b", "a", "c"], "text": ["One cat. Two dogs.", None, "Three mice.", " "]}
    )
    counts = index.ingest(frame, id="id")
    assert (counts.rows, counts.documents, counts.passages, counts.skipped) == (4, 1, 3, 2)
    assert index.get("a").text == "One cat. Two dogs.\n\nThree mice."
    assert index.search("mice", 1)[0].start == 20


def _changed(name, row, value):
    values = TABLE[name].to_pylist()
    values[row] = value
    return TABLE.set_column(TABLE.schema.names.index(name), name, [values])


@pytest.mark.parametrize(
    ("table", "columns", "message"),
    [
        (TABLE, {"id": "nope"}, "no id column 'nope'; its columns are 'doc', 'text'"),
        (TABLE, {"metadata": ["nope"]}, "no metadata column 'nope'"),
        (TABLE, {"vector": "city"}, "'city' .* holds string, expected lists"),
        (TABLE, {"text": None, "vector": None}, "name a text column"),
        (_changed("doc", 4, None), {}, "row 4 .* null id"),
        (
            pa.table(pd.DataFrame({"doc": [1, None], "text": ["x", "y"], "vector": [[1], [2]]})),
            {},
            "row 1 .* null id",
        ),
        (_changed("vector", 4, None), {}, "row 4 .* null vector"),
        (_changed("vector", 4, [1.0, 2.0]), {}, "row 4 .* has 2 values"),
        (_changed("vector", 4, [1, 2, float("nan"), 4]), {}, "row 4 .* NaN"),
        (_changed("vector", 4, [1, 2, None, 4]), {}, "row 4 .* NaN or a null at position 2"),
        (pa.table({"doc": ["a"], "text": ["x"], "vector": [[1.0]]}), {}, "got 1 values a vector"),
    ],
)
def test_a_bad_table_is_named_and_changes_nothing(index, tmp_path, table, columns, message):
    index.add(vecsel.Document("a", "old", vectors=VECTORS[0]))
    with pytest.raises(vecsel.InputError, match=message):
        index.ingest(written(table, tmp_path / "bad.parquet"), **COLUMNS | columns)
    assert [hit.text for hit in index.search(VECTORS[0])] == ["old"]


def test_a_source_that_is_absent_or_not_parquet_is_named(index, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.parquet"):
        index.ingest(tmp_path / "absent.parquet")
    (tmp_path / "a.parquet").write_text("id,text")
    with pytest.raises(vecsel.InputError, match=r"a\.parquet as parquet"):
        index.ingest(tmp_path / "a.parquet")


@pytest.mark.parametrize("columns", [{}, {"id": "id", "text": "text", "vector": "vector"}])
def test_export_then_ingest_gives_the_same_results(index, tmp_path, columns):
    index.ingest(HOTELS, id="id")
    index.add(
        [
            vecsel.Document(
                "odd",
                "\n Ça va?  Très bien. \n",
                metadata={"id": 1, "stars": "many", "text": [None]},
            ),
            vecsel.Document("bare", vectors=embeddings(3, 384)),
        ]
    )
    index.delete("tiber")
    index.export(tmp_path / "out.parquet")
    copy = vecsel.Index()
    copy.ingest(tmp_path / "out.parquet", **columns)
    assert copy.get("odd").text == index.get("odd").text
    for weighting in ("global", "local"):
        ours, theirs = (
            side.search("Is there a pool?", 1000, weighting=weighting) for side in (index, copy)
        )
        assert [hit.score for hit in theirs] == pytest.approx([hit.score for hit in ours], abs=1e-6)
        for hit in ours + theirs:
            hit.score = 0
        assert ours == theirs


def test_a_changed_bit_in_an_export_is_noticed(tmp_path):
    index, vectors, file = vecsel.Index(), embeddings(300, 8), tmp_path / "out.parquet"
    index.add(vectors)
    index.export(file)
    data = bytearray(file.read_bytes())
    data[data.index(vectors[5].tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(vecsel.InputError, match=r"out\.parquet as parquet: it is damaged"):
        vecsel.Index().ingest(file)


def test_an_index_that_a_failed_ingest_left_empty_takes_another_language(path):
    with vecsel.Index(path) as index, pytest.raises(vecsel.InputError, match="NaN"):
        index.ingest(pa.table({"text": ["a"], "v": [[float("nan")]]}), vector="v")
    with vecsel.Index(path, language="de") as index:
        index.add(vecsel.Document("a", "Die Häuser", vectors=[1.0]))
    assert len(vecsel.Index(path).search("Haus", mode="keyword")) == 1
    with pytest.raises(vecsel.InputError, match="this index is in 'de'"):
        vecsel.Index(path, language="en")


def test_an_export_keeps_the_language_and_an_empty_one_loads(tmp_path):
    vecsel.Index(language="tr").export(tmp_path / "out.parquet")
    copy = vecsel.Index()
    assert copy.ingest(tmp_path / "out.parquet").rows == 0
    assert copy.info()["language"] == "tr"


def test_ingest_holds_a_bounded_part_of_its_input(monkeypatch, path, tmp_path):
    monkeypatch.setattr("vecsel.search.routes.GRAPH_ROWS", 10**9)
    vectors = np.tile(embeddings(1000, 256), (250, 1))
    table = pa.table(
        {
            "id": np.arange(len(vectors)) // 50,
            "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 256),
        }
    )
    source, size = written(table, tmp_path / "big.parquet"), vectors.nbytes
    pool = pa.proxy_memory_pool(default := pa.default_memory_pool())
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        with vecsel.Index(path) as index:
            assert index.ingest(source, id="id", text=None, vector="vector").passages == len(
                vectors
            )
        assert tracemalloc.get_traced_memory()[1] + pool.max_memory() < size / 2
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)


def test_generated_ids_do_not_depend_on_the_order_of_columns(index):
    table = pa.table({"text": ["x", "y"], "v": [[1.0], [2.0]], "a": [1, 2], "b": [3, 4]})
    index.ingest(table, vector="v")
    ids = list(index)
    assert index.ingest(table.select(["b", "v", "a", "text"]), vector="v").replaced == 2
    assert list(index) == ids
    index.delete(ids[0])
    assert [index.get(id).text for id in index] == ["y"]


@pytest.mark.parametrize("pattern", ["", "*", "*/*.parquet", "**/*.parquet"])
def test_partition_folders_become_columns_under_a_folder_or_a_wildcard(tmp_path, pattern):
    root, index = tmp_path / "run=1" / "data", vecsel.Index()
    pq.write_to_dataset(pa.table({"v": [[1.0]], "city": ["Rome"]}), root, partition_cols=["city"])
    index.ingest(root / pattern, text=None, vector="v")
    assert index.search([1])[0].metadata == {"city": "Rome"}
