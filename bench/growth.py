"""Time and memory at one size and at ten times that, each in a fresh process."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import vecsel
from bench.harness import SEED, in_new_process, own_memory, report, timed

_WORDS = "the guest may leave a dog at our desk until noon and pay for breakfast later".split()  # noqa: SIM905
Work = Callable[[], object]


def _words(count: int) -> str:
    return " ".join(random.Random(SEED).choices(_WORDS, k=count))


def _vectors(count: int, dimension: int = 384) -> np.ndarray:
    return np.random.default_rng(SEED).standard_normal((count, dimension), np.float32)


def unpunctuated(index: vecsel.Index, size: int) -> Work:
    text = _words(size // 4)[:size]
    index.add("The model is loaded before the clock starts.")
    return lambda: (index.add(text), index.search("dog"))


def sentences(index: vecsel.Index, size: int) -> Work:
    text = " ".join(f"Room {number} is free." for number in range(size))
    index.add("The model is loaded before the clock starts.")
    return lambda: (index.add(vecsel.Document("a", text)), index.search("7", document="a"))


def passages(index: vecsel.Index, size: int) -> Work:
    document = vecsel.Document("a", passages=[_words(15)] * size, vectors=_vectors(size))
    return lambda: (index.add(document), index.search(np.ones(384), distinct=True), index.get("a"))


def dimensions(index: vecsel.Index, size: int) -> Work:
    vectors = _vectors(5000, size)
    return lambda: (index.add(vectors), index.search_many(vectors[:100]))


def metadata(index: vecsel.Index, size: int) -> Work:
    notes = _words(size // 5)[:size]
    documents = [vecsel.Document(n, vectors=[1], metadata={"n": n, "a": notes}) for n in range(20)]
    return lambda: (index.add(documents), index.search([1], where={"n": 3}))


def filter_values(index: vecsel.Index, size: int) -> Work:
    index.add(vecsel.Document(n, vectors=[1], metadata={"n": n}) for n in range(1000))
    return lambda: index.search([1], where={"n": {"$in": range(size)}})


def hits(index: vecsel.Index, size: int) -> Work:
    index.add(_vectors(200_000, 8))
    return lambda: index.search(np.ones(8), size)


def csv_rows(index: vecsel.Index, size: int) -> Work:
    file, text = Path(index.path).with_name("rows.csv"), _words(15)
    with file.open("w") as opened:
        opened.write("id;text;v;day\n")
        opened.writelines(f"{n};{text};[{n}, 1];{n % 28 + 1}.03.2024\n" for n in range(size))
    return lambda: index.ingest(file, id="id", vector="v")


_CASES = {
    unpunctuated: 1_000_000,
    sentences: 10_000,
    passages: 10_000,
    dimensions: 1600,
    metadata: 900_000,
    filter_values: 90_000,
    hits: 20_000,
    csv_rows: 100_000,
}


def _measure(case: Callable[[vecsel.Index, int], Work], size: int) -> tuple[float, float]:
    # A graph would be built at only one of the two sizes. bench.search times that.
    vecsel.search.routes.GRAPH_ROWS = 10**9
    with tempfile.TemporaryDirectory() as folder:
        for name, scale in (("warm", max(size // 100, 1)), ("timed", size)):
            work = case(vecsel.Index(Path(folder, name)), scale)
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
            before, (seconds, _) = own_memory("VmRSS"), timed(work)
        return seconds, (own_memory("VmHWM") - before) / 1e6


def main() -> None:
    rows = []
    for case, usual in _CASES.items():
        for size in (usual, 10 * usual):
            seconds, memory = in_new_process(_measure, case, size)
            rows.append({"input": case.__name__, "size": size, "s": seconds, "peak, MB": memory})
    report("growth", {}, growth=rows)


if __name__ == "__main__":
    main()
