"""Files that were cut, changed or removed, by accident or by design."""

import collections
import contextlib
import os
import shutil
import sqlite3
import time

import ledger
import numpy as np
import orjson
import pytest
from conftest import Route, in_child

import vecsel
from vecsel.search import routes
from vecsel.store import arrays, tables

CATALOGUE = "catalogue.sqlite"
QUERIES = np.random.default_rng(0).normal(size=(3, ledger.DIMENSION))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("damage") / "index"
    with pytest.MonkeyPatch.context() as patch:
        ledger.shrink(patch)
        patch.setattr("vecsel.search.calibration.ROWS_PER_ESTIMATE", 1)
        state = ledger.filled(path)
        with vecsel.Index(path) as index:
            ledger.apply(index, *(write := ("add", ledger.named("c", 150), 7)))
            ledger.apply(index, *(last := ("add", ["c1", "c2"], 8)))
    return path, ledger.after(ledger.after(state, *write), *last)


@pytest.fixture
def stored(original, monkeypatch, path):
    """A copy of the original at `path`, and its state."""
    Route("graph", monkeypatch)
    ledger.shrink(monkeypatch)
    shutil.copytree(original[0], path)
    return original[1]


def read_everything(path):
    """Return each read's result, or the error of ours that it raised."""
    results = []
    with vecsel.Index(path, readonly=True) as index:
        for read in (
            lambda: ledger.read(index),
            lambda: list(index.search_many(QUERIES, recall=1.0)),
            lambda: index.search(QUERIES[0], where={"revision": 7}, distinct=True, recall=1.0),
            lambda: index.search(QUERIES[0], document="c7", weighting="local"),
            lambda: index.search("word3 word4 says", mode="keyword"),
            lambda: index.search("word3", mode="keyword", document="c7"),
            lambda: len(list(index.search_many(QUERIES))),
            lambda: len(list(index.search_many(QUERIES, weighting="local", distinct=True))),
            lambda: index.export(path.parent / "out.parquet"),
            lambda: index.verify()["documents"],
        ):
            try:
                results.append(read())
            except vecsel.VecselError as error:
                results.append(error)
    return results


def spoil(file, random):
    data, way = bytearray(file.read_bytes()), random.integers(8)
    start = random.integers(len(data))
    if way == 0:
        file.unlink()
    elif way == 1:
        os.truncate(file, start * random.integers(2))
    else:
        size = min(1 if way < 6 else random.integers(1, 4096), len(data) - start)
        noise = random.integers(1, 256, size, np.uint8)
        data[start : start + size] = bytes(np.frombuffer(data, np.uint8)[start:][:size] ^ noise)
        file.write_bytes(data)


def test_damage_to_any_file_is_named_or_changes_nothing(
    original, stored, path, rounds, record_property
):
    expected = read_everything(path)
    assert expected[0] == stored
    names = sorted(file.name for file in original[0].iterdir() if file.stat().st_size)
    assert {name.split(".")[-1] for name in names} >= {"segment", "graph", "terms", "sqlite"}

    def trials(seeds):
        counts = collections.Counter()
        for seed in seeds:
            random = np.random.default_rng(seed)
            name = str(random.choice([*names, CATALOGUE, CATALOGUE]))
            shutil.rmtree(path)
            spoil(shutil.copytree(original[0], path) / name, random)
            # A large segment is searched unchecked, and then only has to do no harm.
            routes.CHECKED_BYTES = 0 if (trusting := seed % 2) else 1 << 30
            try:
                results = read_everything(path)
            except vecsel.VecselError as error:
                results = [error]
            errors = [result for result in results if isinstance(result, Exception)]
            if errors:
                assert name.endswith((".segment", ".sqlite")), (seed, errors)
                assert isinstance(results[-1], vecsel.StorageError), (seed, errors)
                assert name in str(results[-1]) or name == CATALOGUE, (seed, errors)
            else:
                assert not name.endswith(".segment"), seed
            for result, right in zip(results[:1] if trusting else results, expected, strict=False):
                assert isinstance(result, Exception) or result == right, seed
            counts["damage named" if errors else "damage with no effect"] += 1
        return counts

    seeds = np.array_split(range(rounds(120, 5000)), rounds(1, 25))
    counts = sum((in_child(trials, some) for some in seeds), collections.Counter())
    assert len(counts) == 2
    for figure in counts.items():
        record_property(*figure)


