"""Copies with their own data keep level, whatever their sizes and speeds, and the job stops without one of them."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import idl
from psserver.errors import InputError
from psserver.store import fit
from psserver.store.ledger import DataPlan
from psserver.store.own_data import LevelRules
from psserver.store.update import Update
from tests.psserver.store.rig import Rig


class Job(Rig):
    def __init__(self, sizes, seconds=(0.01,) * 4, record=None, **options):
        config = idl.FitConfig(
            script="", optimizer="", first_epoch=0, epochs=1, batches=0, batch_size=1, owners=len(sizes)
        )
        decision = idl.Decision(epoch=0, ends=False, state=b"", scores={}, keep=False, attachments=[])
        start = idl.Start(id="", signature={}, config=config, decision=decision, continues=False)
        record = record or fit.decided(fit.first_record(idl.Call(index=0), start, "0", 0, None), decision)
        super().__init__(plan=DataPlan(**record["plan"]), policy=LevelRules(), **options)
        self.fit, self.sizes, self.seconds = fit.Fit(self.coordinator, record), sizes, seconds
        self.store.fit = self.fit

    def claim(self, number, digest=""):
        own = idl.OwnData(owner=f"copy {number}", batches=self.sizes[number % len(self.sizes)], digest=digest)
        pace = idl.Pace(batch_size=1, step_seconds=self.seconds[number], epoch=idl.Epoch(call=0, number=0, own=own))
        self.store.policy.observe(session := self.join(f"{number} {self.coordinator.version.generation}"), pace)
        self.fit.add_owner(own)
        return session, *self.store.policy.claim(session, wanted=True)

    def train(self, number):
        """Makes a round's steps, and returns their batches."""
        session, leases, plan = self.claim(number)
        fronts, left = [], plan.steps
        for lease in map(copy.copy, leases):
            if left:
                lease.stop = min(lease.stop, lease.start + left)
                fronts, left = [*fronts, lease], left - (lease.stop - lease.start)
        if fronts:
            self.send(session, Update(session.sequence + 1, {0: np.ones(1, "f")}, idl.Kind.DELTA, round=fronts))
        return [position - plan.own_start for front in fronts for position in range(front.start, front.stop)]


@given(
    st.lists(st.integers(0, 150), min_size=1, max_size=4).filter(any),
    st.permutations([0.001, 0.01, 0.02, 0.3]),
    st.integers(0, 9),
)
def test_each_batch_is_applied_once_and_the_copies_keep_level_through_a_crash(sizes, seconds, crash):
    job, seen, numbers = Job(sizes, seconds), [[] for _ in sizes], range(len(sizes))
    for merges in range(1000):
        if merges == crash:
            job = Job(sizes, seconds, job.fit.save(), checkpoint=job.checkpoint(), generation=2)
        for number in numbers:
            job.claim(number)
        if job.fit.phase != idl.Phase.OPEN:
            break
        for number in numbers:
            seen[number] += job.train(number)
        assert job.store.policy.due_at() <= job.now
        job.store.close()
        ahead = max((len(own) - 2) / size for own, size in zip(seen, sizes, strict=True) if size)
        assert all((len(own) + 2) / size >= ahead - 0.1 for own, size in zip(seen, sizes, strict=True) if size)
    assert seen == [list(range(size)) for size in sizes]


def test_merge_waits_for_a_slow_copy_and_the_job_stops_if_it_stays_away():
    job = Job([400, 400], progress_timeout=60)
    assert job.train(0) == []
    job.claim(1)
    assert job.train(0)
    for job.now in (30, 89, 91):
        job.join("0 1")
        job.coordinator.members.expire()
        assert job.store.policy.due_at() > job.now
        assert (job.fit.lacking_data() is None) == (job.now < 60)
    assert "only 1 of the 2 copies" in job.fit.lacking_data()


def test_copies_that_hold_the_same_data_or_are_too_many_are_refused():
    (job := Job([5, 5])).claim(0, "same")
    with pytest.raises(InputError, match=r"copy 1 and copy 0 hold the same data.* --exclude PATH"):
        job.claim(1, "same")
    job.claim(1, "other")
    with pytest.raises(InputError, match="has its 2 copies"):
        job.claim(2)
