import dataclasses
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import HOTELS

import vecsel
from vecsel.cli.main import main


def test_commands_from_parquet_to_hits_and_back(run):
    assert run("ingest", "h", HOTELS, "--id", "id", "--json")["documents"] == 4
    assert "by 11 a.m." in run(
        "search", "h", "-k", 1, "When is check-out?", "--document", "aurelia"
    )
    options = (
        "--where",
        '{"city": "Rome"}',
        "--distinct",
        "--weighting",
        "local",
        "--recall",
        1,
        "--json",
    )
    with vecsel.Index("h") as index:
        expected = index.search(
            "pets", where={"city": "Rome"}, distinct=True, weighting="local", recall=1
        )
        assert (
            run("weights", "h", "--document", "tiber", "--json") == index.weights("tiber").tolist()
        )
    assert [vecsel.Hit(**hit) for hit in run("search", "h", "pets", *options)] == expected
    assert run("get", "h", "tiber", "--json")["metadata"]["stars"] == 2
    assert "no curfew" in run("get", "h", "tiber")
    assert run("delete", "h", "tiber", "--json") == {"deleted": 1}
    assert run("optimize", "h", "--json")["deleted_passages"] == 0
    run("export", "h", "out.parquet")
    run("ingest", "copy", "out.parquet")
    assert run("search", "copy", "pets", "--json") == run("search", "h", "pets", "--json")
    assert "all-MiniLM-L6-v2" in run("info", "copy")


def test_commands_ask_explain_and_evaluate(run, tmp_path):
    run("ingest", "h", HOTELS, "--id", "id")
    question = ("h", "When is check-out?", "--document", "aurelia")
    assert "by 11 a.m." in run("ask", *question).splitlines()[0]
    assert "(uncertain)" in run("ask", "h", "Who wrote Hamlet?", "--reranker", "none")
    assert run("ask", "h", "pets", "--where", '{"city": "Atlantis"}', "--json") is None
    with vecsel.Index("h") as index:
        answer = index.ask(question[1], document="aurelia")
        crowding = index.explain(question[1], document="aurelia").crowding
    assert run("ask", *question, "--json") == dataclasses.asdict(answer)
    assert run("explain", *question, "--json")["views"]["none"]["crowding"] == crowding
    assert "weighting local" in run("explain", *question, "--plot", "why.png")
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")
    assert run("search", "h", "zebra", "--mode", "keyword") == "no passages found\n"
    labels = HOTELS.with_name("questions.parquet")
    assert run("eval", "h", labels, "--json")["methods"][-1]["top1"]["value"] >= 0.7
    assert "nDCG@10" in run("eval", "h", labels, "--no-ask")


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_filter_that_matches_nothing_is_named(run, capsys, options):
    def errors(*arguments):
        assert main([*arguments, *options]) == 0
        return capsys.readouterr().err

    run("ingest", "h", HOTELS, "--id", "id")
    for command in ("search", "ask", "explain"):
        assert "matches the filter" in errors(command, "h", "pets", "--where", '{"town": "Rome"}')
    assert not errors("search", "h", "zebra", "--mode", "keyword", "--where", '{"city": "Rome"}')


def test_vectors_go_in_and_text_stays_text_on_a_terminal(run):
    pq.write_table(
        pa.table({"id": ["\x1b]0;x"], "text": ["\x1b[2J\x9b\u202e"], "v": [[1.0, 2.0]]}),
        "v.parquet",
    )
    run("ingest", "v", "v.parquet", "--id", "id", "--vector", "v")
    out = run("search", "v", "--vector", "[1, 1]", "--weighting", "[2, 1]")
    assert out.splitlines()[1].split() == ["4.0000", r"\x1b]0;x", "0", r"\x1b[2J\x9b\u202e"]
    run("ingest", "bare", "v.parquet", "--vector", "v", "--no-text", "--metadata")
    assert (
        run("search", "bare", "--vector", "[1, 1]", "--json")[0].items()
        >= {"text": None, "metadata": {}}.items()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", "x", "dog"], "no vecsel index"),
        (["ask", "x", "dog"], "no vecsel index"),
        (["explain", "x", "dog"], "no vecsel index"),
        (["eval", "x", HOTELS], "no vecsel index"),
        (["info", "x"], "no vecsel index"),
        (["delete", "x", "a"], "no vecsel index"),
        (["optimize", "x"], "no vecsel index"),
        (["export", "x", "out.parquet"], "no vecsel index"),
        (["ingest", "x", "absent.parquet"], "absent.parquet"),
        (["ingest", "x", HOTELS, "--id", "nope"], "no id column 'nope'"),
        (["ingest", "x", HOTELS, "--split", "word"], "word"),
        (["search", "x", "dog", "--where", "city=Rome"], "not JSON.*a filter looks like"),
        (["search", "x", "dog", "--top", "3"], "--top 3; see vecsel search --help"),
        (["ingest", "x", HOTELS, "--text", "body"], r"name it with text= \(--text\)"),
        (["search", "x"], "QUERY"),
        (["ingest", HOTELS, "x"], "index's folder comes first"),
        (["search", "dog", HOTELS.parent], "index's folder comes first"),
        (["delete", "a", HOTELS.parent], "index's folder comes first"),
        (["train", HOTELS, "x"], "model's folder comes first"),
        (["classify", "The tap drips.", HOTELS.parent], "model's folder comes first"),
        (["search", "x", "my", "dog"], "in quotes"),
        (["classify", "x", "The tap drips."], "after --string"),
        (["frobnicate"], "invalid choice"),
    ],
)
def test_a_mistake_gives_one_line_and_creates_nothing(run, tmp_path, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        run(*arguments)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_during_a_graph_build_ends_the_command_at_once_and_keeps_the_rows(path, tmp_path):
    pq.write_table(pa.table({"v": [[1.0], [2.0]]}), tmp_path / "v.parquet")
    script = """if True:
        import os, signal, sys, time
        from vecsel.cli.main import main
        from vecsel.search import routes
        def endless(*_):
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(600)
        routes.GRAPH_ROWS, routes.build_graph = 1, endless
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(main(sys.argv[1:]))
        """
    arguments = ["ingest", path, tmp_path / "v.parquet", "--vector", "v", "--no-text"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, timeout=300
    )
    assert (done.returncode, len(vecsel.Index(path, readonly=True))) == (130, 2)
    assert b"Traceback" not in done.stderr
