"""What `make test-gpu` runs: the core of the differential suite and the cost of a round, on PyTorch and on JAX.

TEST_DEVICE=cpu rehearses it without a card.
"""

import configparser
import importlib.util
import os
import subprocess
import sys


def run(*arguments, **variables):
    subprocess.run([sys.executable, "-m", *arguments], env=os.environ | variables, check=True)


def install():
    (setup := configparser.ConfigParser()).read("setup.cfg")
    core = [name for name in setup["options"]["install_requires"].split() if not name.startswith("tensorflow")]
    run("pip", "install", "--quiet", *core, "psutil", "pytest", "pytest-timeout", "safetensors")
    run("pip", "install", "--quiet", "--no-deps", "--editable", ".")


def test():
    device = {"TEST_DEVICE": os.environ.get("TEST_DEVICE", "cuda"), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    steps = "20" if device["TEST_DEVICE"] == "cpu" else "1000"
    suites = {"torch": ["tests/pytorch"], "jax": ["tests/differential/test_scripts.py", "-k", "not pipeline"]}
    for name, tests in suites.items():
        if importlib.util.find_spec(name) is None:
            print(f"skipped: {name} is not installed")
            continue
        run("pytest", "-q", "-m", "not differential", *tests, KERAS_BACKEND=name, **device)
        run("benchmarks.round_cost", name, steps, **device)


if __name__ == "__main__":
    install() if sys.argv[1:] == ["--install"] else test()
