"""The public methods' contracts, and what they refuse."""

import datetime

import numpy as np
import orjson
import pandas as pd
import pytest
from oracle import as_documents, embeddings

import vecsel
from vecsel import Document

EYE = np.eye(4, dtype=np.float32)


@pytest.fixture
def small(index):
    index.add(
        [
            Document(
                "a", passages=["één", "two 🙂", "three"], vectors=EYE[:3], metadata={"city": "Rome"}
            ),
            Document(7, vectors=EYE[3:]),
        ]
    )
    return index


def test_a_hit_names_its_document_passage_and_place(small):
    assert small.search(2 * EYE[2], 1) == [
        vecsel.Hit("a", 2, "three", 12, 17, 2.0, {"city": "Rome"})
    ]
    assert small.get("a").text[12:17] == "three"
    assert small.search(EYE[3], 1) == [vecsel.Hit("7", 0, None, None, None, 1.0, {})]


def test_len_and_in_count_documents(small):
    assert len(small) == 2
    assert [id in small for id in ("a", 7, "7", "b", None, "")] == [True] * 3 + [False] * 3
    assert (
        small.info().items()
        >= {"documents": 2, "passages": 4, "dimension": 4, "model": None}.items()
    )


def test_a_known_id_replaces_the_whole_document(small):
    assert small.add(Document("a", "new", vectors=EYE[0])) == ["a"]
    assert [(hit.document_id, hit.text, hit.metadata) for hit in small.search(EYE[0])] == [
        ("a", "new", {}),
        ("7", None, {}),
    ]


def test_what_get_returns_can_be_added_again(small):
    small.add(
        Document(
            "b",
            " x, y ",
            passages=["x", "y"],
            vectors=EYE[:2],
            passage_metadata=[{"page": 1}, {"page": 2}],
        )
    )
    copy = vecsel.Index()
    copy.add(map(small.get, ["a", 7, "b"]))
    assert list(copy.search_many(EYE)) == list(small.search_many(EYE))
    assert copy.get("b").text == " x, y "
    assert [hit.text for hit in copy.search(EYE[0], where={"page": 2})] == ["y"]


def test_rows_of_an_array_get_ids_of_their_own(index):
    ids = index.add(EYE) + index.add(EYE.tolist())
    assert len(set(ids)) == len(index) == 8
    assert index.get(ids[6]).vectors.tolist() == EYE[2:3].tolist()


def test_hits_outlive_writes_and_close(small):
    results = small.search_many(EYE[:1], 1)
    small.delete("a")
    small.optimize()
    small.close()
    assert results[0][0].text == "één"
    with pytest.raises(vecsel.VecselError, match="closed"):
        small.search(EYE[0])


def test_an_empty_index_finds_nothing(index):
    assert index.add([]) == []
    assert index.search(EYE[0]) == index.search("text") == []
    assert list(index.search_many(EYE[:2])) == [[], []]
    index.delete(index.add(EYE))
    assert index.search(EYE[0], weighting="local") == []
    assert len(index.search_many([])) == index.search_many(EYE).to_arrow().num_rows == 0


def test_search_many_takes_a_document_for_each_query(small):
    results = small.search_many(EYE[:2], 2, document=["a", 7])
    assert [[hit.document_id for hit in hits] for hits in results] == [["a", "a"], ["7"]]
    assert results.scores.tolist() == [[1, 0], [0, -np.inf]]
    assert list(results[1:]) == [results[-1]]
    rows = results.to_arrow().to_pylist()
    assert [(row["query"], row["rank"], row["text"]) for row in rows] == [
        (0, 0, "één"),
        (0, 1, "two 🙂"),
        (1, 0, None),
    ]
    assert orjson.loads(rows[0]["metadata"]) == {"city": "Rome"}


