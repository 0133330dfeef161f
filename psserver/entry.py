"""The installed commands. Ctrl-C ends one cleanly even while it is still importing its code."""

import importlib
import os
import signal

from psserver.collector import uncollected


def _start(name: str, module: str) -> int:
    def leave(*_: object) -> None:
        os.write(2, f"{name}: interrupted\n".encode())
        os._exit(1)

    if (before := signal.getsignal(signal.SIGINT)) == signal.default_int_handler:
        signal.signal(signal.SIGINT, leave)
    with uncollected():
        main = importlib.import_module(module).main
    try:
        signal.signal(signal.SIGINT, before)
        return int(main())
    except KeyboardInterrupt:
        leave()
        raise


def psctl() -> int:
    return _start("psctl", "psserver.cli.main")


def ps_daemon() -> int:
    return _start("ps-daemon", "psserver.server.command")


def worker_daemon() -> int:
    return _start("worker-daemon", "worker.command")
