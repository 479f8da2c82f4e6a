import datetime
import operator
import random

import numpy as np
import pytest

import vecsel

VALUES = [None, True, False, -1, 0, 1, 1.0, 2.5, 2**60, 2**60 + 1, "", "1", "Rome", "rome", "é"]
ORDER = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def filled(records):
    index = vecsel.Index()
    index.add(
        vecsel.Document(n, vectors=[1.0], metadata=record) for n, record in enumerate(records)
    )
    return lambda where: [int(hit.document_id) for hit in index.search([1], 1000, where=where)]


def kind(value):
    return float if type(value) is int else type(value)


def holds(stored, name, operand):
    if name in ("$ne", "$nin"):
        return not holds(stored, {"$ne": "$eq", "$nin": "$in"}[name], operand)
    if name == "$in":
        return any(holds(stored, "$eq", item) for item in operand)
    items = stored if isinstance(stored, list) else [stored]
    return any(
        kind(item) is kind(operand) and ORDER.get(name, operator.eq)(item, operand)
        for item in items
    )


def random_filter(rng, depth):
    """Return a filter, and the same test as a Python function."""
    name = rng.choice(["$eq", "$ne", "$in", "$nin", *ORDER] + ["$and", "$or", "$not"] * 2 * depth)
    if name == "$not":
        inner, test = random_filter(rng, depth - 1)
        return {name: inner}, lambda record: not test(record)
    if name in ("$and", "$or"):
        parts = [random_filter(rng, depth - 1) for _ in range(rng.randrange(4))]
        join = all if name == "$and" else any
        return {name: [inner for inner, _ in parts]}, lambda record: join(
            test(record) for _, test in parts
        )
    field = rng.choice("abc")
    operand = rng.sample(VALUES, 3) if "in" in name else rng.choice(VALUES[name in ORDER :])
    return {field: {name: operand}}, lambda record: holds(record.get(field), name, operand)


def test_random_filters_match_a_plain_loop():
    rng = random.Random(0)
    records = [
        {
            field: rng.choice([*VALUES, rng.sample(VALUES, 2)])
            for field in "ab"
            if rng.random() < 0.8
        }
        for _ in range(200)
    ]
    matching = filled(records)
    for _ in range(500):
        where, test = random_filter(rng, 2)
        assert matching(where) == [n for n, record in enumerate(records) if test(record)], where


def test_shorthand_dates_and_nested_fields():
    matching = filled(
        [
            {"city": "Rome", "stars": 4, "day": datetime.date(2024, 3, 1), "room": {"beds": 2}},
            {
                "city": "Rome",
                "stars": 2,
                "day": datetime.date(2023, 3, 1),
                "x'; DROP TABLE state": 1,
            },
            {"city": "Oslo", "stars": 5},
        ]
    )
    assert matching({"city": "Rome", "stars": {"$gte": np.int64(4)}}) == [0]
    assert matching({"stars": {"$gt": 2, "$lt": 5}}) == [0]
    assert matching({"stars": {"$not": {"$in": {4, 5}}, "$lt": float("inf")}}) == [1]
    assert matching({"day": {"$lt": datetime.date(2024, 1, 1)}}) == [1]
    assert matching({"room.beds": 2}) == [0]
    assert matching({"x'; DROP TABLE state": 1}) == [1]
    assert matching({}) == [0, 1, 2]


def test_a_date_stands_for_its_whole_day():
    day, at = datetime.date(2024, 2, 1), datetime.datetime
    values = [at(2024, 1, 31, 23, 59), day, at(2024, 2, 1), at(2024, 2, 1, 18), at(2024, 2, 2)]
    matching = filled([{"t": value} for value in values])
    assert matching({"t": day}) == matching({"t": "2024-02-01"}) == [1, 2, 3]
    assert matching({"t": {"$lte": day}}) == [0, 1, 2, 3]
    assert matching({"t": {"$gt": day}}) == [4]
    assert matching({"t": {"$gte": at(2024, 2, 1)}}) == [1, 2, 3, 4]
    assert matching({"t": at(2024, 2, 1)}) == [1, 2]
    assert filled([{"t": "2024-02-01-a"}])({"t": "2024-02-01"}) == []


def nested(depth):
    return {"$not": nested(depth - 1)} if depth else {"a": 1}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("city = 'Rome'", "expected a dictionary"),
        ({"a": {"$like": 1}}, r"operator '\$like'"),
        ({"$nor": []}, "expected a field name"),
        ({"a": {"$in": "ab"}}, "expected a list"),
        ({"a": [1, 2]}, r"\$in"),
        ({"$or": {"a": 1}}, "list of filters"),
        ({"a": {"$gt": None}}, "got None"),
        ({"a": float("nan")}, "NaN"),
        (nested(200), "nested"),
    ],
)
def test_a_bad_filter_is_refused_even_by_an_empty_index(where, message):
    with pytest.raises(vecsel.InputError, match=message):
        vecsel.Index().search([1], where=where)
