"""The accuracy of a job in rounds under real faults, against the same job left alone. Three workers, two shards."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness import FASHION, IMPORTABLE, ONE_THREAD, command, started
from benchmarks.speedup.alone import SEEDS
from benchmarks.speedup.task import SAMPLES, Task
from psserver import Client
from psserver.config.addresses import free_address

_TASK = Task("mlp", "adam", 0.001, step_seconds=0.015)


def _accuracy(seed: int, *, faults: bool) -> float:
    address, total = str(free_address()), _TASK.epochs * SAMPLES
    common = ("--cluster-spec", address, "--model", f"{Path(__file__).with_name('models.py')}:padded")
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:

        def start(*arguments: object) -> subprocess.Popen[str]:
            environment = os.environ | ONE_THREAD | IMPORTABLE | _TASK.as_environment()
            return stack.enter_context(started(command(*arguments), env=environment))

        def await_progress(share: float) -> None:
            while client.get_global_status().samples_applied < share * total:
                time.sleep(0.05)

        job = ("--data", FASHION, "--epochs", _TASK.epochs, "--seed", seed, "--workers=3", "--checkpoint-every=1")
        ps_command = ("ps-daemon", *common, *job, "--servers=2", "--out", out, "--exit-when-done")
        servers = [start(*ps_command, "--index", index) for index in range(2)]
        workers = [start("worker-daemon", *common, "--index", index) for index in range(3)]
        with Client(address) as client:
            for index, share in enumerate((0.2, 0.4) if faults else ()):
                await_progress(share)
                servers[index].kill()
                servers[index].wait()
                servers[index] = start(*ps_command, "--index", index)
            for worker, number, share in zip(
                workers, (signal.SIGKILL, signal.SIGSTOP) * faults, (0.6, 0.8), strict=False
            ):
                await_progress(share)
                worker.send_signal(number)
        servers[0].wait()
        summary = json.loads(Path(out, "summary.json").read_text())
    assert summary["samples_applied"] == total
    return float(summary["test_accuracy"])


if __name__ == "__main__":
    for disturbed in (False, True):
        each = [_accuracy(seed, faults=disturbed) for seed in SEEDS]
        print(
            f"{'with faults' if disturbed else 'left alone'}: median accuracy {statistics.median(each):.4f} {each}",
            flush=True,
        )
