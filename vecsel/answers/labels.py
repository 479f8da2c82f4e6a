"""Reads labelled questions, and tells which hits answer them."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from vecsel.checks import check_id
from vecsel.errors import InputError
from vecsel.records import Hit
from vecsel.sources.cells import parse_nested
from vecsel.sources.finding import open_sources
from vecsel.sources.source import Reading, Source, folded
from vecsel.store.snapshot import Snapshot

# A role, and the columns that it takes when the caller names none.
_USUAL = {
    "text": ("text", "question", "query"),
    "answers": ("answers", "answer", "answer_text"),
    "document": ("doc_id", "document_id", "document"),
    "grades": ("grades",),
}


@dataclass
class Question:
    text: str
    document: str | None
    answers: dict[str, float]  # each with its grade, which is above 0


def _squeezed(text: str) -> str:
    return " ".join(text.casefold().split())


def _column(source: Source, role: str, name: str | None) -> str | None:
    if name is None:
        present = {folded(other) for other in source.schema.names}
        name = next((usual for usual in _USUAL[role] if usual in present), None)
        if name is None and role in ("document", "grades"):
            return None
    way_out = f"; name the right one with {role}= (--{role})"
    return source.find_column(role, _USUAL[role][0] if name is None else name, way_out)


def _unquoted(value: Any) -> Any:
    """A column that mixes lists and single values arrives as text."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and value.startswith("["):
            return parse_nested(value.strip())
    return value


def _answers(labels: Any, grades: Any) -> dict[str, float]:
    if isinstance(labels, dict) and "text" in labels:  # as in SQuAD
        labels = labels["text"]
    labels = _unquoted(labels)
    labels = labels if isinstance(labels, list) else [labels]
    grades = (
        [1] * len(labels) if grades is None else grades if isinstance(grades, list) else [grades]
    )
    if len(grades) != len(labels) or not all(
        isinstance(grade, int | float) and math.isfinite(grade) for grade in grades
    ):
        raise InputError(f"got the grades {grades!r}, expected a number for each answer")
    return {
        check_id(label): grade
        for label, grade in zip(labels, grades, strict=True)
        if label is not None and str(label).strip() and grade > 0
    }


def _questions(source: Source, names: dict[str, str | None]) -> Iterator[Question | None]:
    columns = [_column(source, role, name) for role, name in names.items()]
    for number, (text, labels, document, grades) in enumerate(source.read(columns)):
        try:
            if not isinstance(text, str | None):
                raise InputError(f"got the question {text!r}, expected a string")
            answers = _answers(labels, grades)
            scope = None if document in (None, "") else check_id(document)
        except InputError as error:
            raise InputError(f"row {number} of {source.name}: {error}") from None
        yield Question(text, scope, answers) if text and text.strip() and answers else None


def _table(rows: list[Any]) -> pa.Table:
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise InputError('expected one or more questions such as {"text": ..., "answers": [...]}')
    listed = {key for row in rows for key, value in row.items() if isinstance(value, list)}
    alike = [
        {
            key: [value] if key in listed and isinstance(value, str | int) else value
            for key, value in row.items()
        }
        for row in rows
    ]
    try:
        return pa.Table.from_struct_array(pa.array(alike))
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"each field must have one type in all questions: {error}") from None


def read_questions(
    source: Any, names: dict[str, str | None], encoding: str | None
) -> tuple[list[Question], int]:
    """Return the questions that have a text and an answer, and the number of other rows.

    `names` has the caller's column, or None, for text, answers, document and grades, in that order.
    """
    if isinstance(source, list) and not (source and isinstance(source[0], str | os.PathLike)):
        source = _table(source)
    tried = {role: _USUAL[role] if name is None else (name,) for role, name in names.items()}
    reading = Reading.of([*tried["text"], *tried["document"]], tried["answers"], encoding)
    rows = [row for part in open_sources(source, reading).parts for row in _questions(part, names)]
    questions = list(filter(None, rows))
    if not questions:
        raise InputError(f"none of the {len(rows)} rows has both a question and an answer")
    return questions, len(rows) - len(questions)


def _holds(text: str, answer: str) -> bool:
    """Tell whether squeezed text has an answer, other than inside a number or late in a word."""
    if answer not in text:
        return False
    pattern = re.escape(answer)
    if re.match("[a-z0-9]", answer):
        pattern += f"(?<![a-z0-9]{pattern})"
    return bool(re.search(pattern + r"(?!\d)" * answer[-1].isdigit(), text))


class Judge:
    """`match` says what an answer is: "document", "text", or a field of the metadata.

    `absent` counts the questions that have no answer in the index.
    """

    def __init__(self, snapshot: Snapshot, questions: list[Question], match: str | None) -> None:
        tried = ("passage_id", "document", "text") if match is None else (match,)
        for self.match in tried:
            known = self._finder(snapshot)
            self.absent = sum(not any(map(known, question.answers)) for question in questions)
            if self.absent < len(questions) * (0.5 if match is None else 1):
                return
        raise InputError(
            f"too few of the answers, such as {next(iter(questions[0].answers))!r}, are in this "
            f"index as {' or '.join(map(repr, tried))}; set match to "
            '"document" for ids, "text" for words of the right passage, or a metadata field'
        )

    def _finder(self, snapshot: Snapshot) -> Callable[[str], object]:
        """Return a test of whether the index has an answer."""
        if self.match == "document":
            return snapshot.find
        live = [(part.segment, part.rows()) for part in snapshot.parts]
        if self.match == "text":
            passages = (text for segment, rows in live for text in segment.passage_texts(rows))
            whole = "\n".join(_squeezed(text.decode(errors="replace")) for text in passages)
            return lambda answer: _holds(whole, _squeezed(answer))
        records = (
            record
            for segment, rows in live
            for record in segment.records(np.unique(segment.record_of[rows]))
        )
        return {str(orjson.loads(record).get(self.match)) for record in records}.__contains__

    def ideal(self, question: Question) -> list[float]:
        """Return the gains of the best possible hits."""
        grades = sorted(question.answers.values(), reverse=True)
        return grades[:1] if self.match == "text" else grades

    def gains(self, question: Question, hits: list[Hit]) -> list[float]:
        """Return each hit's gain. An answer counts once, and texts are wordings of one answer."""
        if self.match == "text":
            wanted = {_squeezed(answer): grade for answer, grade in question.answers.items()}
            for place, hit in enumerate(hits):
                text = _squeezed(hit.text or "")
                if grades := [grade for answer, grade in wanted.items() if _holds(text, answer)]:
                    return [0.0] * place + [max(grades)]
            return []
        left = dict(question.answers)
        if self.match == "document":
            return [left.pop(hit.document_id, 0.0) for hit in hits]
        return [left.pop(str(hit.metadata.get(self.match)), 0.0) for hit in hits]
