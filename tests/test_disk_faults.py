"""Power cuts and I/O errors, at every step of vecsel.store.disk, and real full disks."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import signal
import sqlite3

import ledger
import numpy as np
import pytest
from conftest import in_child, run_python, unshared

import vecsel
from vecsel.classify.saving import load_state, save_state
from vecsel.store import disk

STEPS = ("create", "write", "sync", "rename", "remove", "commit")
CATALOGUE = "catalogue.sqlite"


def intercept(monkeypatch, hook):
    """Send each step through `hook(step, function, *arguments)`."""
    for step in STEPS:
        function = getattr(disk, step)
        monkeypatch.setattr(disk, step, lambda *given, s=step, f=function: hook(s, f, *given))


class PowerCuts:
    """Collects what a power cut could leave of a folder: only synced bytes, under any of its names.

    A commit is durable if SQLite was told to sync it. `forgotten` is a kind of sync to ignore.
    """

    def __init__(self, folder, forgotten=None):
        self.folder, self.forgotten, self.images = folder, forgotten, set()
        self.linked, self.names, self.contents, self.unsynced, self.held = False, {}, {}, {}, []

    def listing(self):
        paths = self.folder.iterdir() if self.folder.exists() else ()
        return {path.name: path.stat().st_ino for path in paths}

    def __call__(self, step, function, target, *others):
        result = function(target, *others)
        if step == "commit":
            inode = self.listing()[CATALOGUE]
            self.unsynced = {inode: target.serialize()}
            (level,) = target.execute("PRAGMA synchronous").fetchone()
            if level >= 2 and self.forgotten != "commit":
                self.contents |= self.unsynced
        elif step == "sync" and target.is_file() and self.forgotten != "file":
            self.held.append(os.open(target, os.O_RDONLY))  # so that its inode is not used again
            self.contents[target.stat().st_ino] = target.read_bytes()
        elif step == "sync" and target == self.folder and self.forgotten != "folder":
            self.names = self.listing()
        elif step == "sync" and target == self.folder.parent:
            self.linked = self.forgotten != "parent"
        self.note()
        return result

    def note(self):
        old, new = self.names, self.listing()
        removals_only = {name: inode for name, inode in old.items() if name in new}
        for names, early in itertools.product((old, new, removals_only), ({}, self.unsynced)):
            contents = self.contents | early
            image = {name: contents.get(inode, b"") for name, inode in names.items()}
            if "last.commit" in image:  # at worst it is fully up to date
                image["last.commit"] = (self.folder / "last.commit").read_bytes()
            self.images.add(tuple(sorted(image.items())) if self.linked else ())

    def outcomes(self, read, scratch):
        """Return what `read` finds in each image since the last call."""
        found = []
        for image in self.images:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            for name, data in image:
                (scratch / name).write_bytes(data)
            found.append(read(scratch))
        self.images = set()
        return found


def cut_at_every_step(monkeypatch, tmp_path, forgotten=None):
    ledger.shrink(monkeypatch)
    cuts, state, count = PowerCuts(tmp_path / "index", forgotten), {}, 0
    intercept(monkeypatch, cuts)
    with vecsel.Index(cuts.folder) as index:
        for write in ledger.SCRIPT:
            ledger.apply(index, *write)
            before, state = state, ledger.after(state, *write)
            during = cuts.outcomes(ledger.reopened, tmp_path / "image")
            assert all(found in (before, state) for found in during)
            cuts.note()
            assert all(
                found == state for found in cuts.outcomes(ledger.reopened, tmp_path / "image")
            )
            count += len(during)
    return count


def test_a_power_cut_at_any_step_leaves_the_last_commit(monkeypatch, tmp_path, record_property):
    count = cut_at_every_step(monkeypatch, tmp_path)
    assert count > 30
    record_property("power cuts", count)


@pytest.mark.parametrize("forgotten", ["file", "folder", "parent", "commit"])
def test_that_test_notices_a_missing_sync(monkeypatch, tmp_path, forgotten):
    with pytest.raises((AssertionError, vecsel.FormatError)):
        cut_at_every_step(monkeypatch, tmp_path, forgotten)


def test_a_power_cut_while_a_model_is_saved_leaves_one_model_or_the_other(monkeypatch, tmp_path):
    intercept(monkeypatch, cuts := PowerCuts(tmp_path / "model"))
    for number in (1, 2):
        cuts.images.clear()
        save_state(cuts.folder, ({"n": number}, {"weights": np.full(3, number)}))
    assert set(cuts.outcomes(lambda path: load_state(path)[0]["n"], tmp_path / "image")) == {1, 2}


def sqlite_error(name):
    error = sqlite3.OperationalError("disk I/O error")
    error.sqlite_errorname, error.sqlite_errorcode = name, getattr(sqlite3, name)
    return error


class Failing:
    """Fails one step, and all later ones too if the disk is full."""

    def __init__(self):
        self.left, self.full, self.failed = None, False, False

    def __call__(self, step, function, *arguments):
        if self.left is not None:
            self.left -= 1
            if self.left == -1 or (self.left < 0 and self.full and step != "remove"):
                self.failed = True
                if step == "commit":
                    raise sqlite_error("SQLITE_FULL" if self.full else "SQLITE_IOERR_FSYNC")
                code = errno.ENOSPC if self.full else errno.EIO
                raise OSError(code, os.strerror(code))
        return function(*arguments)


@pytest.mark.parametrize("full", [False, True], ids=["one error", "a full disk"])
def test_an_error_at_any_step_leaves_the_last_commit(
    monkeypatch, tmp_path, caplog, full, rounds, record_property
):
    ledger.shrink(monkeypatch)
    intercept(monkeypatch, failing := Failing())
    base, trial, state, count = tmp_path / "base", tmp_path / "trial", {}, 0
    vecsel.Index(base).close()
    for write in ledger.SCRIPT:
        for step in itertools.count(0, rounds(8, 1) if len(write[1]) > 2 or not write[1] else 1):
            shutil.rmtree(trial, ignore_errors=True)
            with vecsel.Index(shutil.copytree(base, trial)) as index:
                failing.left, failing.full, failing.failed = step, full, False
                try:
                    ledger.apply(index, *write)
                    expected = ledger.after(state, *write)
                except vecsel.StorageError as error:
                    assert "No space left" in str(error) or "error" in str(error)  # noqa: PT017
                    expected = state
                failing.left = None
                assert ledger.read(index) == expected
                if not failing.failed:
                    break
                index.add(ledger.document("later", 9))
            assert set(vecsel.Index(trial, readonly=True)) == {*expected, "later"}
            count += 1
        shutil.rmtree(base)
        trial.rename(base)
        state = expected
    assert count > 15
    caplog.clear()  # a cache that cannot be written is only a warning
    record_property("full disks" if full else "I/O errors", count)


def test_a_commit_whose_sync_failed_keeps_its_files_until_the_next(monkeypatch, path):
    """Such a commit may be whole in SQLite's log, and come back after a crash."""

    def fail(connection):
        raise sqlite_error("SQLITE_IOERR_FSYNC")

    with vecsel.Index(path) as index:
        with monkeypatch.context() as patch:
            patch.setattr(disk, "commit", fail)
            with pytest.raises(vecsel.StorageError):
                index.add(np.ones((9000, 16)))
        with pytest.raises(vecsel.UnknownDocumentError):
            index.delete("absent")
        assert (len(index), len(list(path.glob("*.segment")))) == (0, 1)
        index.optimize()
        assert not list(path.glob("*.segment"))


