"""Long waits show progress on standard error. Each waits here until it has been shown."""

import os
import sys
import threading

import numba
import pytest
from conftest import run_python

from vecsel import jit, progress


@pytest.fixture
def shown(monkeypatch):
    """Returns a function that waits until a text has been written to standard error."""
    written, changed = [], threading.Condition()

    class Terminal:
        def write(self, text):
            with changed:
                written.append(text)
                changed.notify_all()

        def flush(self):
            pass

    def wait_for(text):
        monkeypatch.setattr(sys, "stderr", Terminal())
        monkeypatch.setattr(progress, "_DELAY", 0.01)
        with changed:
            return changed.wait_for(lambda: text in "".join(written), timeout=60)

    return wait_for


def test_work_that_reports_nothing_gets_a_clock(shown):
    assert progress.run_with_clock("waiting", lambda: shown("waiting: 00:"))


def test_compiling_a_kernel_gets_a_clock_that_ends_with_it(shown):
    seen, threads = [], threading.active_count()

    @numba.extending.intrinsic
    def slow_to_compile(typing):
        seen.append(shown("compiling on first use, in all: "))
        return numba.void(), lambda *arguments: None

    def function():
        slow_to_compile()

    function.__module__ = "vecsel.example"
    jit._compile(function)()
    assert seen[0]
    assert threading.active_count() <= threads


def test_a_log_gets_no_terminal_codes_from_one_wait_within_another(capfd, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0.01)
    with (
        progress.Progress("outer", 3, "rows") as outer,
        progress.Progress("inner", 3, "s") as inner,
    ):
        for bar in (outer, inner):
            bar.started -= 5
            bar.update()
    log = capfd.readouterr().err
    assert "inner" in log
    assert "\x1b" not in log


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_a_terminal_that_gives_no_size_shows_progress():
    script = """
        import os
        from vecsel import progress
        screen, terminal = os.openpty()
        os.dup2(terminal, 2)
        progress._DELAY = 0.01
        with progress.Progress("adding", 3, "rows") as bar:
            bar.started -= 5
            bar.update()
        os.write(2, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(screen, 1000)
        print(shown.decode())
        """
    assert "1/3" in run_python(script)


def test_a_quick_job_shows_nothing(capsys):
    with progress.Progress("adding", 3, "documents") as bar:
        bar.update(3)
    assert capsys.readouterr().err == ""