def test_document_and_where_apply_together(small):
    assert small.search(EYE[0], document="a", where={"city": "Oslo"}) == []
    assert len(small.search(EYE[0], document="a", where={"city": "Rome"})) == 3


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda v: v.astype(np.float64),
        lambda v: v.astype(">f4"),
        lambda v: np.repeat(v, 2, axis=1)[:, ::2],
        np.copy,
    ],
)
def test_any_array_layout_works_and_is_left_alone(layout):
    vectors = embeddings(150, 6)
    given = layout(vectors)
    given.flags.writeable = False
    plain, other = vecsel.Index(), vecsel.Index()
    plain.add(vectors)
    other.add(given)
    assert (other.search_many(given).scores == plain.search_many(vectors).scores).all()
    assert other.search(given[3])[0].score == plain.search(vectors[3].tolist())[0].score
    assert (given == vectors).all()


def test_a_generator_may_reuse_its_array(index):
    def documents():
        buffer = np.zeros((1, 4), np.float32)
        for number in range(3):
            buffer[:] = number
            yield Document(number, vectors=buffer)

    index.add(documents())
    assert [index.get(number).vectors[0, 0] for number in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("metadata", [{}, {"n": 1}, {"n": [1]}, {"n": {"m": 1}}, {"n": "{["}])
def test_the_hits_of_one_document_share_no_metadata(index, metadata):
    index.add(Document('a"', passages=["x", "y", "z"], vectors=EYE[:3], metadata=metadata))
    hits = index.search(EYE[:3].T @ [1, 3, 2])
    assert [(hit.document_id, hit.passage, hit.text, hit.metadata) for hit in hits] == [
        ('a"', passage, "xyz"[passage], metadata) for passage in (1, 2, 0)
    ]
    for value in [*hits[0].metadata.values(), hits[0].metadata]:
        if isinstance(value, list | dict):
            value.clear()
    assert hits[1].metadata == metadata


def test_metadata_keeps_its_values(index):
    plain = {"text": "it's", "big": 2**62, "list": [1, "a"], "nested": {"a": None}, "yes": True}
    rome = datetime.timezone(datetime.timedelta(hours=1))
    rich = {
        "day": datetime.date(2024, 1, 2),
        "at": datetime.datetime(2024, 1, 2, 3, tzinfo=rome),
        "n": np.int8(3),
    }
    index.add(Document("a", vectors=EYE, metadata=plain | rich))
    assert index.get("a").metadata == plain | {
        "day": "2024-01-02",
        "at": "2024-01-02T02:00:00+00:00",
        "n": 3,
    }


def _with_nan():
    vectors = np.ones((9, 4))
    vectors[5, 2] = np.nan
    return vectors


GOOD = Document("good", vectors=EYE)
REFUSED = [
    (lambda i: i.add(_with_nan()), ValueError, "row 5 .* NaN"),
    (
        lambda i: i.add([GOOD, Document("b", vectors=_with_nan())]),
        ValueError,
        "row 5 .*'b' has NaN",
    ),
    (lambda i: i.add(np.full((1, 4), 1e300)), ValueError, "inf"),
    (lambda i: i.add(np.ones((2, 5))), ValueError, "got 5 values a vector, but this index holds 4"),
    (lambda i: i.add([GOOD, Document("b", vectors=np.ones(3))]), ValueError, "'b' has 3 values"),
    (lambda i: i.add(np.ones((2, 2, 4))), ValueError, "shape"),
    (lambda i: i.add(Document("b", vectors=[[1, 2], [3]])), ValueError, "rows of one length"),
    (lambda i: i.add([GOOD, Document(None, vectors=EYE)]), TypeError, "id None"),
    (lambda i: i.add(Document("", vectors=EYE)), ValueError, "empty id"),
    (lambda i: i.add([GOOD, GOOD]), ValueError, "'good' occurs twice"),
    (lambda i: i.add(Document("b")), ValueError, "no text, passages or vectors"),
    (lambda i: i.add(Document("b", " \n")), ValueError, "empty"),
    (lambda i: i.add(Document("b", "\ud800", vectors=EYE[0])), ValueError, "Unicode"),
    (lambda i: i.add(Document("b", passages=["x"], vectors=EYE)), ValueError, "1 passages but 4"),
    (lambda i: i.add(Document("b", passages="text")), TypeError, "list of strings"),
    (lambda i: i.add(Document("b", vectors=EYE, metadata={"a": object()})), TypeError, "metadata"),
    (lambda i: i.add([GOOD, 3]), TypeError, "got a int"),
    (lambda i: i.add(pd.DataFrame({"text": ["x"]})), TypeError, "use ingest"),
    (lambda i: i.add("text", split="word"), ValueError, "split='word'"),
    (lambda i: i.add("text"), ValueError, "has no model"),
    (lambda i: i.search("text"), ValueError, "has no model"),
    (lambda i: i.search(""), ValueError, "empty"),
    (lambda i: i.search(None), TypeError, "real numbers"),
    (lambda i: i.search(_with_nan()[5]), ValueError, "NaN"),
    (lambda i: i.search_many(_with_nan()), ValueError, "query 5 has NaN"),
    (lambda i: i.search(np.ones(3)), ValueError, "got 3 values"),
    (lambda i: i.search(EYE), ValueError, "search_many"),
    (lambda i: i.search_many("text"), TypeError, "use search"),
    (lambda i: i.search_many(EYE, document=["a"]), ValueError, "1 for document= and 4 queries"),
    (lambda i: i.search(EYE[0], 0), ValueError, "k=0"),
    (lambda i: i.search(EYE[0], 1.5), TypeError, "k=1.5"),
    (lambda i: i.search(EYE[0], recall=99), ValueError, "recall=99"),
    (lambda i: i.search(EYE[0], mode="fuzzy"), ValueError, "mode='fuzzy'"),
    (lambda i: i.search(EYE[0], weighting="both"), ValueError, "weighting='both'"),
    (lambda i: i.search(EYE[0], weighting=[1, -1, 1, 1]), ValueError, "weight 1 is negative"),
    (lambda i: i.search(EYE[0], weighting=[1, np.nan, 1, 1]), ValueError, "NaN"),
    (lambda i: i.search(EYE[0], weighting=[1, 1]), ValueError, "expected 4 numbers"),
    (lambda i: i.search(EYE[0], document="b"), KeyError, "no document with the id 'b'"),
    (lambda i: i.get("b"), KeyError, "'b'"),
    (lambda i: i.weights("b"), KeyError, "'b'"),
    (lambda i: i.delete(["a", "b"]), KeyError, "'b'"),
    (lambda i: i.add(i.add(GOOD) for _ in range(1)), ValueError, "inside one of its own writes"),
]


@pytest.mark.parametrize(("call", "builtin", "message"), REFUSED)
def test_bad_input_names_its_cause_and_changes_nothing(small, call, builtin, message):
    before = small.info() | {"disk_bytes": 0}, list(small.search_many(EYE, weighting="global"))
    with pytest.raises(builtin, match=message) as caught:
        call(small)
    assert isinstance(caught.value, vecsel.VecselError)
    assert (
        small.info() | {"disk_bytes": 0},
        list(small.search_many(EYE, weighting="global")),
    ) == before


def test_a_late_fault_in_a_long_add_stores_nothing(index):
    with pytest.raises(vecsel.InputError):
        index.add(
            [*as_documents(embeddings(30_000, 16)), Document("bad", vectors=np.full(16, np.inf))]
        )
    assert len(index) == 0
    assert index.info()["disk_bytes"] < 100_000
    assert len(index.add(EYE)) == 4  # not even the dimension was kept


def test_an_error_in_the_callers_generator_reaches_the_caller_unchanged(index, tmp_path):
    with pytest.raises(FileNotFoundError):
        index.add((tmp_path / name).read_text() for name in ["absent"])


def test_hits_keep_any_text_whole():
    random = np.random.default_rng(0)
    letters = [*map(chr, range(128)), "é", "\u2028", "語", "🙂"]
    texts = ["x" + "".join(random.choice(letters, size)) for size in (0, 1, 50, 5000)] + [
        '"' * 3000
    ]
    index = vecsel.Index()
    for place, text in enumerate(texts):
        vectors = [[len(texts) - place, 0]]
        index.add(Document(text, passages=[text], vectors=vectors, metadata={text: [text]}))
    hits = index.search([1, 0], weighting="none")
    assert [(hit.document_id, hit.text, hit.metadata) for hit in hits] == [
        (text, text, {text: [text]}) for text in texts
    ]
    assert [(hit.start, hit.end) for hit in hits] == [(0, len(text)) for text in texts]
