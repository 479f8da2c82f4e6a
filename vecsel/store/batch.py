"""Whole documents in columns: what writers hand to the store, and what segments give back."""

from dataclasses import dataclass

from vecsel.records import Floats, Integers

BATCH_ROWS = 8192
BATCH_BYTES = 1 << 25  # of text, or of vectors; only a single document makes a batch larger
NO_TEXT = (0, 0, -1, -1)  # the span of a passage that is only a vector


def batch_rows(row_bytes: float) -> int:
    return max(1, min(BATCH_ROWS, int(BATCH_BYTES // max(row_bytes, 1))))


@dataclass
class Batch:
    """m documents with n passages between them, in order."""

    ids: list[bytes]  # m
    texts: list[bytes]  # m, UTF-8
    counts: Integers  # m: passages in each, at least one
    spans: Integers  # (n, 4): start and end in the document's bytes, then in its characters
    records: list[bytes]  # n: each passage's metadata, as JSON
    vectors: Floats  # (n, d)
