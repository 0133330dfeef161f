"""`--local-steps` against a real ps, with a replica whose answer is known."""

import numpy as np
import pytest

import idl
from psserver import Client
from psserver.client.channel import Target
from psserver.client.local_steps import LocalSteps
from psserver.client.session import Session
from psserver.config.job import Job
from tests import models
from tests.files import idx_folder
from tests.psserver.client.replica import BIAS, MEAN, Replica

BATCHES = 20  # in two epochs, whose leases have 3, 3, 3 and 1


def train(daemons, *flags, on_step=lambda step, client: None, **job):
    """Returns the bias that each step began with, the ps's weights and its status."""
    model = ("--model", f"{models.__file__}:assorted", "--data", idx_folder(daemons.folder / "data"))
    ps = daemons.ps(*model, "--epochs=2", "--batch-size=20", "--local-steps=3", "--evaluate-every=0", *flags)
    session, replica, starts = Session(Target.of(ps.address, 100), idl.Codec.RAW, device="cpu"), Replica(), []
    with Client(ps.address) as client:
        for step, _ in enumerate(LocalSteps(session, replica, Job(batch_size=20, **job)).batches()):
            starts.append(replica.arrays[BIAS][0])
            on_step(step, client)
            replica.step()
        weights, status = list(client.download().values()), client.get_global_status()
    session.close()
    assert status.samples_applied >= 20 * BATCHES
    return starts, weights, status


@pytest.mark.parametrize("blocking", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_step_starts_from_all_before_it_and_counts_once(daemons, blocking):
    starts, weights, status = train(daemons, blocking=blocking)
    assert starts == list(range(BATCHES))
    assert (weights[BIAS][0], status.updates_applied, status.max_staleness) == (BATCHES, 8, int(not blocking))
    np.testing.assert_allclose(weights[MEAN], 5 * (1 - 0.9**BATCHES), rtol=1e-5)


@pytest.mark.slow
def test_one_worker_makes_both_deltas_of_a_sync_step(daemons):
    starts, weights, _ = train(daemons, "--mode=sync", "--workers=2", mode="sync", workers=2)
    assert starts[:10] == [0, 1, 2, 0, 1, 2, 3, 4, 5, 3]
    assert weights[BIAS][0] == 2 * (3 + (3 * 3 + 1 * 1) / 4)  # the means, by samples


@pytest.mark.slow
def test_data_of_a_refused_delta_and_of_the_steps_after_it_is_trained_on_again(daemons):
    def overtake(step, client):
        for _ in range(5 * (step == 1)):
            client.upload({"10:bias": np.zeros(4)}, kind="delta", base=client.download().version)

    starts, weights, status = train(daemons, "--mode=bounded", "--max-staleness=4", on_step=overtake)
    assert (status.updates_refused, weights[BIAS][0]) == (1, BATCHES)
    assert starts[:4] == [0, 1, 2, 3]
    assert starts[-BATCHES:] == list(range(BATCHES))
