"""CSV, TSV, JSON Lines and text files, as people save them."""

import csv
import io
import json
import os

import numpy as np
import pandas as pd
import pytest
from topics import topic_texts

import vecsel

HEADER = ["id", "text", "v", "city", "stars", "price", "open", "day"]
RECORDS = [
    ["007", 'Café "Zoë", 5 €; fine.\nNext line', [1, 0.5], "Köln", 4, 12.5, True, "2024-03-25"],
    ["1.10", "NA", [0, 1], "NA", None, 1000.25, False, "2024-04-03"],
    ["8", "a|b\tc", [2, 2], None, 2, 7.0, None, None],
]


def saved(separator=",", header=HEADER, records=RECORDS, **options):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n", **options).writerows(
        [header, *records]
    )
    return file.getvalue()


def respelled(separator, *pairs):
    text = saved(separator, quoting=csv.QUOTE_ALL)
    for old, new in pairs:
        text = text.replace(f'"{old}"', f'"{new}"')
    return text


def days(first, second):
    return respelled(",", ("2024-03-25", first), ("2024-04-03", second))


def lines(**options):
    rows = (dict(zip(HEADER, record, strict=True)) for record in RECORDS)
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def ingested(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    index = vecsel.Index()
    return index, index.ingest(tmp_path / name, **{"id": "id", "vector": "v"} | options)


def records(index):
    documents = map(index.get, index)
    return [
        [one.id, one.text, one.vectors[0].tolist(), *one.metadata.values()] for one in documents
    ]


FILES = {
    "clean.csv": saved(),
    "semicolons.csv": saved(";"),
    "bars.CSV": saved("|"),
    "tabs.tsv": saved("\t"),
    "tabs.csv": saved("\t"),
    "all quoted.csv": saved(quoting=csv.QUOTE_ALL),
    "mark.csv": saved(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "utf-16.tsv": saved("\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark.csv": saved().encode("utf-16-be"),
    "crlf.csv": saved().replace("\n", "\r\n"),
    "cr.csv": saved().replace("\n", "\r"),
    "no last break.csv": saved().rstrip(),
    "title.csv": "Hotels, as of May\n\n" + saved(),
    "padded title.csv": "sep=;\nHotels;;;;;;;\n;;;;;;;\nText;;;;;;;\n" + saved(";"),
    "empty rows.csv": "\n" + saved(records=[[], RECORDS[0], [""] * 8, [" "], *RECORDS[1:], []]),
    "capitals.csv": saved(header=[f"{name.upper()} " for name in HEADER]),
    "empty columns.csv": saved(",", [*HEADER, "", ""], [[*row, "", ""] for row in RECORDS]),
    "joined.csv": saved(records=RECORDS[:1]) + "\ufeff" + saved(records=RECORDS[1:]),
    "decimal commas.csv": respelled(";", (12.5, "12,5"), (1000.25, "1.000,25"), (7.0, "7")),
    "thousands.csv": respelled(",", (1000.25, "1,000.25"), (True, "TRUE"), (4, " 4")),
    "spaced thousands.csv": respelled(";", (1000.25, "1\xa0000,25"), (12.5, "12,5"), (7.0, "7")),
    "day first.csv": days("25/03/2024", "3/4/2024"),
    "month first.csv": days("3/25/24", "4/3/24"),
    "dots.csv": days("25.03.2024", "03.04.2024"),
    "month names.csv": days("25-Mar-2024", "April 3, 2024"),
    "year first.csv": days("2024/3/25", "2024/04/03"),
    "pandas.csv": pd.DataFrame(RECORDS, columns=HEADER).to_csv(),
    "clean.jsonl": lines(),
    "utf-16.ndjson": lines(ensure_ascii=False).replace("\n", "\r\n\r\n").encode("utf-16"),
    "mixed ids.json": lines().replace('"8"', "8").replace("null", "NaN", 1).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_gives_the_clean_files_result(tmp_path, name):
    index, counts = ingested(tmp_path, name, FILES[name])
    assert records(index) == RECORDS
    assert (counts.rows, counts.skipped) == (3, 0)
    where = {"stars": {"$gte": 3}, "day": {"$lt": "2024-04-01"}, "open": True}
    assert [hit.document_id for hit in index.search([1, 1], where=where)] == ["007"]


def test_a_windows_encoding_is_named_and_then_read(tmp_path):
    with pytest.raises(vecsel.InputError, match=r"not in the encoding utf-8, near .*Caf.*cp1252"):
        ingested(tmp_path, "a.csv", saved().encode("cp1252"))
    index, _ = ingested(tmp_path, "a.csv", saved().encode("cp1252"), encoding="cp1252")
    assert records(index) == RECORDS
    marked = ingested(tmp_path, "a.csv", saved().encode("utf-8-sig"), encoding="cp1252")
    assert records(marked[0]) == RECORDS
    with pytest.raises(vecsel.InputError, match="encoding='windows'"):
        ingested(tmp_path, "a.csv", saved(), encoding="windows")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty, so it has no id column"),
        ("a.csv", "nr;body\n1;a, b\n", "no id column 'id'; its columns are 'nr', 'body'"),
        ("a.csv", "id,text,v\n1,one, two,[1]\n", "line 2: it has 4 cells, but the header has 3"),
        ("a.csv", "id,v,text\n\n1,[1],cut\nhere\n", "line 4: it has 1 cells"),
        ("a.csv", 'id,v,text\n1,[1],"open\n2,[1],b\n', "line 2: unexpected end"),
        ("a.csv", "id,text,Text,text,v\n1,a,b,c,[1]\n", "two columns named 'text'"),
        ("a.csv", "id,text,v\n,a,[1]\n", "row 0 .* empty or null id"),
        ("a.csv", "id,text,v\n1,a,[1 2]\n", "'v' .* expected lists of numbers"),
        ("a.csv", 'id,text,v\n1,a,"[""x""]"\n', "not a list of numbers"),
        ("a.csv", days("03/04/2024", "05/06/2024"), "'day' .* may be 2024-04-03 or 2024-03-04"),
        ("a.csv", "id;text;v;n\n1;a;[1];1.500\n", "'n' .* may be 1.5 or 1500"),
        ("a.csv", b"PK\x03\x04\x14\x00\xe3\x88", "such as a spreadsheet"),
        ("a.xlsx", b"PK\x03\x04", r"save it as \.parquet, \.csv"),
        ("a.jsonl", '{"id": 1}\n\n{"id": 2\n', "line 3 .* must be one JSON object"),
        ("a.json", '[{"id": 1}]', "line 1 .* it is a list"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1 .* surrogates"),
        ("a.jsonl", "[" * 10**5, "line 1"),
        ("a.jsonl", '{"id": 1, "text": ["a"], "v": [1]}', "'text' .* expected strings"),
        ("a.json", '{"id": {"0": 1}, "text": {"0": "a"}}', "whole columns.*lines=True"),
        ("a.csv", "nr,type,body\n1,text,A\n2,image,B\n", "its columns are 'nr', 'type'"),
    ],
    ids=range(20),
)
def test_a_file_that_is_faulty_or_ambiguous_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(vecsel.InputError, match=message):
        ingested(tmp_path, name, content)


def test_an_ambiguous_column_may_be_left_out(tmp_path):
    index, _ = ingested(tmp_path, "a.csv", days("03/04/2024", "05/06/2024"), metadata=["City"])
    assert index.get("007").metadata == {"City": "Köln"}


@pytest.mark.parametrize(
    "cells",
    [["007", "8"], ["+39 06", "1"], ["12E3", "1e5"], ["1" * 22], ["1,2", "3"], ["1.2.10"], ["NA"]],
)
def test_cells_that_only_look_like_numbers_or_dates_stay_text(tmp_path, cells):
    rows = [[n, "a", [1], cell] for n, cell in enumerate(cells)]
    index, _ = ingested(tmp_path, "a.csv", saved(",", ["id", "text", "v", "code"], rows))
    assert [index.get(id).metadata["code"] for id in index] == cells


def test_a_late_cell_decides_a_columns_type(tmp_path):
    rows = [[n, "a", [1], n if n < 9000 else "007"] for n in range(9001)]
    index, _ = ingested(tmp_path, "a.csv", saved(",", ["id", "text", "v", "code"], rows))
    assert (index.get(5).metadata, index.get(9000).metadata) == ({"code": "5"}, {"code": "007"})


@pytest.mark.parametrize(
    "texts", [['"Hello" she said', "b"], ['"Open', "b", 'closed"'], ['"Never closed', "b"]]
)
def test_a_tsv_that_quotes_nothing_keeps_its_rows_apart(tmp_path, texts):
    content = "id\tv\ttext\n" + "".join(f"{n}\t[1]\t{text}\n" for n, text in enumerate(texts))
    assert [record[1] for record in records(ingested(tmp_path, "a.tsv", content)[0])] == texts


@pytest.mark.parametrize("seed", range(20))
def test_what_the_csv_module_writes_comes_back(tmp_path, seed):
    random, pieces = np.random.default_rng(seed), [*',;|"\n\tab é', "id", "text", "1"]
    rows = [[f"{n}", "x" + "".join(random.choice(pieces, 6)), [n]] for n in range(8)]
    content = saved(random.choice([*",;|\t"]), ["id", "text", "v"], rows)
    assert records(ingested(tmp_path, "a.csv", content)[0]) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id, text, city\na, "One, two.", Rome\nb, , Oslo\n, , Bern\nc, Three., Rome\n'),
        (
            "a.jsonl",
            '{"ID": "a", "Text": "One, two."}\n{"ID": "b"}\n{}\n{"id": "c", "text": "Three."}',
        ),
    ],
)
def test_rows_with_no_text_are_counted(tmp_path, name, content):
    index, counts = ingested(tmp_path, name, content, vector=None)
    assert [index.get(id).text for id in index] == ["One, two.", "Three."]
    assert (counts.rows, counts.skipped) == (4, 2)


def test_a_single_column_needs_no_quotes(tmp_path):
    index, counts = ingested(tmp_path, "a.csv", 'Text\nOne, two.\n""\n3\n', id=None, vector=None)
    assert ([index.get(id).text for id in index], counts.skipped) == (["One, two.", "3"], 1)


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def test_a_text_file_is_a_document_that_its_next_version_replaces(tmp_path):
    notes = {
        "rules.md": "# Pets\r\n\r\nDogs stay free.\r\n".encode("utf-16"),
        "_rome/_index.TXT": "Café au lait.".encode("utf-8-sig"),
        "empty.txt": "",
        "plan.pdf": "%PDF",
        ".git/HEAD.txt": "hidden",
    }
    folder = fill(tmp_path / "notes", notes)
    index = vecsel.Index(folder / "index")
    counts = index.ingest(folder)
    assert (counts.documents, counts.skipped) == (2, 1)
    assert counts.skipped_files == (str(folder / "plan.pdf"),)
    document = index.get(str(folder / "rules.md"))
    assert document.text == "# Pets\n\nDogs stay free.\n"
    assert document.metadata == {"name": "rules.md", "folder": "notes"}
    assert index.search("coffee", where={"name": "_rome/_index.TXT"})[0].text == "Café au lait."

    assert index.ingest(fill(folder, {"rules.md": "No dogs."}) / "*.md").replaced == 1
    assert index.ingest(fill(tmp_path / "other", {"rules.md": "Cats too."})).replaced == 0
    index.ingest(folder, id="name")
    assert (len(index), index.get("rules.md").text) == (5, "No dogs.")
    with pytest.raises(vecsel.InputError, match=r"2 files have the name 'rules\.md'"):
        index.ingest([folder, tmp_path / "other"], id="name")


def test_a_folder_may_mix_formats(tmp_path):
    files = {"a.csv": "id,text\n1,One.", "b.jsonl": '{"id": 2, "text": "Two."}', "c.md": "Three."}
    folder = fill(
        tmp_path,
        files
        | {"README.md": "About these files.", "part-3.csv": "", "_temporary/a.csv": "text\nx"},
    )
    assert vecsel.Index().ingest(folder).documents == 3
    counts = vecsel.Index().ingest(folder, id="id")
    assert (counts.documents, len(counts.skipped_files)) == (2, 3)


def test_a_pipe_or_a_binary_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "a.csv")
    with pytest.raises(vecsel.InputError, match="pipe"):
        vecsel.Index().ingest(tmp_path / "a.csv")
    with pytest.raises(vecsel.InputError, match="control bytes"):
        vecsel.Index().ingest(fill(tmp_path, {"a.txt": b"some\0\0\1bytes"}))


