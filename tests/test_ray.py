"""Runs ray_cases.py on a real Ray, in a network namespace that has only loopback."""

import re
import shutil
from pathlib import Path

from conftest import run_python, unshared

LOOPBACK_UP = """
import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # SIOCSIFFLAGS
"""


def test_shards_on_a_real_ray_that_stays_on_loopback(hotels, tmp_path):
    hotels.ask("Can I land my helicopter on the roof?")  # so that the models are cached
    calls, under = tmp_path / "calls", unshared("-rn")
    if shutil.which("strace"):
        under += ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,bind", "-o", calls]
    code = "import pytest, sys; sys.exit(pytest.main([*sys.argv[1:], '-qx', '--numprocesses=0']))"
    cases = Path(__file__).with_name("ray_cases.py")
    output = run_python(LOOPBACK_UP + code, cases, f"--basetemp={tmp_path / 'cases'}", under=under)
    assert re.search(r"\d+ passed", output)
    if calls.exists():
        lines = [line for line in calls.read_text().splitlines() if "AF_INET" in line]
        assert lines
        assert not [line for line in lines if not re.search(r'127\.0\.0\.1"|"::1"', line)]
