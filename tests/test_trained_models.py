"""Trained models on disk, in an index, and through the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from conftest import run_python
from topics import QUICK, topic_texts

import vecsel
from vecsel import Document, NetVLADEncoder, PrototypeClassifier
from vecsel.cli.main import main

TRAIN, TEST = topic_texts(40), topic_texts(40, seed=1)
OPTIONS = [
    part for name, value in QUICK.items() for part in (f"--{name.replace('_', '-')}", str(value))
]


@pytest.fixture(scope="module")
def classifier():
    return PrototypeClassifier(**QUICK).fit(*TRAIN)


@pytest.fixture(scope="module")
def other():
    return NetVLADEncoder(**QUICK, random_state=1).fit(*TRAIN)


def test_a_model_is_json_and_safetensors(classifier, other, path):
    other.save(path)
    with pytest.raises(vecsel.ModelError, match="no classes"):
        PrototypeClassifier.load(path)
    classifier.save(path)
    (weights,) = path.glob("*.safetensors")
    assert safetensors.numpy.load_file(weights)["projection"].shape == (32, 4 * 96)
    assert json.loads((path / "model.json").read_bytes())["vecsel_format"] == 1
    np.testing.assert_array_equal(
        PrototypeClassifier.load(path).predict_proba(TEST[0]), classifier.predict_proba(TEST[0])
    )
    np.testing.assert_array_equal(
        NetVLADEncoder.load(path).transform(TEST[0]), classifier.encoder_.transform(TEST[0])
    )


@pytest.mark.parametrize("failing", [".safetensors", ".json"])
def test_a_failed_save_leaves_the_last_model(classifier, other, path, monkeypatch, failing):
    classifier.save(path)
    replace = Path.replace

    def full(self, target):
        if target.suffix == failing:
            raise OSError("no space left")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(vecsel.StorageError, match="no space"):
        other.save(path)
    assert PrototypeClassifier.load(path).score(*TEST) > 0.9


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        ("*.safetensors", lambda data: data[:100], "damaged"),
        ("*.safetensors", None, "damaged"),
        ("*.json", lambda data: data.replace(b'"law"', b'"lax"'), "damaged"),
        ("*.json", lambda data: data[:100], "damaged"),
        ("*.json", lambda data: data.replace(b'format":1', b'format":2'), "upgrade vecsel"),
        ("*.json", lambda data: b"[]", "not a vecsel model"),
        ("*.json", None, "no vecsel model"),
    ],
)
def test_damage_is_named(classifier, path, pattern, change, message):
    classifier.save(path)
    (file,) = path.glob(pattern)
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(vecsel.StorageError, match=message):
        PrototypeClassifier.load(path)


@pytest.mark.parametrize("name", ["notes.txt", "model.json"])
def test_saving_never_harms_other_files(classifier, tmp_path, name):
    (tmp_path / name).write_text("{}")
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(vecsel.FormatError):
            classifier.save(target)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["{}"]


def documents():
    return [
        Document(str(row), f"{text}. And then. More.", metadata={"topic": label})
        for row, (text, label) in enumerate(zip(*TEST, strict=True))
    ]


def test_an_index_keeps_its_encoder_and_finds_whole_documents(classifier, path, tmp_path):
    encoder, query = classifier.encoder_, TRAIN[0][0]
    with vecsel.Index(path, model=encoder) as index:
        index.add(documents())
    vectors = encoder.transform([one.text for one in documents()])
    (vector,) = encoder.transform([query])
    scores = vectors @ (vector * vectors.var(axis=0) / vectors.var(axis=0).max())
    with vecsel.Index(shutil.move(path, tmp_path / "moved"), readonly=True) as index:
        hits = index.search(query)
        np.testing.assert_allclose([hit.score for hit in hits], np.sort(scores)[:-11:-1], atol=1e-5)
        assert {hit.metadata["topic"] for hit in hits} == {TRAIN[1][0]}
        assert hits[0].text == documents()[scores.argmax()].text
        hits = index.search(query, where={"topic": "sea"}, mode="hybrid", weighting="local")
        assert [hit.metadata["topic"] for hit in hits] == ["sea"] * 10
        assert index.info()["passages"] == 120
        with pytest.raises(vecsel.InputError, match="no word that the model knows"):
            index.search("xylophone")


def test_an_index_is_tied_to_the_encoder_as_it_was(other, path):
    encoder = NetVLADEncoder(**QUICK).fit(*TRAIN)
    with vecsel.Index(model=encoder) as index, vecsel.Index(path, model=encoder):
        expected = encoder.transform(["cow. judge"])
        encoder.set_params(random_state=5).fit(*TRAIN)
        index.add(Document("a", "cow. judge"))
        np.testing.assert_allclose(index.get("a").vectors, expected, atol=1e-6)
        index.add(Document("b", "The cow was old.\n\nThe judge was new."), split="paragraph")
        assert len(index.get("b").passages) == 2
    for model in (other, "all-MiniLM-L6-v2"):
        with pytest.raises(vecsel.ModelError, match="belongs to"):
            vecsel.Index(path, model=model)
    assert len(list(path.glob("encoder-*"))) == 1


def test_only_a_fitted_encoder_makes_an_index(classifier, path):
    with pytest.raises(vecsel.NotFittedError):
        vecsel.Index(path, model=NetVLADEncoder())
    with pytest.raises(vecsel.InputTypeError, match="encoder_"):
        vecsel.Index(path, model=classifier)
    assert not path.exists()


def test_an_export_needs_its_own_encoder_for_text(classifier, other, path, tmp_path):
    index, file = vecsel.Index(model=classifier.encoder_), tmp_path / "export.parquet"
    index.add(documents())
    index.export(file)
    with pytest.raises(vecsel.ModelError, match="encoded by"):
        vecsel.Index(model=other).ingest(file)
    with vecsel.Index(path) as copy:
        copy.ingest(file)
        with pytest.raises(vecsel.ModelError, match="lacks the NetVLAD encoder"):
            copy.search("cow")
    vecsel.Index(path, model=classifier.encoder_).close()
    assert vecsel.Index(path).search("cow") == index.search("cow")


def test_vector_search_in_such_an_index_imports_no_torch(classifier, path):
    vecsel.Index(path, model=classifier.encoder_).add(documents())
    script = """
        import sys, vecsel.cli.main
        print(len(vecsel.Index(sys.argv[1]).search([1] * 32)), "torch" in sys.modules)
        """
    assert run_python(script, path) == "10 False\n"


@pytest.fixture
def run(classifier, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    classifier.save("saved")
    for name, (texts, labels) in {"train": TRAIN, "test": TEST}.items():
        columns = {"Text": [*texts, None, "cow"], "LABEL": [*labels, "sea", " "]}
        pq.write_table(
            pa.table(columns | {"id": [f"00{row}" for row in range(122)]}), f"{name}.parquet"
        )

    def run(*arguments, status=0):
        try:
            assert main(arguments) == status
        except SystemExit as stop:
            if stop.code != status:
                raise
        printed = capsys.readouterr()
        return (
            printed.err
            if status
            else json.loads(printed.out)
            if "--json" in arguments
            else printed.out
        )

    return run


def test_the_commands_give_what_python_does(classifier, run):
    summary = run("train", "model", "train.parquet", *OPTIONS, "--json")
    assert (
        summary["documents"],
        summary["skipped_without_text"],
        summary["skipped_without_label"],
    ) == (120, 1, 1)
    rows = run("classify", "model", "test.parquet", "--id", "id", "--json")
    assert [row["label"] for row in rows[:120]] == classifier.predict(TEST[0]).tolist()
    np.testing.assert_allclose(
        [row["probability"] for row in rows[:120]],
        classifier.predict_proba(TEST[0]).max(axis=1),
        atol=1e-5,
    )
    assert rows[120] == {"id": "00120", "label": None, "probability": None}
    run("classify", "model", "test.parquet", "--id", "id", "--output", "out.parquet")
    assert pq.read_table("out.parquet").to_pylist() == rows
    report = run(
        "classify", "model", "test.parquet", "--label", "label", "--plot", "a.svg", "--json"
    )
    assert (report["accuracy"], report["skipped"]) == (classifier.score(*TEST), 2)
    assert Path("a.svg").exists()
    assert "mean recall" in run("classify", "model", "test.parquet", "--label", "label")


def test_one_string_is_classified_and_explained(classifier, run):
    shown = run(
        "classify", "saved", "--string", "cow \x1b[2J barn", "--explain", "--html", "a.html"
    )
    assert shown.startswith("label  farm")
    assert "\x1b" not in shown
    assert "barn" in Path("a.html").read_text()
    result = run(
        "classify", "saved", "--string", "жжж", "--otherwise", "none", "--explain", "--json"
    )
    assert (result["label"], len(result["classes"]), result["words"][0]["weight"]) == ("none", 3, 0)


def test_labels_in_a_file_may_be_padded_or_in_another_case(run):
    def write(labels):
        pq.write_table(pa.table({"text": TEST[0], "label": labels}), "odd.parquet")

    write([f" {label.upper()} " for label in TEST[1]])
    assert run("classify", "saved", "odd.parquet", "--label", "label", "--json")["accuracy"] > 0.9
    write([label + " " * (row % 2) for row, label in enumerate(TEST[1])])
    assert run("train", "new", "odd.parquet", *OPTIONS, "--json")["classes"] == 3
    write(["Farm", *TEST[1][1:]])
    assert "letter case" in run("train", "new", "odd.parquet", status=1)


@pytest.mark.parametrize(("otherwise", "expected"), [("-1", [0, -1]), ("other", ["0", "other"])])
def test_the_type_of_a_label_does_not_depend_on_the_text(run, otherwise, expected):
    PrototypeClassifier(**QUICK).fit(TRAIN[0], [0, 1, 2] * 40).save("numbered")
    options = ["--otherwise", otherwise, "--json"]
    results = [
        run("classify", "numbered", "--string", text, *options) for text in (TRAIN[0][0], "жж")
    ]
    assert [result["label"] for result in results] == expected


def test_ingest_takes_a_trained_model(run):
    run("ingest", "index", "test.parquet", "--model", "saved", "--id", "id")
    shutil.rmtree("saved")
    assert (
        run("search", "index", TEST[0][5], "--weighting", "none", "--json")[0]["document_id"]
        == "005"
    )


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("train new train.parquet --label topic", 1, "no label column 'topic'"),
        ("train new train.parquet --steps 0", 1, "steps=0"),
        ("train . train.parquet", 1, "holds other files"),
        ("classify new test.parquet", 1, "no vecsel model"),
        ("classify saved test.parquet --output test.parquet", 1, "one of the sources"),
        ("classify saved test.parquet --otherwise x --rate 2", 1, "rate=2"),
        ("classify saved test.parquet --label id", 1, "a class of this model"),
        ("classify saved test.parquet --rate 0.5", 2, "--rate needs --otherwise"),
        ("classify saved", 2, "either a SOURCE or --string"),
        ("classify saved test.parquet --plot a.png", 2, "--plot needs --label"),
    ],
)
def test_a_mistake_gives_one_line(run, command, status, message):
    (line,) = run(*command.split(), status=status).splitlines()
    assert message in line
    assert not Path("new").exists()
