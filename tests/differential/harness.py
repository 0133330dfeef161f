"""Runs one small script as plain Python, or as copies beside a ps. Each is a process of its own.

The processes are forked from one that has imported Keras, which would otherwise take most of the time.
"""

import atexit
import contextlib
import itertools
import multiprocessing
import os
import pickle
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

from psserver.config import addresses

_ENTRY = str(Path(__file__).with_name("entry.py"))
_PATIENCE_SECONDS = 120
_DEVICE = "auto" if os.environ.get("TEST_DEVICE") == "cuda" else "cpu"
_STEP_SECONDS = (0.001, 0.002, 0.004)  # that each copy's machine is slower by

_context = multiprocessing.get_context("forkserver")


class Failed(AssertionError):
    pass


def _enter(folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # as in a script, for a loader's processes
    with (folder.parent / f"{name}.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _ps(folder, flags):
    from psserver.server import command

    _enter(folder, "ps")
    sys.argv = ["ps-daemon", *flags]
    sys.exit(command.main())


def _plain(folder, script):
    import runpy

    _enter(folder, "plain")
    sys.argv = [_ENTRY, script]
    runpy.run_path(_ENTRY, run_name="__main__")


def _copy(folder, flags, index, start, steps, halt):
    """`start` is a barrier for each call's first epoch. At `halt`'s epoch, the chief says so and waits."""
    from psserver.client.epochs import EpochDriver
    from psserver.launch import script

    own, calls, epochs = EpochDriver.of_epoch, set(), itertools.count()

    def of_epoch(driver, number, *prefetch):
        if halt and not index and next(epochs) == halt[0]:
            halt[1].send(None)
            halt[1].recv()
        if (call := driver._worker.call.index) not in calls:
            calls.add(call)
            with contextlib.suppress(Exception):  # the others have had nothing to do in this call
                start.wait(20)
        for batch in own(driver, number, *prefetch):
            steps[index] += 1
            time.sleep(_STEP_SECONDS[index] * (len(steps) > 1))
            yield batch

    EpochDriver.of_epoch = of_epoch
    _enter(folder, f"copy-{index}")
    sys.argv = ["psctl", *flags, f"--index={index}", f"--script={_ENTRY}"]
    status = script.main()
    atexit._run_exitfuncs()
    sys.exit(status)


@contextlib.contextmanager
def _processes(script, *calls):
    preload = "tests.pytorch.preload" if script.startswith("torch ") else "tests.differential.preload"
    _context.set_forkserver_preload([preload])
    os.environ["PYTHONHASHSEED"] = "0"  # or a copy would start itself again, outside the fork
    started = [_context.Process(target=target, args=arguments) for target, *arguments in calls]
    try:
        for process in started:
            process.start()
        yield started
    finally:
        for process in started:
            process.kill()
            process.join()


def _await(folder, processes, signal=None):
    """Waits until all have ended well, or for a signal."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        ready = wait([*running, *filter(None, [signal])], deadline - time.monotonic())
        if signal in ready:
            return
        if not ready or any(process.exitcode for process in processes):
            break
    if signal is not None or any(process.exitcode != 0 for process in processes):
        logs = (f"--- {log.name}\n{log.read_text()[-4000:]}" for log in sorted(folder.glob("*.log")))
        raise Failed("\n".join([f"exit statuses {[process.exitcode for process in processes]}", *logs]))


def _figures(folder):
    return pickle.loads((folder / ".figures").read_bytes())


def plain(script, folder):
    with _processes(script, (_plain, folder / "plain", script)) as processes:
        _await(folder, processes)
    return _figures(folder / "plain")


def copies(script, folder, count, *, killed_in=None, flags=(), ps_flags=()):
    """Returns each copy's figures and steps. Each has a folder of its own, as on another machine.

    With `killed_in`, every process is killed as that epoch of the script begins, and it returns nothing.
    """
    spec = f"--cluster-spec={addresses.free_address('127.0.0.1')}"
    ps = [spec, "--model=none", f"--workers={count}", f"--out={folder / 'out'}", *ps_flags]
    flags = [
        spec,
        f"--argument={script}",
        f"--launch={time.monotonic_ns()}",
        f"--device={_DEVICE}",
        f"--copies={count}",
        *flags,
    ]
    start, steps, (ours, theirs) = _context.Barrier(count), _context.Array("i", count), _context.Pipe()
    halt = None if killed_in is None else (killed_in, theirs)
    calls = [(_copy, folder / f"copy-{index}", flags, index, start, steps, halt) for index in range(count)]
    with _processes(script, (_ps, folder / "ps", ps), *calls) as (_, *running):
        _await(folder, running, halt and ours)
    return None if halt else ([_figures(folder / f"copy-{index}") for index in range(count)], list(steps))
