"""The step-by-step loop against a real ps, with a trainer whose answer is known."""

import numpy as np
import pytest

import idl
from psserver import Client, PSError
from psserver.client.channel import Target
from psserver.client.prefetch import Prefetcher
from psserver.client.session import Session
from psserver.config.job import Job
from psserver.data import load
from psserver.errors import Diverged
from tests.files import idx_folder
from worker.loop import Loop


class Counter:
    """Gives every bias a gradient of 1."""

    def __init__(self, data, layout, loss=0.5):
        self.data, self.layout, self.loss = data, layout, loss

    def batch(self, samples):
        return samples

    def rows(self, batch):
        return {}

    def gradient(self, weights, batch):
        return self.loss, {len(weights) - 1: np.ones(4, "f4")}


def loop_of(daemons, *flags, loss=0.5):
    data = str(idx_folder(daemons.folder / "data"))
    ps = daemons.ps("--model=logistic", "--data", data, "--epochs=2", "--batch-size=20", *flags)
    session = Session(Target.of(ps.address, 100), idl.Codec.RAW, device="cpu")
    job = Job(data=data, batch_size=20)
    trainer = Counter(load.for_job(job), session.layout, loss)
    return ps, trainer, Loop(session, Prefetcher(session, job.prefetch), trainer, job)


def test_loss_that_is_not_finite_uploads_nothing_and_a_sound_loop_then_applies_every_batch_once(daemons):
    ps, trainer, loop = loop_of(daemons, "--mode=async", "--optimizer=sgd", "--learning-rate=1", loss=np.nan)
    with pytest.raises(PSError, match="diverged"):
        loop.run()
    loop._session.close()
    session, job = Session(Target.of(ps.address, 100), idl.Codec.RAW, device="cpu"), Job(batch_size=20)
    Loop(session, Prefetcher(session, "timed"), Counter(trainer.data, trainer.layout), job).run()
    with Client(ps.address) as client:
        assert client.download()["1:bias"].tolist() == [-20] * 4


@pytest.mark.slow
def test_gradient_that_overflows_before_the_loss_does_is_divergence_too(daemons):
    _, trainer, loop = loop_of(daemons, "--mode=async")
    for value, words in ((1e20, "square overflows"), (np.nan, "NaN or Inf")):
        trainer.gradient = lambda *_, value=value: (0.5, {1: np.full(4, value, "f4")})
        with pytest.raises(PSError, match=f"diverged: .* '1:bias' .*{words}.*; lower --learning-rate") as caught:
            Loop(loop._session, loop._prefetcher, trainer, loop._job).run()
        assert caught.type is Diverged  # so the exit status is 1, and not that of bad input
