"""Real daemons under real faults. Each job must end by itself, with every sample applied once an epoch."""

import json
import signal

import psutil
import pytest

from psserver import Client
from tests.daemons import until
from tests.files import idx_folder
from tests.sockets import Relay

pytestmark = pytest.mark.slow

SAMPLES, EPOCHS = 2000, 8


def start_ps(daemons, mode, model):
    job = (
        "--model",
        model,
        "--data",
        idx_folder(daemons.folder / "data", SAMPLES),
        "--epochs",
        EPOCHS,
        "--batch-size",
        16,
    )
    timing = ("--checkpoint-every", 0.1, "--evaluate-every", 0, "--heartbeat-timeout", 3)
    return daemons.ps(*job, *timing, "--mode", mode, "--workers", 2, "--exit-when-done")


def await_uploads(ps, *indexes):
    """Until each of these workers has had some more uploads applied."""
    with Client(ps.address) as client:

        def counts():
            applied = {worker["name"]: worker["updates_applied"] for worker in client.get_global_status().workers}
            return [applied.get(f"worker-{index}", 0) for index in indexes]

        first = counts()
        until(lambda: all(now >= then + 10 for now, then in zip(counts(), first, strict=True)), "uploads")


def assert_exact(ps, *survivors):
    assert ps.wait() == 0, ps.output
    summary = json.loads((ps.out / "summary.json").read_text())
    assert (summary["samples_applied"], summary["test_accuracy"]) == (EPOCHS * SAMPLES, 1)
    for worker in survivors:
        assert worker.wait() == 0, worker.output


def kill_in_mid_checkpoint(ps):
    def caught():
        if not list(ps.out.glob(".partial-checkpoint-*")):
            return False
        ps.signal(signal.SIGSTOP)
        until(lambda: psutil.Process(ps.process.pid).status() == psutil.STATUS_STOPPED)
        if list(ps.out.glob(".partial-checkpoint-*")):
            return True
        ps.signal(signal.SIGCONT)
        return False

    until(caught, "a checkpoint in the writing")
    ps.kill()


def test_job_survives_cut_connections_and_a_ps_killed_in_mid_upload_and_mid_checkpoint(daemons):
    ps = start_ps(daemons, "async", "mlp")
    with Relay(ps.address) as relay:
        workers = [daemons.worker(relay, 0), daemons.worker(ps, 1)]
        await_uploads(ps, 0, 1)
        for up in (True, False):
            relay.after(5000, up=up, within=10_000)
            assert relay.fired.wait(60)
            await_uploads(ps, 0)
        until(lambda: list(ps.out.glob("checkpoint-*")))
        relay.after(5000, up=True, within=10_000, action=ps.kill)
        assert relay.fired.wait(60)
        ps = daemons.again(ps).expect("resuming from step")
        await_uploads(ps, 0, 1)
        kill_in_mid_checkpoint(ps)
        ps = daemons.again(ps).expect("resuming from step")
        assert_exact(ps, *workers)
    assert "damaged" not in ps.output


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_job_goes_from_two_workers_to_four_to_one_by_kill_freeze_and_sigterm(daemons, mode):
    ps = start_ps(daemons, mode, "sparse")  # whose workers start quickly, without TensorFlow
    workers = [daemons.worker(ps, index, "--model=sparse") for index in range(2)]
    await_uploads(ps, 0, 1)
    for worker in workers:  # held, or the job would be over before the others have started
        worker.signal(signal.SIGSTOP)
    workers += [daemons.worker(ps, index, "--model=sparse") for index in (2, 3)]
    ps.expect("worker-0 is lost: no heartbeat").expect("worker-1 is lost: no heartbeat")
    starting = workers[2:]
    while starting:
        ready = until(lambda: next((worker for worker in starting if "trains" in worker.output), None))
        ready.signal(signal.SIGSTOP)
        starting.remove(ready)
    for worker in workers:
        worker.signal(signal.SIGCONT)
    until(lambda: [ps.output.count(f"worker-{i} joined") >= (2 if i < 2 else 1) for i in range(4)] == [True] * 4)
    for worker, number in zip(workers, (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM), strict=False):
        worker.signal(number)
    assert_exact(ps, workers[3])
    assert ps.output.count("worker-1 is lost") == 2
