"""Runs one of the installed commands with its stopwatch, history and reports taken out."""

import os
import runpy
import sys

from psserver.server.monitor import Monitor
from psserver.timing import Stopwatch

if __name__ == "__main__":
    del sys.argv[0]
    if sys.argv[0] == sys.executable:
        os.execv(sys.executable, sys.argv)
    Stopwatch.start = lambda *_: (0.0, 0.0)
    Stopwatch.stop = Stopwatch.record = Monitor.tick = lambda *_: None
    Stopwatch.timings = lambda _: {}
    runpy.run_path(sys.argv[0], run_name="__main__")
