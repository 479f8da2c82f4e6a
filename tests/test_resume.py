"""An ingest that was interrupted encodes only what is left."""

import os
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import vecsel
from vecsel.ingest import assemble
from vecsel.text.encoder import Encoder

TEXTS = [f"Room {number} has a view." for number in range(200)]
JOURNAL = "unfinished.vectors"


class Counter:
    """Counts the passages that are encoded, and interrupts once there are `most`."""

    def __init__(self, monkeypatch):
        self.count, self.most, encode = 0, None, Encoder.encode_passages

        def counted(encoder, texts):
            if self.most is not None and self.count >= self.most:
                raise KeyboardInterrupt
            self.count += len(texts)
            return encode(encoder, texts)

        monkeypatch.setattr(assemble, "_ENCODE_ROWS", 20)
        monkeypatch.setattr(Encoder, "encode_passages", counted)

    def ingest(self, index, texts, most=None, ids=None):
        self.count, self.most = 0, most
        table = pa.table({"id": ids or texts, "text": texts})
        if most is None:
            assert index.ingest(table, id="id").resumed + self.count == len(texts)
        else:
            with pytest.raises(KeyboardInterrupt):
                index.ingest(table, id="id")
        return self.count


@pytest.fixture
def counter(monkeypatch):
    return Counter(monkeypatch)


def check_vectors(index):
    expected = Encoder(index.info()["model"], "auto").encode_queries(TEXTS)
    found = np.concatenate([index.get(text).vectors for text in TEXTS])
    assert ((found * expected).sum(axis=1) > 0.9995).all()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_command_resumes_after_a_signal(counter, path, tmp_path, stop):
    pq.write_table(pa.table({"id": TEXTS, "text": TEXTS}), source := tmp_path / "rows.parquet")
    code = f"""if True:
        import os, sys, time
        from vecsel.cli.main import main
        from vecsel.ingest import assemble
        assemble._ENCODE_ROWS, encode = 20, assemble.Encoder.encode_passages
        def stopping(encoder, texts):
            if "120" in texts[0]:
                os.kill(os.getpid(), {int(stop)})
                time.sleep(60)
            return encode(encoder, texts)
        assemble.Encoder.encode_passages = stopping
        sys.exit(main())"""
    command = [sys.executable, "-c", code, "ingest", path, source, "--id", "id"]
    assert subprocess.run(command, capture_output=True).returncode in (130, -9)
    with vecsel.Index(path) as index:
        assert len(index) == 0
        assert counter.ingest(index, TEXTS) == 80
        check_vectors(index)
    assert not (path / JOURNAL).exists()


def test_the_source_may_change_and_other_writes_may_come_between(counter, path):
    with vecsel.Index(path) as index:
        assert counter.ingest(index, TEXTS, 60) == 60
        assert counter.ingest(index, TEXTS, 40) == 40
        assert counter.ingest(index, [f"Other {number}." for number in range(50)]) == 50
        index.delete("Other 1.")
        assert counter.ingest(index, ["A new first row.", *reversed(TEXTS)]) == 101
        check_vectors(index)
    assert not (path / JOURNAL).exists()


def test_one_long_document_resumes_too(counter, path):
    with vecsel.Index(path) as index:
        counter.ingest(index, TEXTS, 100, ["book"] * 200)
        assert counter.ingest(index, TEXTS, None, ["book"] * 200) == 100


def test_an_ingest_that_is_stopped_after_its_commit_encodes_nothing_again(
    counter, monkeypatch, path
):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with vecsel.Index(path) as index:
        with monkeypatch.context() as patch:
            patch.setattr("vecsel.upkeep.build_caches", interrupt)
            counter.ingest(index, TEXTS, 1000)
        assert (len(index), counter.ingest(index, TEXTS)) == (200, 0)


def test_damaged_work_is_done_again(counter, path):
    with vecsel.Index(path) as index:
        counter.ingest(index, TEXTS, 100)
        with (path / JOURNAL).open("r+b") as file:
            os.pwrite(file.fileno(), b"oops", 100)
            file.truncate(os.path.getsize(file.name) - 7)
        assert counter.ingest(index, TEXTS, 2) == 1 + 1
        assert counter.ingest(index, TEXTS) == 100
        check_vectors(index)


def test_optimize_drops_unfinished_work(counter, path):
    with vecsel.Index(path) as index:
        counter.ingest(index, TEXTS, 20)
        assert (path / JOURNAL).exists()
        index.optimize()
        assert not (path / JOURNAL).exists()
