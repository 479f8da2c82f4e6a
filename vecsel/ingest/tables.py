"""One ingest: from the rows of its sources to entries."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vecsel.errors import InputError
from vecsel.ingest.assemble import Assembler, Entry, ready_batch
from vecsel.ingest.columns import Reader, Rows
from vecsel.ingest.grouping import document_slices, grouped_rows
from vecsel.progress import Progress
from vecsel.records import IngestCounts, Span
from vecsel.sources.finding import open_sources
from vecsel.sources.source import Reading
from vecsel.store.batch import Batch
from vecsel.store.draft import Draft


def _restore(
    texts: list[str | None], margins: list[tuple[str, str]]
) -> tuple[str, list[Span | None]]:
    """Return an exported document's text and spans, as they were."""
    pieces: list[str] = []
    spans: list[Span | None] = []
    end = 0
    for text, (before, after) in zip(texts, margins, strict=True):
        start = end + len(before)
        spans.append(None if text is None else (start, start + len(text)))
        pieces += before, text or "", after
        end = start + len(text or "") + len(after)
    return "".join(pieces), spans


class Ingest:
    """Checks the sources' columns at once, and their rows as `run` reads them."""

    def __init__(
        self,
        source: Any,
        *,
        id: str | None,
        text: str | None,
        vector: str | None,
        metadata: Sequence[str] | None,
        encoding: str | None,
    ) -> None:
        self.started = time.perf_counter()
        metadata = [metadata] if isinstance(metadata, str) else metadata
        parts, self.skipped_files = open_sources(source, Reading.of([id, text], [vector], encoding))
        self.readers = [
            Reader(part, id=id, text=text, vector=vector, metadata=metadata) for part in parts
        ]
        self.exports = [reader.exported for reader in self.readers if reader.exported]
        if 0 < len(self.exports) < len(self.readers):
            raise InputError(
                "some of these files are vecsel exports and some are not; ingest them apart"
            )
        self.rows = sum(reader.source.rows for reader in self.readers)
        self.skipped = 0
        skipped = (name for reader in self.readers for name in reader.skipped_columns)
        self.skipped_columns = tuple(dict.fromkeys(skipped))

    def _stream(self) -> Iterator[Rows]:
        dimension = None
        for reader in self.readers:
            first = 0
            for rows in reader.rows():
                if rows.vectors is not None:
                    dimension = dimension or rows.vectors.shape[1]
                    if rows.vectors.shape[1] != dimension:
                        raise InputError(
                            f"row {first} of {reader.source.name} has {rows.vectors.shape[1]} "
                            f"values in its vector, but the rows before it have {dimension}"
                        )
                first += len(rows.ids)
                yield rows

    def counts(self, **done: int) -> IngestCounts:
        """`done` has the documents and the passages, and the rows skipped and passages resumed."""
        return IngestCounts(
            **{"rows": self.rows, "replaced": 0} | done,
            skipped_columns=self.skipped_columns,
            skipped_files=self.skipped_files,
            seconds=time.perf_counter() - self.started,
            maintenance_seconds=0.0,
        )

    def run(self, draft: Draft, assembler: Assembler) -> IngestCounts:
        with Progress("ingesting", self.rows, "rows") as bar:
            entries = self._entries(assembler, draft.folder, bar.update)
            replaced = draft.append(assembler.batches(entries))
        return self.counts(
            documents=assembler.documents,
            passages=assembler.passages,
            replaced=replaced,
            resumed=draft.journal.reused if draft.journal else 0,
            skipped=self.skipped,
        )

    def _entries(
        self, assembler: Assembler, folder: Path | None, advance: Callable[[int], Any]
    ) -> Iterator[Entry | Batch]:
        """Yield the documents. `advance` hears of rows done; `folder` takes temporary files."""
        for rows in grouped_rows(self.readers, self._stream(), folder):
            if rows.vectors is not None and not rows.margins:
                yield ready_batch(rows.ids, rows.texts, rows.records, rows.vectors)
                advance(len(rows.ids))
                continue
            for part in document_slices(rows):
                id, texts, records = rows.ids[part.start], rows.texts[part], rows.records[part]
                advance(len(texts))
                if rows.vectors is not None and rows.margins:
                    yield Entry(
                        id, *_restore(texts, rows.margins[part]), records, rows.vectors[part]
                    )
                    continue
                kept = [
                    (text, record)
                    for text, record in zip(texts, records, strict=True)
                    if text and text.strip()
                ]
                self.skipped += len(texts) - len(kept)
                if kept:
                    yield assembler.from_texts(
                        id, [text for text, _ in kept], [record for _, record in kept]
                    )
