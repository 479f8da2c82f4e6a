"""A whole `vecsel search` process, with warm caches, beside sentence-transformers + FAISS."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import faiss

import vecsel
from bench.corpus import corpus_parser
from bench.harness import MODEL, NO_TELEMETRY, race, report

QUESTION = "How does the kernel decide which process to run next?"
SCRIPT = """
import sys, faiss, sentence_transformers
model = sentence_transformers.SentenceTransformer(sys.argv[1], local_files_only=True)
index = faiss.read_index(sys.argv[2], faiss.IO_FLAG_MMAP_IFC)
print(index.search(model.encode([sys.argv[3]]), 10))
"""


def main() -> None:
    corpus = corpus_parser(__doc__).parse_args().corpus
    corpus.index().close()
    folder, flat_file = corpus.folder / "index.vecsel", corpus.folder / "flat.faiss"
    vecsel.Index(folder, model=MODEL).close()
    # A mapped flat index is the peer's quickest way to one answer: nothing is read twice.
    flat = faiss.IndexFlatIP(corpus.vectors.shape[1])
    flat.add(corpus.vectors)
    faiss.write_index(flat, str(flat_file))
    commands = {
        "vecsel search": [Path(sys.executable).with_name("vecsel"), "search", folder, QUESTION],
        "sentence-transformers + FAISS": [sys.executable, "-c", SCRIPT, MODEL, flat_file, QUESTION],
    }
    run = partial(subprocess.run, env=os.environ | NO_TELEMETRY, capture_output=True, check=True)
    seconds = race({name: partial(run, command) for name, command in commands.items()})
    flat_file.unlink()
    report(
        "startup",
        corpus.settings,
        process=[{"method": name, "seconds": value} for name, value in seconds.items()],
    )


if __name__ == "__main__":
    main()
