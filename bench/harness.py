"""What all benchmarks share: places, timing, and reports as JSON and as a table."""

import json
import multiprocessing
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs

CACHE = Path(os.environ.get("VECSEL_BENCH_CACHE") or platformdirs.user_cache_dir("vecsel-bench"))
RESULTS = Path(__file__).parent / "results"
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
SEED = 0
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NO_TELEMETRY = dict.fromkeys(
    ("HF_HUB_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY"), "1"
)
_PACKAGES = {
    "vecsel",
    "faiss-cpu",
    "rabitqlib",
    "turbovec",
    "usearch",
    "zvec",
    "lancedb",
    "chromadb",
    "bm25s",
    "tantivy",
    "numba",
    "numpy",
    "openvino",
    "torch",
    "sentence-transformers",
}

Row = dict[str, Any]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def race(
    works: Mapping[Any, Callable[[], Any]], rounds: int = 7, *, warm: bool = True
) -> dict[Any, float]:
    """Return each work's median seconds. They take turns, so that a noisy minute hits all alike."""
    seconds: dict[Any, list[float]] = {name: [] for name in works}
    for _ in range(rounds + warm):
        for name, work in works.items():
            time.sleep(0.05)  # let the last library's threads stop spinning
            seconds[name].append(timed(work)[0])
    return {name: statistics.median(times[warm:]) for name, times in seconds.items()}


def own_memory(figure: str = "RssAnon") -> int:
    """Return this process's memory in bytes, by default without mapped files (Linux)."""
    return 1024 * int(re.findall(rf"{figure}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.findall(r"^(?:model name|cpu family|CPU part)\s*: (.*)", text, re.MULTILINE)[:2]
    features = sorted(
        set(re.findall(r"\b(avx2|avx512_vnni|avx512_bf16|amx_bf16|asimddp|bf16)\b", text))
    )
    return " ".join([platform.machine(), *(name or [platform.processor()]), *features])


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)


def report(name: str, settings: Row, **tables: list[Row]) -> None:
    """Write `name`.json and `name`.md under bench/results, and print the tables."""
    versions = {
        found.name: found.version for found in metadata.distributions() if found.name in _PACKAGES
    }
    run = {
        **settings,
        "processor": _processor(),
        "threads": THREADS,
        "seed": SEED,
        "versions": versions,
    }
    lines = [json.dumps(run)]
    for title, rows in tables.items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = [
            columns,
            ["---"] * len(columns),
            *([_cell(row.get(column)) for column in columns] for row in rows),
        ]
        lines += ["", f"## {title}", "", *(f"| {' | '.join(line)} |" for line in cells)]
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps({**run, **tables}, indent=1))
    (RESULTS / f"{name}.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))
