"""The examples, run as their first lines say. tests/engines runs those for Spark."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(example, *arguments):
    return subprocess.check_output([sys.executable, ROOT / "examples" / example, *arguments], text=True)


@pytest.mark.slow
def test_two_copies_of_fit_on_half_the_classes_each_make_one_model_that_knows_all_ten(daemons):
    address = daemons.ps("--model", "none").address
    with ThreadPoolExecutor(2) as pool:
        first, second = (
            text.splitlines() for text in pool.map(lambda i: python("callback.py", address, "--copy", i), "01")
        )
    assert (first[0], second[0]) == ("trained on the digits 0 1 2 3 4", "trained on the digits 5 6 7 8 9")
    assert first[1:] == second[1:]
    assert min(map(float, first[1].split()[-10:])) > 0.7
    assert float(first[2].split()[-1]) > 0.92


def test_numpy_loop_learns(daemons):
    ps = daemons.ps("--model", "none", "--optimizer", "adagrad", "--learning-rate", 0.5)
    first, *_, last = map(float, re.findall(r"error (\S+)", python("numpy_loop.py", ps.address)))
    assert last < first / 100


def test_perl_client_from_the_apache_compiler_trains_with_a_token(daemons, tmp_path, monkeypatch):
    if subprocess.run(
        "thrift --version && perl -MThrift::BinaryProtocol -e1", shell=True, capture_output=True
    ).returncode:
        pytest.skip("needs the Apache Thrift compiler and its Perl library")
    monkeypatch.setenv("PSSERVER_TOKEN", "shared with Perl")
    ps = daemons.plain_store("--learning-rate", 0.5)
    subprocess.run(["thrift", "--gen", "perl", ROOT / "idl" / "store.thrift"], cwd=tmp_path, check=True)
    command = ["perl", "-I", "gen-perl", ROOT / "examples" / "client.pl", *ps.address.split(":")]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "1.00 2.00 3.00\n"


@pytest.mark.slow
def test_go_client_from_the_apache_compiler_may_leave_structs_nil(ps, tmp_path):
    if shutil.which("go") is None or not Path("/usr/share/gocode/src/github.com/apache/thrift").exists():
        pytest.skip("needs Go, and the Apache Thrift compiler with its Go library")
    (tmp_path / "src").mkdir()
    subprocess.run(["thrift", "--gen", "go", "-out", "src", ROOT / "idl" / "store.thrift"], cwd=tmp_path, check=True)
    environment = os.environ | {"GO111MODULE": "off", "GOPATH": f"{tmp_path}:/usr/share/gocode"}
    command = ["go", "run", ROOT / "tests" / "idl" / "nil.go", ps.address]
    assert subprocess.check_output(command, env=environment, text=True) == "<nil> SERVING <nil> <nil>\n"
