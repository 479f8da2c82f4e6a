"""Runs the tests of kills, power cuts, errors, damage and sharing at full length, and counts."""

import sys
from pathlib import Path

import pytest

from bench.harness import Row, report

_TESTS = ("kills", "disk_faults", "damage", "sharing", "stateful", "parquet_writers")


class _Figures:
    def __init__(self) -> None:
        self.rows: list[Row] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self.rows += [{"check": name, "count": value} for name, value in report.user_properties]


def main() -> int:
    folder, figures = Path(__file__).parent.parent / "tests", _Figures()
    files = [str(folder / f"test_{name}.py") for name in sys.argv[1:] or _TESTS]
    status = pytest.main([*files, "--long", "-q", "--numprocesses=0"], [figures])
    report("faults", {"passed": status == 0}, faults=figures.rows)
    return status


if __name__ == "__main__":
    sys.exit(main())
