"""SIGKILL and Ctrl-C at random moments of each kind of write."""

import collections
import itertools
import os
import time

import ledger
import numpy as np
from conftest import forked, run_python

import vecsel
from vecsel.search.routes import Router
from vecsel.store.draft import Draft

PHASES = ("add", "replace", "delete", "ingest", "merge", "graph")


def writes(state, seed):
    """Yield an endless run of writes, which follows from the state and the seed."""
    random = np.random.default_rng(seed)
    for revision in itertools.count(1000 * seed):
        kind = str(random.choice([*PHASES[:4] * 2, "optimize"]))
        count = int(random.choice([1, 2, 40]))
        kind = "delete" if len(state) > 300 else "ingest" if len(state) < 130 else kind
        ids = ledger.named(f"{revision}-", count)
        if kind in ("replace", "delete", "ingest") and state:
            known = random.permutation(sorted(state))[:count].tolist()
            ids = known + ids * (kind == "ingest")
        write = kind, ids * (kind != "optimize"), revision
        yield write
        state = ledger.after(state, *write)


def write_and_report(path, state, seed, pipe):
    """Report each phase as it starts, "end" as it ends, and "done" once a write has returned."""

    def reported(phase, function):
        def call(*arguments):
            os.write(pipe, f"{phase}\n".encode())
            function(*arguments)
            os.write(pipe, b"end\n")

        return call

    Draft.merge = reported("merge", Draft.merge)
    Router.build_graph = reported("graph", Router.build_graph)
    index = vecsel.Index(path)
    for write in writes(state, seed):
        reported(write[0], ledger.apply)(index, *write)
        os.write(pipe, b"done\n")


def kill_during(phase, path, state, seed, seconds, reader):
    """Return the writer's reports. `seconds` learns how long each phase takes."""
    reading, writing = os.pipe()
    child, reports, begun = forked(write_and_report, path, state, seed, writing), [], []
    os.close(writing)
    with open(reading) as lines:
        for line in map(str.strip, lines):
            reports.append(line)
            if line == "end":
                name, start = begun.pop()
                seconds[name].append(time.perf_counter() - start)
            elif line != "done":
                begun.append((line, time.perf_counter()))
            if reader is not None and len(reports) == 1:
                # It keeps SQLite's shared memory alive, so that the log is not read afresh.
                list(reader)
            if line == phase:
                break
        time.sleep(np.random.default_rng(seed).uniform() * np.median(seconds[phase] or [0.002]))
        child.kill()
        child.join()
        assert child.exitcode == -9
        return reports + lines.read().split()


def phase_at_death(reports):
    begun = ["between writes"]
    for line in reports:
        if line == "end":
            begun.pop()
        elif line != "done":
            begun.append(line)
    return begun[-1]


def test_a_kill_loses_no_acknowledged_write_and_leaves_no_half(
    monkeypatch, path, rounds, record_property
):
    ledger.shrink(monkeypatch)
    state, seconds, hit = ledger.filled(path), collections.defaultdict(list), collections.Counter()
    reader = vecsel.Index(path, readonly=True)
    assert ledger.read(reader) == state
    for seed, phase in zip(range(1, rounds(18, 500) + 1), itertools.cycle(PHASES)):
        reports = kill_during(phase, path, state, seed, seconds, reader if seed % 5 else None)
        run = writes(state, seed)
        for write in itertools.islice(run, reports.count("done")):
            state = ledger.after(state, *write)
        landed, found = ledger.after(state, *next(run)), ledger.reopened(path)
        assert found in (state, landed)
        assert set(reader) == set(found)
        # A commit that was killed during its sync shows only once the log is read afresh.
        reader.close()
        reader = vecsel.Index(path, readonly=True)
        state = ledger.read(reader)
        assert state in (found, landed)
        hit.update([f"kills in {phase_at_death(reports)}", "kills"])
    with vecsel.Index(path) as index:
        index.add(ledger.document("last", 0))
        assert len(list(path.glob("*.segment"))) <= index.info()["segments"]
    assert not list(path.glob(".*"))
    for figure in sorted(hit.items()):
        record_property(*figure)


INTERRUPTED = """
import faulthandler, signal, sys, pathlib, ledger, numpy as np, vecsel
from concurrent.futures import ThreadPoolExecutor
from vecsel.store.lock import writer_lock
faulthandler.dump_traceback_later(300, exit=True)
signal.signal(signal.SIGALRM, signal.default_int_handler)
path, random, count = pathlib.Path(sys.argv[1]), np.random.default_rng(0), 0
index = vecsel.Index(path)
index.add(documents := [ledger.document(id, 0) for id in "ab"])
for _ in range(int(sys.argv[2])):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
        for _ in range(200):  # Python drops an interrupt that lands in a finaliser
            index.add(documents)
    except KeyboardInterrupt as error:
        kept, count = error, count + 1
    writer_lock(path, wait=False).close()
ThreadPoolExecutor().submit(index.add, documents).result()  # this thread has kept no lock
assert ledger.read(index) == {"a": 0, "b": 0}
print(count)
"""


def test_ctrl_c_at_any_moment_leaves_no_lock_held(path, rounds, record_property):
    """A prompt keeps the last traceback, and with it whatever the stopped frames hold."""
    places = [os.path.dirname(ledger.__file__), os.path.dirname(vecsel.__path__[0])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(places)}
    count = int(run_python(INTERRUPTED, path, rounds(400, 5000), env=environment))
    assert ledger.reopened(path) == {"a": 0, "b": 0}
    assert count > 0.98 * rounds(400, 5000)
    record_property("interrupts", count)
