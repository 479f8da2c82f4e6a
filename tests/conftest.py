import collections
import gc
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import textwrap
import traceback
import warnings
from pathlib import Path

import pytest

import vecsel
from vecsel import jit, progress
from vecsel.cli.main import main
from vecsel.devices import pick_device
from vecsel.search import calibration, routes, tiled

# Test workers start after this, and would wait on each other's spinning threads.
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "HAYSTACK_TELEMETRY_ENABLED": "false",
    "JAX_PLATFORMS": "cpu",  # bm25s imports JAX where it can, which would take most of a GPU
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}
HOTELS = Path(__file__).parent.parent / "indexes" / "hotels" / "policies.parquet"

_NO_NETWORK = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print(event)
        raise OSError("no network in this test")
sys.addaudithook(refuse)
"""


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the checks of faults at full length")


def pytest_collection_modifyitems(items):
    """One worker exports the models while the other compiles the kernels; quick files end a run."""
    first = ["test_models", "test_routes", "test_classifier", "test_docs", "test_ray"]
    items.sort(key=lambda item: [*first, item.path.stem].index(item.path.stem))


@pytest.fixture
def rounds(request):
    """Chooses between a quick size and the one for --long."""
    return lambda quick, long: long if request.config.getoption("--long") else quick


class Route:
    """Lowers the thresholds so that a small index takes one route, and counts the calls.

    The route "gpu" runs on a GPU if there is one, and otherwise on torch's CPU tensors.
    """

    def __init__(self, name, monkeypatch):
        self.name, self.calls = name, collections.Counter()
        self.recall = 1.0 if name == "exact" else 0.99
        monkeypatch.setattr(routes, "EXACT_ROWS", 10**9 if name == "exact" else 0)
        if name == "graph":
            monkeypatch.setattr(routes, "GRAPH_ROWS", 2000)
            monkeypatch.setattr(routes, "ROWS_PER_ESTIMATE", 1)
            monkeypatch.setattr(routes, "_TILE_GAIN", 1)
            monkeypatch.setattr(calibration, "ROWS_PER_ESTIMATE", 1)
        if name == "signs":
            monkeypatch.setattr(routes, "SIGN_DIMENSIONS", 0)
            monkeypatch.setattr(tiled, "TILED_QUERIES", 10**9)
        monkeypatch.setattr(routes, "SIGN_ROWS", 0 if name == "signs" else 10**9)
        if name == "gpu":
            self.recall, self.device = 1.0, "cuda" if pick_device("auto") == "cuda" else "cpu"
            monkeypatch.setattr(routes, "GPU_ROWS", 0)
            monkeypatch.setattr(routes, "search_device", lambda device: self.device)
        functions = {
            "exact": "search_exactly",
            "scan": "scan_batch",
            "graph": "walk",
            "gpu": "search_lists",
        }
        for route, function in functions.items():
            monkeypatch.setattr(routes, function, self._counted(route, getattr(routes, function)))
        monkeypatch.setattr(routes.Sifter, "sift", self._counted("signs", routes.Sifter.sift))

    def _counted(self, route, function):
        def call(*arguments):
            self.calls[route] += 1
            return function(*arguments)

        return call


@pytest.fixture(params=["exact", "scan", "signs", "graph", "gpu"])
def route(request, monkeypatch):
    route = Route(request.param, monkeypatch)
    yield route
    assert route.calls[route.name], "the test never took its route"


@pytest.fixture(autouse=True)
def _maintenance_never_fails_unseen(caplog):
    yield
    assert not [
        record.message
        for record in caplog.get_records("call")
        if record.name == "vecsel" and record.levelname == "WARNING"
    ]


@pytest.fixture(autouse=True)
def _fixed_kernels_get_one_set_of_types(monkeypatch):
    monkeypatch.setattr(jit.FixedKernel, "checked", True)
    yield
    for fixed in jit.FIXED_KERNELS:
        names = {", ".join(map(str, kinds)) for kinds in fixed.dispatcher.signatures}
        assert len({name.replace("readonly ", "") for name in names}) <= 1


@pytest.fixture(autouse=True)
def _no_output_depends_on_time(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", float("inf"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ïndex 索引 #1?.vecsel"


@pytest.fixture(params=["memory", "disk"])
def index(request, path):
    with vecsel.Index(path if request.param == "disk" else None) as index:
        yield index


@pytest.fixture(scope="session")
def hotels():
    """The example corpus. Tests only read it."""
    index = vecsel.Index()
    index.ingest(HOTELS, id="id")
    return index


def run_python(code, *arguments, under=(), offline=False, **options):
    """Run code in a fresh process, and return what it prints."""
    code = _NO_NETWORK * offline + textwrap.dedent(code)
    command = [*under, sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def forked(work, *arguments):
    """Start work in a child, which is quick since it inherits the compiled kernels."""

    def run():
        gc.freeze()  # other tests' garbage holds native objects whose threads are not here
        work(*arguments)

    child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    return child


def in_child(work, *arguments):
    """Return what work returns in a child, where a crash or a hang fails only this test."""
    answers, writer = multiprocessing.Pipe(False)

    def run():
        try:
            writer.send((work(*arguments), None))
        except BaseException:
            writer.send((None, traceback.format_exc()))

    child = forked(run)
    writer.close()
    try:
        assert answers.poll(240), "it hung"
        result, error = answers.recv()
    except EOFError:
        child.join()
        pytest.fail(f"it crashed with the status {child.exitcode}")
    finally:
        child.kill()
        child.join()
    assert error is None, error
    return result


def unshared(*options):
    """Return the start of a command that runs in new Linux namespaces, or skip the test."""
    command = ["unshare", *options]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("needs user namespaces")
    return command


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder of its own. A failure must be one line."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        if status:
            assert not out
            assert err.count("\n") == 1
            raise RuntimeError(err)
        return json.loads(out) if "--json" in arguments else out

    return run
