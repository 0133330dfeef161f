"""The manual against the code. tests/jobs/test_install.py runs the README's commands and programs."""

import re
import socket
import ssl
import subprocess
from pathlib import Path

import pytest

import worker.command
from psserver.cli.main import parser
from psserver.server import command

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_manual_has_every_flag():
    manual = " ".join(page.read_text() for page in PAGES)
    subcommands = next(action for action in parser()._actions if action.choices).choices.values()
    actions = [action for each in (command.parser(), worker.command.parser(), *subcommands) for action in each._actions]
    flags = {action.option_strings[0] for action in actions if action.option_strings} - {"-h"}
    assert [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", manual)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", target.read_text())
            ]


def test_certificate_recipe_passes_strict_verification(daemons, tmp_path):
    recipe = re.search(r"```sh\n(openssl.*?)```", (ROOT / "docs" / "cluster.md").read_text(), re.DOTALL)[1]
    subprocess.run(["sh", "-ec", recipe], cwd=tmp_path, check=True, capture_output=True)
    host, port = daemons.plain_store("--tls-cert=ps.pem", "--tls-key=ps.key").address.split(":")
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(socket.create_connection((host, port)), server_hostname="node1") as connection:
        assert connection.getpeercert()["subjectAltName"] == (("DNS", "node1"),)