def test_verify_finds_every_changed_byte_of_a_segment(monkeypatch, path, rounds, record_property):
    monkeypatch.setattr("vecsel.store.files.INLINE_BYTES", 0)
    with vecsel.Index(path) as index:
        index.add([ledger.document(id, 2) for id in "ac"])
    (file,) = path.glob("*.segment")
    data, places = file.read_bytes(), range(0, file.stat().st_size, rounds(11, 1))
    with vecsel.Index(path, readonly=True) as index, file.open("r+b", buffering=0) as opened:
        for place in places:
            os.pwrite(opened.fileno(), bytes([data[place] ^ 1]), place)
            with pytest.raises(vecsel.FormatError, match=file.name):
                index.verify()
            os.pwrite(opened.fileno(), data[place : place + 1], place)
        assert index.verify()["documents"] == 2
    record_property("changed bytes found", len(places))


def edit(path, *statements):
    with contextlib.closing(sqlite3.connect(path / CATALOGUE)) as connection, connection:
        return [connection.execute(*statement).fetchall() for statement in statements]


@pytest.mark.parametrize(
    "place",
    [
        "settings.json",
        "state.segments",
        "state.moments",
        "inline_segments.data",
        "tombstones.documents",
    ],
)
def test_verify_finds_a_changed_byte_in_the_catalogue(stored, path, place):
    table, column = place.split(".")
    with vecsel.Index(path) as index:
        index.delete(["c9", "c10"])
        ((row, data),) = edit(path, [f"SELECT rowid, {column} FROM {table} LIMIT 1"])[0]
        for at in range(0, len(data), len(data) // 10 + 1):
            changed = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
            edit(path, [f"UPDATE {table} SET {column} = ? WHERE rowid = ?", [changed, row]])
            with pytest.raises(vecsel.FormatError, match=CATALOGUE):
                index.verify()


@pytest.mark.parametrize("keep", [None, 0, 5000])
def test_commits_that_are_lost_with_the_log_are_noticed(path, tmp_path, keep):
    with vecsel.Index(path) as index:
        for number in range(3):
            index.add(np.full((9000, 16), number))
        index.add(np.ones((1, 16)))
        copy = shutil.copytree(path, tmp_path / "crashed")
    log, segments = copy / f"{CATALOGUE}-wal", set(copy.glob("*.segment"))
    log.unlink() if keep is None else os.truncate(log, keep)
    with pytest.raises(vecsel.FormatError, match=r"-wal file, ends at commit.* were made"):
        vecsel.Index(copy)
    assert set(copy.glob("*.segment")) == segments
    (copy / "last.commit").unlink()
    assert vecsel.Index(copy).verify()["documents"] == 9000 * 3


def test_a_backup_that_is_copied_over_a_crashed_index_restores_it(stored, path, tmp_path):
    with vecsel.Index(path) as index:
        index.delete("c7")
        crashed = shutil.copytree(path, tmp_path / "crashed")
    with vecsel.Index(shutil.copytree(crashed, tmp_path / "backup")) as index:
        index.add(ledger.document("c7", 7))
    shutil.copytree(index.path, crashed, dirs_exist_ok=True)
    assert ledger.reopened(crashed) == stored


@pytest.mark.parametrize("cure", ["delete", "add"])
@pytest.mark.parametrize("array", ["vectors", "text", "records", "spreads"])
def test_damage_is_confined_to_the_documents_that_verify_names(monkeypatch, path, array, cure):
    monkeypatch.setattr(arrays, "BLOCK", 256)
    ledger.shrink(monkeypatch)
    with vecsel.Index(path) as index:
        index.add([ledger.document(f"d{number}", number) for number in range(100)])
    (file,) = path.glob("*.segment")
    data = bytearray(file.read_bytes())
    data[arrays.ArrayFile(bytes(data), "").offsets[array] + 303] ^= 0x7F
    file.write_bytes(data)
    with vecsel.Index(path) as index:
        with pytest.raises(vecsel.FormatError, match=file.name) as caught:
            index.verify()
        lost = caught.value.documents
        assert 0 < len(lost) < 25
        for read in (lambda: index.get(lost[0]), lambda: index.search(QUERIES[0])):
            with pytest.raises(vecsel.FormatError, match="damaged"):
                read()
        assert len([index.get(id, unchecked=True) for id in lost]) == len(lost)
        ledger.apply(index, cure, lost, 0)
        whole = {f"d{number}": number for number in range(100)}
        assert ledger.read(index) == ledger.after(whole, cure, lost, 0)
        assert index.verify()["damaged_caches"] == ()


@pytest.mark.parametrize("kind", ["graph", "terms"])
@pytest.mark.parametrize("cure", ["verify", "write"])
def test_a_damaged_cache_is_rebuilt(stored, path, kind, cure):
    file = max(path.glob(f"*.{kind}"), key=os.path.getsize)
    file.write_bytes(b"oops" + file.read_bytes()[4:])
    with vecsel.Index(path, readonly=True) as reader, vecsel.Index(path) as index:
        assert reader.verify()["damaged_caches"] == (file.name,)
        assert len(reader.search(QUERIES[0])) == 10
        if cure == "verify":
            assert index.verify()["rebuilt_caches"] == (file.name,)
        else:
            index.delete("c3")
        assert reader.verify()["damaged_caches"] == ()
        assert reader.info()["graphs"] == index.info()["graphs"] > 0


@pytest.mark.parametrize("kind", ["segment", "graph", "terms", "commit"])
@pytest.mark.parametrize("way", ["cut", "overwritten"])
def test_a_file_that_changes_while_it_is_open_does_no_harm(stored, path, kind, way):
    def work():
        index = vecsel.Index(path)
        results, errors = index.search_many(QUERIES), 0
        index.search("word3", mode="keyword")
        for file in path.glob(f"*.{kind}"):
            with file.open("r+b") as opened:
                size = file.stat().st_size
                opened.truncate() if way == "cut" else opened.write(b"\x7f" * size)
        for read in (
            lambda: results[0],
            lambda: index.search(QUERIES[0]),
            lambda: index.search(QUERIES[0], document="c7"),
            lambda: index.search("word3", mode="keyword"),
            lambda: index.get("c7"),
        ):
            try:
                read()
            except vecsel.VecselError:
                errors += 1
        return errors

    assert (in_child(work) > 0) == (kind == "segment")


def forge(path, file, random):
    """Change an array, and make every checksum fit."""
    found = arrays.ArrayFile(file.read_bytes(), "")
    contents = {name: array.copy() for name, array in found.arrays.items()}
    name = random.choice([name for name in contents if name != "owner" and contents[name].size])
    values = contents[name].reshape(-1)
    if random.integers(5) == 0:
        contents[name] = contents[name][: random.integers(len(contents[name]))]
    else:
        odd = (
            [np.nan, np.inf, -1e38, 0] if values.dtype.kind == "f" else [-1, 0, 7, 2**31 - 1, 2**62]
        )
        places = random.integers(len(values), size=random.choice([1, 30, len(values)]))
        values[places] = random.choice(odd, len(places)).astype(values.dtype)
    with file.open("wb") as opened:
        writer = arrays.ArrayWriter(opened.write)
        for name, array in contents.items():
            writer.add(name, array.dtype.str.strip("|"), array)
        writer.finish()
    ((version, segments, moments, _),) = edit(path, ["SELECT * FROM state"])[0]
    checksum = arrays.ArrayFile(file.read_bytes(), "").checksum
    row = version, segments.replace(b"%d" % found.checksum, b"%d" % checksum), moments
    edit(path, ["DELETE FROM state"], ["INSERT INTO state VALUES (?,?,?,?)", tables._sealed(*row)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_forged_file_crashes_no_kernel(original, stored, path, rounds, record_property):
    read_everything(path)

    def trials(seeds):
        for seed in seeds:
            random = np.random.default_rng(seed)
            shutil.rmtree(path)
            shutil.copytree(original[0], path)
            kind = ("segment", "graph", "terms")[seed % 3]
            forge(path, max(path.glob(f"*.{kind}"), key=os.path.getsize), random)
            searches = [(query, "dense") for query in QUERIES] + [("word3 says", "keyword")]
            for (query, mode), options in zip(searches * 3, FORGED_OPTIONS * 4, strict=True):
                with contextlib.suppress(vecsel.VecselError):
                    vecsel.Index(path, readonly=True).search(query, mode=mode, **options)
        return len(seeds)

    seeds = np.array_split(range(rounds(90, 3000)), rounds(1, 15))
    count = sum(in_child(trials, some) for some in seeds)
    assert count >= 90
    record_property("forged files", count)


FORGED_OPTIONS = [{}, {"weighting": "local", "distinct": True}, {"document": "c7"}]


def test_a_newer_format_is_refused(stored, path):
    edit(path, ["PRAGMA user_version = 99"])
    with pytest.raises(vecsel.FormatError, match=r"format version 99.*upgrade"):
        vecsel.Index(path)


@pytest.mark.parametrize(
    "statements",
    [
        ["CREATE TRIGGER t AFTER UPDATE ON state BEGIN DELETE FROM inline_segments; END"],
        [
            "DROP TABLE state",
            "CREATE VIEW state AS WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) "
            "SELECT count(*), 1, 1, 1 FROM r",
        ],
    ],
)
def test_sql_in_a_catalogue_is_never_run(stored, path, statements):
    edit(path, *([statement] for statement in statements))
    with pytest.raises(vecsel.FormatError, match="tables have changed"):
        vecsel.Index(path)


def store_model(path, name):
    settings = orjson.loads(edit(path, ["SELECT json FROM settings"])[0][0][0]) | {"model": name}
    row = tables._sealed(orjson.dumps(settings))
    edit(path, ["UPDATE settings SET json = ?, checksum = ?", row])


@pytest.mark.parametrize("name", ["netvlad:../../elsewhere", "../model", "a/b/../../c"])
def test_a_stored_model_name_is_no_path_out_of_the_folder(stored, path, name):
    store_model(path, name)
    with pytest.raises(vecsel.FormatError, match="its model is not a name"):
        vecsel.Index(path)


@pytest.mark.parametrize("file", ["modules.json", "config.json"])
def test_code_in_a_stored_models_folder_is_never_run(stored, path, tmp_path, file):
    (folder := path / "model").mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: pass")
    contents = {
        "modules.json": [{"idx": 0, "name": "0", "path": "", "type": "own.Own"}],
        "config.json": {"auto_map": {"AutoConfig": "own.Own", "AutoModel": "own.Own"}},
    }
    (folder / file).write_bytes(orjson.dumps(contents[file]))
    store_model(path, str(folder))
    with pytest.raises(vecsel.ModelError):
        vecsel.Index(path).search("a question")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name",
    [
        "writer.lock",
        "last.commit",
        "unfinished.vectors",
        f"{CATALOGUE}-wal",
        "*.segment",
        CATALOGUE,
    ],
)
@pytest.mark.parametrize("kind", ["link", "pipe"])
def test_a_link_or_a_pipe_in_the_folder_is_refused(stored, path, tmp_path, name, kind):
    (outside := tmp_path / "outside").write_text("mine")
    (file := next(path.glob(name), path / name)).unlink(missing_ok=True)
    file.symlink_to(outside) if kind == "link" else os.mkfifo(file)
    with pytest.raises(vecsel.FormatError, match="link or a device"):
        vecsel.Index(path).optimize()
    assert outside.read_text() == "mine"


def test_a_rollback_journal_is_never_played(stored, path):
    (path / f"{CATALOGUE}-journal").write_bytes(b"x" * 1024)
    with pytest.raises(vecsel.FormatError, match="never writes"):
        vecsel.Index(path)


def test_removing_the_commit_file_of_an_open_index_loses_nothing(path):
    with vecsel.Index(path) as early, vecsel.Index(path, readonly=True) as reader:
        early.add(np.ones((2, 16)))
        assert len(early) == len(reader) == 2
        (path / "last.commit").unlink()
        with vecsel.Index(path) as late:
            late.add(np.ones((9000, 16)))
        with pytest.raises(vecsel.UnknownDocumentError):
            early.delete("absent")  # which ends by removing the files that it does not know
        time.sleep(0.25)
        assert len(reader) == reader.verify()["documents"] == 9002


@pytest.mark.parametrize("name", ["models/mine/typo", "my model", "netvlad:0"])
def test_a_model_name_that_could_not_be_read_back_is_never_stored(path, name):
    with pytest.raises(vecsel.ModelError, match="no model folder"):
        vecsel.Index(path, model=name)
    assert not path.exists()
