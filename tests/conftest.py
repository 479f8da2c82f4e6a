import collections
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import vecsel
from vecsel.search import calibration, routes

HOTELS = Path(__file__).parent.parent / "indexes" / "hotels" / "policies.parquet"


class Route:
    """Lowers the thresholds so that a small index takes one route, and counts the calls."""

    def __init__(self, name, monkeypatch):
        self.name, self.calls = name, collections.Counter()
        self.recall = 1.0 if name == "exact" else 0.99
        monkeypatch.setattr(routes, "EXACT_ROWS", 10**9 if name == "exact" else 0)
        if name == "graph":
            monkeypatch.setattr(routes, "GRAPH_ROWS", 2000)
            monkeypatch.setattr(routes, "ROWS_PER_ESTIMATE", 1)
            monkeypatch.setattr(calibration, "ROWS_PER_ESTIMATE", 1)
        for route, function in {"exact": "search_exactly", "scan": "scan", "graph": "walk"}.items():
            monkeypatch.setattr(routes, function, self._counted(route, getattr(routes, function)))

    def _counted(self, route, function):
        def call(*arguments):
            self.calls[route] += 1
            return function(*arguments)

        return call


@pytest.fixture(params=["exact", "scan", "graph"])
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


def run_python(code, *arguments, **options):
    """Run code in a fresh process, and return what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
