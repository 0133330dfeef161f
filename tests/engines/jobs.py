"""What the tests of the three engines share."""

import contextlib
import json
import os
import subprocess

import psutil

from psserver import Client
from tests.daemons import until

SAMPLES = 35 * 1437

MODEL = """
from helpers.stack import stack


def build(input_shape, num_classes):
    import keras

    model = keras.Sequential(stack(input_shape, num_classes))
    model.compile(keras.optimizers.Adam(0.002, beta_1=0.5), "sparse_categorical_crossentropy")
    return model
"""
HELPER = """
from keras import Input, layers


def stack(shape, classes):
    hidden = [layers.Conv2D(32, 3, activation="relu"), layers.Flatten(), layers.Dense(128, "relu")]
    return [Input(shape), layers.Rescaling(1 / 16), *hidden, layers.Dense(classes, "softmax")]
"""
SCRIPT = """
import os, pathlib, sys
import keras, numpy as np, psserver
from psserver.keras import fit, is_chief

name = f"{psserver.rank()}-of-{psserver.world_size()}-{is_chief()}"
pathlib.Path(sys.argv[1], f"{name}.card").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
x = np.random.normal(size=(640, 3))
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
model.compile(keras.optimizers.SGD(0.1), "mse")
fit(model, x, x @ [1, 2, 3], epochs=8, verbose=0)
print("weights", model.get_weights()[0].ravel().round(1))
"""


def cards_of_a_script(daemons, folder, *launcher):
    """Trains one on two workers, and gives the GPUs that they were given."""
    (folder / "train.py").write_text(SCRIPT)
    job = daemons.start(*launcher, "--out=out", "train.py", folder)
    assert job.wait() == 0, job.output
    assert "weights [1. 2. 3.]" in job.output
    assert json.loads((folder / "out" / "summary.json").read_text())["samples_applied"] == 8 * 640
    assert sorted(path.stem for path in folder.glob("*.card")) == ["0-of-2-True", "1-of-2-False"]
    return sorted(path.read_text() for path in folder.glob("*.card"))


def own_model(folder):
    """The flags for a model file that imports a package beside it."""
    (folder / "helpers").mkdir()
    (folder / "helpers" / "stack.py").write_text(HELPER)
    (folder / "net.py").write_text(MODEL)
    # The default job's schedule. At a constant rate, stale gradients set off spikes, and a job can end in one.
    return "--model", f"{folder}/net.py:build", "--schedule", "cosine"


@contextlib.contextmanager
def service(*command, **environment):
    """An engine's own daemon, with all of its descendants."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | environment}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()


def daemons_of(address):
    """Ours, by their command lines. The PID namespace holds nothing that this test run did not start."""
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if f"--cluster-spec={address}" in (process.info["cmdline"] or ())]


def training_workers(launcher, out):
    """The ps's address and the two workers' processes, once both have had uploads applied."""
    launcher.expect("to look inside")
    address = json.loads((out / "cluster.json").read_text())["ps"][0]
    with Client(out / "cluster.json") as client:
        until(lambda: sum(worker["updates_applied"] > 5 for worker in client.get_global_status().workers) == 2)
    workers = [process for process in daemons_of(address) if "worker.command" in process.cmdline()]
    assert len(workers) == 2
    for worker in workers:  # each runs the copy of the model file that it was sent
        assert not any(str(out.parent) in flag for flag in worker.cmdline())
    return address, workers


def assert_done(launcher, out, address, survivor):
    assert launcher.wait() == 0, launcher.output
    summary = json.loads((out / "summary.json").read_text())
    assert summary["samples_applied"] == SAMPLES
    assert summary["test_accuracy"] >= 0.96, launcher.output
    assert "the job is finished" in (out / "logs" / f"{survivor}.log").read_text()
    assert until(lambda: not daemons_of(address), "the daemons to end")


def name_of(worker):
    return "worker-" + next(flag for flag in worker.cmdline() if flag.startswith("--index=")).partition("=")[2]
