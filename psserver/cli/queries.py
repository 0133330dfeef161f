"""`psctl forecast` and `stop`: a few calls to a running ps."""

import argparse
import contextlib
import dataclasses
import json
import time
from typing import Any

import idl
from psserver.client.channel import Channel, Target
from psserver.client.predict import PredictClient
from psserver.config import commands
from psserver.errors import PSError
from psserver.observe import text

_STOP_SECONDS = 120.0


def open_channel(args: argparse.Namespace) -> contextlib.closing[Channel]:
    return contextlib.closing(Channel(Target.of(commands.spec_from_flags(args), args.timeout)))


def forecast(args: argparse.Namespace) -> None:
    with PredictClient(commands.spec_from_flags(args), timeout=args.timeout) as client:
        arrivals = client.forecast()
    if args.json:
        print(json.dumps([dataclasses.asdict(arrival) for arrival in arrivals], indent=2))
    elif arrivals:
        rows = [
            [a.worker, *(f"{1e3 * s:.1f}" for s in (a.seconds, a.step_seconds, a.deviation_seconds))] for a in arrivals
        ]
        print(text.columns(("worker", "needs weights in ms", "step ms", "deviation ms"), rows))
    else:
        print("no active worker has completed a step")


def stop(args: argparse.Namespace) -> None:
    """Returns once the ps has gone, so that a script may start the next one."""
    with open_channel(args) as channel:
        if channel.call("get_global_status").problems is None:  # a ps of the first release cannot say how it ended
            channel.call("stop")
            method, words = "echo", idl.Stopped(done=True)
        else:
            method, words = "await_stop", idl.Stopped(done=False)
        deadline = time.monotonic() + _STOP_SECONDS
        while (answer := _ask_once(channel, method)) is not None:
            if time.monotonic() > deadline:
                raise PSError(f"the ps was told to stop, but still runs after {_STOP_SECONDS:g} s; see its log")
            words = words if words.done else answer
            time.sleep(0.05 * words.done)
    if words.failure or not words.done:
        raise PSError(f"the ps has ended, but {words.failure or 'did not say that its last checkpoint is written'}")
    print(json.dumps({"stopped": True}) if args.json else "stopped")


def _ask_once(channel: Channel, method: str) -> Any:
    """None once the ps has gone. It keeps open connections until its last checkpoint is written."""
    with contextlib.suppress(PSError):
        return channel.if_connected(lambda connection: connection.call(method))
    return None