def test_evaluate_reads_every_format_alike(hotels, tmp_path):
    rows = [
        {"question": "Is there a sauna?", "answers": ["sauna", "spa"], "doc_id": None},
        {"question": "Can I bring my dog?", "answers": ["Dogs"], "doc_id": "aurelia"},
        {"question": None, "answers": ["none"], "doc_id": None},
    ]
    expected, frame = hotels.evaluate(rows, ask=False), pd.DataFrame(rows)
    fill(
        tmp_path,
        {
            "a.csv": ("My questions\n" + frame.rename(columns=str.title).to_csv(sep=";")).encode(
                "utf-16"
            ),
            "mixed.csv": "question,answers,doc_id\nIs there a sauna?,\"['sauna', 'spa']\",\n"
            "Can I bring my dog?,Dogs,aurelia\n,none,\n",
            "a.jsonl": frame.to_json(orient="records", lines=True),
        },
    )
    assert expected.skipped == 1
    for name in ("a.csv", "mixed.csv", "a.jsonl"):
        assert hotels.evaluate(tmp_path / name, ask=False) == expected


def test_the_commands_read_every_format_alike(run, tmp_path):
    texts, labels = topic_texts(12)
    fill(tmp_path / "sorted", {f"{labels[n]}/{n}.txt": text for n, text in enumerate(texts)})
    fill(tmp_path / "sorted", {"README.md": "Not a class.", "law/2024/a.txt": texts[1]})
    quick = "--word-vectors", "cbow", "--clusters", 4, "--steps", 60
    assert run("train", "model", "sorted", *quick, "--json")["classes"] == 3
    rows = [[f"{n:03}", "é " + texts[n], labels[n]] for n in range(6)] + [["x", "", "law"]]
    content = "Requests\r\n" + saved(";", ["ID", "TEXT", "Label"], rows)
    fill(tmp_path, {"new.csv": content.encode("cp1252")})
    found = run("classify", "model", "new.csv", "--id", "id", "--encoding", "cp1252", "--json")
    assert [(one["id"], one["label"]) for one in found] == [
        (id, (text and label) or None) for id, text, label in rows
    ]
    assert run("classify", "model", "sorted", "--label", "label", "--json")["accuracy"] == 1
    assert run("classify", "model", "sorted/law/1.txt", "--json")[0]["id"].endswith("law/1.txt")
    counts = run("ingest", "index", "new.csv", "--id", "id", "--encoding", "cp1252", "--json")
    assert (counts["documents"], counts["skipped"]) == (6, 1)
    assert run("get", "index", "003", "--json")["text"].startswith("é ")
    with pytest.raises(RuntimeError, match="writes parquet"):
        run("export", "index", "new.csv")
