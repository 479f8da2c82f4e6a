"""Sets of labelled documents: a folder each, with `documents.parquet` (text, label, split)."""

import argparse
import functools
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from bench.harness import Row
from vecsel.classify import sources
from vecsel.classify.report import Report
from vecsel.classify.words import TokenWords


class ClassedSet:
    def __init__(self, folder: str) -> None:
        self.folder, self.name = folder, Path(folder).name
        rows = pq.read_table(Path(folder, "documents.parquet")).to_pylist()
        self.texts, self.labels, self.test_texts, self.test_labels = (
            np.array([row[column] for row in rows if row["split"] == split], object)
            for split in ("train", "test")
            for column in ("text", "label")
        )

    def judge(self, *predictions: np.ndarray) -> Row:
        """Return the means over some runs, and the range of their accuracy."""
        reports = [Report.of(self.test_labels.tolist(), list(one)) for one in predictions]
        accuracies = [report.accuracy for report in reports]
        return {
            "accuracy": np.mean(accuracies),
            "mean recall": np.mean([report.mean_recall for report in reports]),
            "range": f"{min(accuracies):.4f} to {max(accuracies):.4f}" if reports[1:] else None,
        }


def classed_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sets", nargs="+", type=ClassedSet, help="folders")
    return parser


def remember_word_vectors() -> None:
    """Read each text, and train each table, only once in this process. No result changes."""
    read, known, word2vec = TokenWords.read, {}, functools.cache(sources._word2vec)

    def read_once(self: TokenWords, texts: list[str]) -> list:
        if new := [text for text in texts if (self.name, text) not in known]:
            known.update(zip(((self.name, text) for text in new), read(self, new), strict=True))
        return [known[self.name, text] for text in texts]

    TokenWords.read = read_once
    sources._word2vec = lambda kind, texts, seed: word2vec(kind, tuple(texts), seed)
