"""A signal ends a command even if the code that it lands in swallows the interrupt."""

import subprocess
import sys

import pytest

from tests.daemons import PATIENCE

PROGRAM = """
import contextlib, signal, sys
from psserver.config import commands

@commands.interrupting_until_heard()
def work():
    try:
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.{name})
        with contextlib.suppress(BaseException):
            signal.pause()
        signal.pause()
    finally:
        signal.pause()  # the interrupt is due again, but must not cut the goodbye short
        print("goodbye")

status = commands.run("it", work)
print(signal.getitimer(signal.ITIMER_REAL))
sys.exit(status)
"""


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 1)])
def test_swallowed_interrupt_comes_again_until_the_way_out_has_begun(name, status):
    program = PROGRAM.format(name=name)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stdout, result.stderr) == (status, "goodbye\n(0.0, 0.0)\n", "it: interrupted\n")
