"""The programs and commands of the last release's manual, taken from git, against today's psserver."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import idl
import worker.command
from psserver import Client, PSError
from psserver.cli import main
from psserver.client.channel import Channel, Target
from psserver.config.addresses import free_address
from psserver.server import command
from tests.daemons import Daemons, run
from tests.files import idx_folder

RELEASE = "c275ff5"
PARSERS = {"psctl": main.parser, "ps-daemon": command.parser, "worker-daemon": worker.command.parser}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def manual(release):
    return "\n".join(page.read_text() for page in (release / "README.md", *release.glob("docs/*.md")))


def readme_program(release, number):
    """Returns a program, and what its last comment says that it prints."""
    program = re.findall(r"```python\n(.*?)```", (release / "README.md").read_text(), re.DOTALL)[number]
    return program, program.rpartition("# ")[2]


def python(*arguments, cwd=None):
    return subprocess.check_output([sys.executable, *arguments], text=True, cwd=cwd)


def test_every_command_line_of_the_manual_is_still_understood(release):
    lines = re.findall(r"(?m)^ *((?:psctl|ps-daemon|worker-daemon) [^[\n]*)$", manual(release))
    assert len(lines) > 20
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        PARSERS[name]().parse_args(arguments)


def test_every_flag_of_the_page_on_commands_remains(release):
    subcommands = next(action for action in main.parser()._actions if action.choices).choices.values()
    parsers = (command.parser(), worker.command.parser(), *subcommands)
    flags = set(re.findall(r"--[a-z][a-z0-9-]*", (release / "docs" / "commands.md").read_text()))
    assert len(flags) > 50
    assert flags - {option for parser in parsers for option in parser._option_string_actions} == set()


def test_readme_program_prints_what_it_said(release, daemons):
    program, printed = readme_program(release, 1)
    assert python("-c", program.replace("127.0.0.1:9090", daemons.ps("--model=none").address)) == printed


@pytest.mark.slow
def test_readme_script_prints_what_it_said(release, tmp_path):
    script, printed = readme_program(release, 0)
    (tmp_path / "train.py").write_text(script)
    assert run("psctl", "run", "--workers", 2, "train.py", cwd=tmp_path).stdout == printed


@pytest.mark.slow
def test_documented_metrics_and_keys_of_the_summary_remain(release, daemons, tmp_path):
    job = ("--model=sparse", "--data", idx_folder(tmp_path / "data"), "--epochs=20", "--evaluate-every=10")
    ps = daemons.ps(*job, "--http-port=0").expect("the page is at")
    daemons.worker(ps, 0, "--model=sparse")
    with urllib.request.urlopen(re.search(r"http://\S+/", ps.expect("still serving").output)[0] + "metrics") as answer:
        metrics = set(re.findall(r"(?m)^(?:# TYPE )?psserver_(\w+)", answer.read().decode()))
    table = manual(release).partition("| Metrics, after `psserver_` | |")[2].partition("\n\n")[0]
    named = {name for cell in re.findall(r"(?m)^\| (.*?) \|", table) for name in re.findall(r"`(\w+)", cell)}
    assert (len(named), named - metrics) == (18, set())
    keys = set(re.findall(r"`(\w*[a-z])`", re.search(r"(?m)^\| `summary.json` \|(.*)", manual(release))[1]))
    assert (len(keys), keys - json.loads((ps.out / "summary.json").read_text()).keys()) == (17, set())


GENERATED_CLIENT = """
import hashlib, hmac, os, struct, sys
from thrift.protocol import TBinaryProtocol, TMultiplexedProtocol
from thrift.transport import TSocket, TTransport
from store import Store
from store.ttypes import *

transport = TTransport.TFramedTransport(TSocket.TSocket(*sys.argv[1].split(":")))
ps = Store.Client(TMultiplexedProtocol.TMultiplexedProtocol(TBinaryProtocol.TBinaryProtocol(transport), "Store"))
transport.open()
ps.authenticate(hmac.digest(os.environ["PSSERVER_TOKEN"].encode(), ps.challenge(), hashlib.sha256))

def blob(*values):
    data = struct.pack("<2f", *values)
    ps.stage(Piece(total=8, chunks=[data[:4]]))
    return Blob([Section(0, 8)], Piece(total=8, offset=4, chunks=[data[4:]]))

ps.initialize([Tensor("w", [2], "float32")], blob(0, 0))
ps.join("mine", "generated", None)
for sequence in (1, 1):  # as if the reply were lost
    ps.upload("mine", Upload(sequence, blob(1, 2)))
weights = ps.exchange("mine", Upload(2, blob(1, 2)), Download()).weights
ps.leave("mine", None, None)
print(ps.describe().layout[0].name, weights.version.step, struct.unpack("<2f", b"".join(weights.blob.piece.chunks)))
"""


def test_client_generated_from_the_released_thrift_files_sends_no_number_and_works(
    release, daemons, tmp_path, monkeypatch
):
    if shutil.which("thrift") is None:
        pytest.skip("needs the Apache Thrift compiler")
    monkeypatch.setenv("PSSERVER_TOKEN", "shared with a generated client")
    ps = daemons.plain_store()
    subprocess.run(["thrift", "-r", "--gen", "py", release / "idl" / "predict.thrift"], cwd=tmp_path, check=True)
    assert python("-c", GENERATED_CLIENT, ps.address, cwd=tmp_path / "gen-py") == "w 2 (-2.0, -4.0)\n"


def test_ps_and_caller_of_different_protocols_are_refused_with_both_numbers(release, ps, tmp_path, monkeypatch):
    with pytest.raises(PSError, match=f"ps speaks protocol {idl.PROTOCOL}, and its caller protocol 99"):
        Channel(Target.of(ps.address, 60)).call("check_protocol", protocol=99)
    monkeypatch.setenv("PYTHONPATH", os.fspath(release))
    with Daemons(tmp_path) as released:
        released.ps("--model=none", address=(address := str(free_address())), out="old").expect("listening on")
        with pytest.raises(PSError, match=f"ps speaks protocol 1, and its caller protocol {idl.PROTOCOL}"):
            Client(address)