def test_real_write_errors_at_many_sizes_leave_the_last_commit(monkeypatch, path, rounds):
    """The limit on a file's size also reaches SQLite's own writes, which the seam does not."""
    ledger.shrink(monkeypatch)
    state = ledger.filled(path)

    def work(state):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        failures = 0
        for revision, size in enumerate(np.geomspace(10, 400_000, rounds(30, 300))):
            write = "add", ledger.named("c", (1, 9)[revision % 2]), revision
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), -1))
            with vecsel.Index(path) as index:
                try:
                    ledger.apply(index, *write)
                    state = ledger.after(state, *write)
                except vecsel.StorageError:
                    failures += 1
                assert set(index) == set(state)
        return state, failures

    state, failures = in_child(work, state)
    assert ledger.reopened(path) == state
    assert 0 < failures < rounds(30, 300)


def test_a_disk_that_is_really_full_can_be_read_and_then_written_again(tmp_path):
    code = """
        import contextlib, os, subprocess, sys, numpy as np, vecsel
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "none", sys.argv[1]], check=True)
        os.chdir(sys.argv[1])

        def attempt(index, rows):
            try:
                index.add(np.ones((rows, 16)))
            except vecsel.StorageError as error:
                print(str(error).split(": ")[-1])

        with vecsel.Index("index") as index:
            index.add(np.ones((5000, 16)))
            attempt(index, 30_000)
        with contextlib.suppress(OSError), open("filler", "wb") as filler:
            filler.write(bytes(3 << 20))
        with vecsel.Index("index") as index:
            attempt(index, 1)
            print(len(index.search(np.ones(16), 10**6)))
            os.remove("filler")
            attempt(index, 1)
            print(index.verify()["documents"])
        """
    large, small, *counts = run_python(code, tmp_path, under=unshared("-rm")).splitlines()
    assert "No space left" in large
    assert "disk" in small
    assert counts == ["5000", "5001"]


def test_a_writer_stops_when_its_folder_has_been_swapped(path, tmp_path):
    with vecsel.Index(path) as old:
        old.add(np.ones((2, 16)))
        path.rename(tmp_path / "retired")
        with vecsel.Index(path) as new:
            new.add(np.ones((9000, 16)))
        with pytest.raises(vecsel.StorageError, match="replaced while it was open"):
            old.add(np.ones((1, 16)))
    with contextlib.closing(vecsel.Index(path)) as new:
        assert new.verify()["documents"] == 9000
