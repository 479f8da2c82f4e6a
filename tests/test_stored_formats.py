"""What each format version stored still opens, whole."""

import json
import shutil
from pathlib import Path

import pytest

import vecsel
from vecsel.classify import saving
from vecsel.integrations.ray import layout, serving
from vecsel.store import tables

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


@pytest.fixture(params=FIXTURES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "stored")
    return folder, json.loads((folder / "expected.json").read_text())


def test_every_version_has_its_fixtures():
    assert len(FIXTURES) == max(tables.FORMAT_VERSION, saving.FORMAT_VERSION, layout.FORMAT_VERSION)


@pytest.mark.parametrize("source", ["index", "export.parquet"])
def test_an_old_index_or_export_opens_whole_and_takes_writes(stored, source):
    folder, expected = stored
    with vecsel.Index(folder / "index" if source == "index" else None) as index:
        if source != "index":
            index.ingest(folder / source)
        assert list(index) == list(expected["documents"])
        for id, (*values, sums) in expected["documents"].items():
            document = index.get(id)
            assert [document.text, document.passages, document.metadata] == values
            assert document.vectors.sum(axis=1) == pytest.approx(sums, abs=1e-5)
        assert index.search("Can I bring a pet?", 1)[0].text == "Dogs stay free."
        assert index.search("padlocks", mode="keyword", where={"n": 3})[0].passage == 1
        index.add("One more.")
        index.optimize()
        assert index.verify()["documents"] == 5


def test_an_old_classifier_gives_its_old_probabilities(stored):
    folder, expected = stored
    classifier = vecsel.PrototypeClassifier.load(folder / "classifier")
    assert sorted(classifier.classes_) == ["farm", "mixed", "sea"]
    for text, chances in expected["probabilities"].items():
        assert classifier.predict_proba([text])[0] == pytest.approx(chances, abs=1e-3)


def test_old_shards_are_found_where_they_were_put(stored):
    folder, expected = stored
    manifest = layout.Manifest.read(root := layout.Place.of(folder, None))
    place = manifest.shard(root, 1)
    assert place.path == f"{folder}/build-0123456789abcdef/shard-00001"
    shutil.copytree(folder / "index", place.path)
    assert serving.Shard(place, manifest.checksums[1], "cpu").describe()[2] == 4
    assert {id: layout.shard_of(id, 1000) for id in expected["documents"]} == expected["shards"]


def test_verify_covers_an_indexs_own_encoder(stored, path):
    with vecsel.Index(path, model=stored[0] / "classifier") as index:
        index.add("cow barn")
        assert index.verify()["documents"] == 1
        (file,) = path.glob("encoder-*/*.safetensors")
        file.write_bytes(file.read_bytes()[:-1] + b"?")
        with pytest.raises(vecsel.FormatError, match=f"{file.parent.name} is damaged"):
            index.verify()
