"""Labelled sets of questions: a folder each, with `passages.parquet` and `questions.parquet`."""

import argparse
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import vecsel
from bench.harness import CACHE, MODEL, SEED, Row
from vecsel.text.names import MULTILINGUAL_MODEL


@dataclass
class LabelledSet:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @cached_property
    def passages(self) -> list[Row]:
        return pq.read_table(self.folder / "passages.parquet").to_pylist()

    @cached_property
    def questions(self) -> list[Row]:
        return pq.read_table(self.folder / "questions.parquet").to_pylist()

    def part(self, *, tuning: bool, most: int | None = None) -> list[Row]:
        """Return the questions on which defaults may be chosen, or else the held-out ones.

        SQuAD's development set and its translation have no training part, so every third of
        their articles is set aside as one.
        """
        articles = sorted({row["doc_id"] for row in self.passages})[::3]
        aside = set(articles if self.name in ("squad_dev", "xquad_tr") else ())
        rows = [
            row
            for row in self.questions
            if (row["split"] != "test" or row["doc_id"] in aside) == tuning
        ]
        return [rows[place] for place in np.random.default_rng(SEED).permutation(len(rows))[:most]]

    def index(self, model: str | None = None, *, raw: bool = False) -> vecsel.Index:
        """Open an index of the ready passages or, with `raw`, of the documents split by vecsel."""
        language = "tr" if self.name.endswith("_tr") else "en"
        model = model or (MULTILINGUAL_MODEL if language == "tr" else MODEL)
        folder = CACHE / "labelled" / f"{self.name}-{Path(model).name}{'-raw' * raw}"
        index = vecsel.Index(folder, model=model, language=language)
        if not len(index):
            file = self.folder / ("documents.parquet" if raw else "passages.parquet")
            index.ingest(file, id="doc_id", split="sentence" if raw else "none")
        return index


def sets_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "sets", nargs="+", type=lambda path: LabelledSet(Path(path)), help="folders"
    )
    return parser
