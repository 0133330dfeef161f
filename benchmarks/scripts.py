"""Each script in examples/ alone and under `psctl run --workers 2`: its last figure, over three seeds.

With `--kills`, it is one run in which a worker and then the ps are killed.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import command
from psserver import Client, PSError

_EXAMPLES = Path(__file__).parents[1] / "examples"
_NAMES = ("pictures", "fine_tuning", "text", "two_heads", "vae", "torch_loop", "lightning_module", "hugging_face_lora")
_SHARED = command("psctl", "run", "--workers=2", "--out=job")


def _kill(top: psutil.Process, folder: str, rounds: int, *words: str) -> None:
    """Kills the process whose command has these words, once the job has made so many rounds."""
    while top.status() != psutil.STATUS_ZOMBIE:
        with contextlib.suppress(PSError), Client(f"{folder}/job/cluster.json", timeout=0) as client:
            if client.get_global_status().version.step >= rounds:
                next(each for each in top.children(True) if set(words) <= set(each.cmdline())).kill()
                return
        time.sleep(0.05)
    raise RuntimeError("the job has ended before its fault")


def _figure(launcher: list[str], name: str, seed: int, *, kills: bool = False) -> float:
    with tempfile.TemporaryDirectory() as folder:
        script, errors = [*launcher, str(_EXAMPLES / f"{name}.py"), str(seed)], Path(folder, "errors")
        options = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "stdout": subprocess.PIPE, "stderr": errors.open("w")}
        with psutil.Popen(script, cwd=folder, **options) as top:
            if kills:
                _kill(top, folder, 8, "psserver.launch.script", "--index=1")
                _kill(top, folder, 16, "psserver.server.command")
            output = top.communicate()[0]
        if top.returncode or errors.read_text().count("killed by SIGKILL") != 2 * kills:
            raise RuntimeError(f"{name} failed:\n{errors.read_text()}")
        return float(output.split()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=_NAMES)
    parser.add_argument("--kills", action="store_true")
    args = parser.parse_args()
    for example in args.names:
        if args.kills:
            print(f"{example}, with two kills: {_figure(_SHARED, example, 0, kills=True):.4f}", flush=True)
        for label, way in () if args.kills else (("alone", [sys.executable]), ("two workers", _SHARED)):
            figures = [_figure(way, example, seed) for seed in range(3)]
            print(f"{example}, {label}: {statistics.mean(figures):.4f} {figures}", flush=True)
