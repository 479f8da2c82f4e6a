"""Users' text stays data, and nothing leaves the machine."""

import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import HOTELS, run_python

import vecsel
from vecsel import Document

ODD = [
    "x'); DROP TABLE state; --",
    '" OR 1=1',
    "../../outside",
    "/etc/passwd",
    "C:\\con",
    "a\0b",
    "%_*?[",
    "{0} %s $(id)",
]
CONTROLS = "\x1b[2J\x1b]0;title\x07\x9b\x08\r\u202e"


def test_ids_keys_and_values_are_never_sql_or_paths(path):
    with vecsel.Index(path) as index:
        index.add(Document(text, text, vectors=[1], metadata={text: text}) for text in ODD)
    with vecsel.Index(path) as index:
        for text in ODD:
            (hit,) = index.search([1], where={text: text})
            assert hit == index.search([1], document=text)[0]
            assert (hit.document_id, hit.text, hit.metadata) == (text, text, {text: text})
        assert index.delete(ODD[:4]) == 4
        index.optimize()
        assert list(index) == ODD[4:]
    assert list(path.parent.iterdir()) == [path]
    assert {file.name for file in path.iterdir()} == {
        "catalogue.sqlite",
        "catalogue.sqlite-wal",
        "last.commit",
        "writer.lock",
    }


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_no_command_prints_a_control_character(run, tmp_path, as_json):
    text = f"Dogs {CONTROLS} stay free."
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / f"{CONTROLS}.pdf").touch()
    table = pa.table({"id": [CONTROLS, "b"], "text": [text, text + "!"], CONTROLS: [b"", b""]})
    pq.write_table(table.append_column(f"k{CONTROLS}", table["id"]), "in/rows.parquet")
    outputs = []
    for command in (
        ["ingest", "index", "in", "--id", "id"],
        ["search", "index", "dogs"],
        ["ask", "index", "Are dogs free?", "--reranker", "none"],
        ["explain", "index", f"dogs {CONTROLS}"],
        ["get", "index", CONTROLS],
        ["get", "index", f"absent{CONTROLS}"],
        ["ingest", "index", "in", "--id", "absent"],
        ["ingest", "index", CONTROLS],
    ):
        try:
            output = run(*command, *as_json)
        except RuntimeError as error:
            output = str(error)
        outputs.append(output if isinstance(output, str) else json.dumps(output))
    assert all(re.search(r"\\x1b|\\u001b", output) for output in outputs)
    assert not re.search("[\0-\t\v-\x1f\x7f-\x9f\u202e]", "".join(outputs))


def test_ingest_search_and_ask_open_no_connection(hotels, path, tmp_path):
    """Where strace is there, it also sees what native libraries do."""
    hotels.ask("Can I land my helicopter on the roof?")  # so that the models are cached
    code = """
        import os, sys
        for name in list(os.environ):
            if name in ("CI", "HF_HUB_OFFLINE") or "TELEMETRY" in name:
                del os.environ[name]
        import vecsel
        index = vecsel.Index(sys.argv[1])
        index.ingest(sys.argv[2], id="id")
        answer = index.ask("Can I land my helicopter on the roof?")
        print(len(index.search("pool")), answer.uncertain)
        """
    calls = tmp_path / "calls"
    tracing = ["strace", "-f", "--seccomp-bpf", "-e", "trace=%network", "-o", calls]
    under = tracing if shutil.which("strace") else ()
    assert run_python(code, path, HOTELS, under=under, offline=True) == "10 True\n"
    assert not under or not re.search(r"(connect|sendto|sendm+sg)\(.*AF_INET", calls.read_text())
