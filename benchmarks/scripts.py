"""Each script in examples/ alone and under `psctl run --workers 2`: its last figure, over three seeds."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import command

_EXAMPLES = Path(__file__).parents[1] / "examples"
_NAMES = ("pictures", "fine_tuning", "text", "two_heads", "vae")


def _figure(launcher: list[str], name: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        script = [*launcher, str(_EXAMPLES / f"{name}.py"), str(seed)]
        return float(subprocess.check_output(script, cwd=folder, stderr=subprocess.DEVNULL).split()[-1])


if __name__ == "__main__":
    for example in sys.argv[1:] or _NAMES:
        for label, way in (("alone", [sys.executable]), ("two workers", command("psctl", "run", "--workers", 2))):
            figures = [_figure(way, example, seed) for seed in range(3)]
            print(f"{example}, {label}: {statistics.mean(figures):.4f} {figures}", flush=True)
