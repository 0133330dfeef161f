import subprocess
import sys
from pathlib import Path

import idl
from idl.plain import from_plain, to_plain
from tests.idl import stubs


def test_stubs_match_the_thrift_files():
    assert Path(idl.__file__).with_suffix(".pyi").read_text() == stubs.render(), "run `make stubs`"


def test_struct_survives_its_plain_form():
    report = idl.Report(stopwatch={"wait": idl.Timing(count=1, total=2.0, hidden=0.0, p50=2.0, p99=2.0)})
    worker = idl.WorkerStatus(name="a", device="cpu", state="left", totals=idl.Totals(bytes_up=7), report=report)
    assert from_plain(idl.WorkerStatus, to_plain(worker)) == worker


def test_importing_psserver_loads_nothing_heavy_or_commonly_named():
    program = "import sys, psserver; print({'worker', 'predictor', 'tensorflow', 'gevent'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True).strip() == "set()"


def test_psctl_starts_without_tensorflow():
    program = "import sys, psserver.cli.main; print({'tensorflow', 'keras', 'sklearn'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True).strip() == "set()"
