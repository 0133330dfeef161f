"""`psctl join`."""

import argparse
import os
from pathlib import Path

from psserver.cli.run import add_host_flags
from psserver.config.job import COUNT, option
from psserver.errors import InputError
from psserver.launch import inbox
from psserver.observe import summary, text
from psserver.storage import places, remote


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the job's --out")
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--workers", type=COUNT, metavar="N", help="add this many on the machine of psctl run")
    add_host_flags(parser, where.add_argument)


def join(args: argparse.Namespace) -> None:
    if not args.hosts and (given := [option(name) for name in ("exclude", "host_python") if getattr(args, name)]):
        raise InputError(f"{' and '.join(given)} can go only with --hosts")
    if remote.is_url(args.folder):
        raise InputError(f"{args.folder} is a URL; name the local folder of the cluster.json that psctl run printed")
    excluded = list(map(os.path.abspath, args.exclude))
    machines = inbox.Machines(args.hosts or [], args.workers or 0, args.host_python, excluded)
    try:
        inbox.ask(Path(args.folder), machines, text.say)
    except inbox.NoLauncher as error:
        raise InputError(f"{error}: {_why_not(args.folder)}") from None


def _why_not(folder: str) -> str:
    if places.LocalPlace(folder).is_claimed():
        return "its ps is still starting, or was started by hand or by a scheduler, which must then add the workers"
    if (document := summary.find(folder)) is None:
        return "name the --out of a job that is running"
    outcome = document.get("outcome")
    return f"the job there has ended ({'crashed' if outcome == 'running' else outcome or 'earlier'})"
