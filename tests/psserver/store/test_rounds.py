import copy
import io
import math

import numpy as np
import pytest

import idl
from psserver.errors import InputError
from psserver.optim import carry, merge
from psserver.optim.optimizers import Optimizer
from psserver.optim.schedule import Schedule
from psserver.storage import checkpoint
from psserver.store.ledger import DataPlan
from psserver.store.rounds import RoundRules
from psserver.store.update import Update
from psserver.tensors.layout import Tensor
from tests.psserver.store.rig import APPLIED, GATHERED, REFUSED, Rig


class Job(Rig):
    """Workers whose steps, of 10 samples, take these seconds."""

    def __init__(self, *step_seconds, samples=100_000, before=0, **options):
        plan = DataPlan(samples, 1, 10, before)
        super().__init__(plan=plan, policy=RoundRules(), start_workers=len(step_seconds), **options)
        self.rounds, self.workers = self.store.policy, [self.join(f"w{i}") for i in range(len(step_seconds))]
        for session, seconds in zip(self.workers, step_seconds, strict=True):
            self.rounds.observe(session, idl.Pace(batch_size=10, step_seconds=seconds))
            self.claim(session)

    def claim(self, session):
        leases, _ = self.rounds.claim(self.join(session.id), wanted=True)
        return leases

    def delta(self, session, *values, base=None, steps=1, samples=10):
        front = copy.copy(self.claim(session)[0])
        front.stop = min(front.stop, front.start + samples)
        arrays = {position: np.float32([value]) for position, value in enumerate(values)}
        base = base or self.coordinator.version
        return self.send(session, Update(session.sequence + 1, arrays, idl.Kind.DELTA, base, 10, steps, round=[front]))

    def round(self, *values):
        for session, value in zip(self.workers, values, strict=False):
            self.delta(session, value)
        self.store.close()


@pytest.mark.parametrize("shards", [1, 2])
def test_merge_gives_each_tensor_its_own_momentum_on_every_shard(shards):
    job = Job(0.1, shards=shards, tensors=[Tensor(name, (1,), "float32") for name in "ab"])
    job.rounds.close = lambda: idl.Entry(action=idl.Action.MERGE, rate=0.9, momenta=[0.0, 0.5])
    job.delta(job.workers[0], 2, 2)
    job.store.close()
    assert [array.tolist() for array in job.checkpoint().weights] == [[2], [3]]


def test_one_workers_deltas_are_added_as_they_are():
    job = Job(0.1)
    for value in range(1, 21):
        job.round(value)
    assert job.w.tolist() == [210]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize(("step_seconds", "deltas"), [((0.1,) * 4, (1, 1, 1, 1)), ((0.1, 0.2, 0.4, 0.4), (4, 2, 1, 1))])
def test_deltas_that_agree_come_to_move_the_weights_by_their_sum(step_seconds, deltas, shards):
    job = Job(*step_seconds, shards=shards)
    for _ in range(60):
        before = job.w[0]
        job.round(*deltas)
    assert job.w[0] - before == pytest.approx(sum(deltas), rel=1e-4)


def test_merge_has_no_more_momentum_than_any_workers_optimizer_bears():
    job = Job(0.1, 0.1, 0.1, 0.1)
    job.rounds.observe(job.workers[1], idl.Pace(batch_size=10, most_momentum=0.25))
    for _ in range(30):
        before = job.w[0]
        job.round(3, 3, 3, 3)
    assert job.w[0] - before == pytest.approx(3 / (1 - 0.25), rel=1e-3)


def test_straight_descent_loses_less_than_a_round_to_the_mean():
    job = Job(0.1, 0.1)
    for _ in range(12):
        job.round(1, 1)
    assert 2 * 11 <= job.w[0] < 2 * 12


def test_corrections_that_all_workers_agree_on_get_no_momentum_whatever_their_lengths():
    job = Job(0.1, 0.4)
    for sign in (1, -1) * 15:
        before = job.w[0]
        job.round(3 * sign, sign)
    assert job.w[0] - before == pytest.approx(-(3 * 2 + 1) / 3)


def test_deltas_that_cancel_get_all_of_it():
    job = Job(0.1, 0.1)
    for sign in (1, -1) * 15:
        before = job.w[0]
        job.round(3 * sign, -sign)
    assert job.w[0] - before == pytest.approx(-(1 + 0.5 / 1.5), rel=1e-4)


def test_statistics_are_blended_as_if_one_worker_had_made_all_the_steps():
    job = Job(0.1, 0.1, tensors=[Tensor("mean", (1,), "float32", idl.Role.AVERAGED, 0.1)])
    job.delta(job.workers[0], 2, steps=3)
    job.delta(job.workers[1], 6, steps=4)
    job.store.close()
    assert job.w[0] == pytest.approx(4 * (1 - 0.9**7))


@pytest.mark.parametrize("workers", [1, 2, 8])
def test_statistics_approach_what_the_steps_see_and_never_pass_it(workers):
    tensors = [Tensor("variance", (1,), "float32", idl.Role.AVERAGED, 0.01)]
    job, momentum, shared = Job(*[0.1] * workers, tensors=tensors), 0.99 if workers == 1 else 0.9, 5 * (workers > 1)
    for rounds in range(1, 5):
        end = 3 + momentum**5 * ((start := job.w.copy()) - 3)
        seen = carry.to_send(carry.Rule(idl.Rule.BLEND), start, end, merge.kept(0.01, 5, shared))
        for session in job.workers:
            job.delta(session, seen[0], steps=5)
        job.store.close()
        assert job.w[0] == pytest.approx(3 * (1 - momentum ** (5 * workers * rounds)), rel=1e-4)


def test_workers_that_have_measured_other_decays_still_move_an_average_by_their_steps():
    start, end, rules = np.float32([1]), np.float32([1.02]), [carry.Rule(idl.Rule.BLEND, b) for b in (0.2, 1e-4)]
    first, second = (carry.to_send(rule, start, end, 1 - rule.blend) for rule in rules)
    gathered = carry.Gathered(rules[0], first, 10, 1, is_statistic=False)
    gathered.add(second, 10, 1, rules[1].blend)
    assert gathered.merged(start) == pytest.approx([1.04], abs=1e-3)


def test_merge_waits_for_those_that_are_due_but_only_once_for_a_frozen_one():
    job = Job(0.1, 0.1)
    (first, frozen), _ = job.workers, job.round(0, 0)
    assert job.rounds.due_at() == math.inf
    job.claim(frozen)
    assert job.delta(first, 1).outcome == GATHERED
    assert 0.4 < job.rounds.due_at() < 0.6
    job.store.close()
    assert first.receipt.outcome == APPLIED
    job.delta(first, 1)
    assert job.rounds.due_at() <= job.now


def test_merge_does_not_wait_for_a_worker_whose_step_outlasts_a_round():
    job = Job(0.1, 3)
    job.round(0, 0)
    job.claim(job.workers[1])
    job.delta(job.workers[0], 1)
    assert job.rounds.due_at() <= job.now


def test_late_delta_joins_the_next_merge_with_less_weight():
    moved = []
    for missed in (0, 3):
        job = Job(0.1, 0.1)
        versions = [(job.coordinator.version, job.round(0))[0] for _ in range(3)]
        job.delta(job.workers[1], 1, base=versions[0] if missed else None)
        job.store.close()
        moved.append(job.w[0])
        assert job.coordinator.totals.max_staleness == missed
    assert moved[1] == pytest.approx(moved[0] / 2)


def test_leases_follow_speed_and_a_slow_worker_gets_none_that_others_would_wait_for():
    def held(job):
        return [sum(lease.stop - lease.start for lease in job.claim(session)) for session in job.workers]

    assert held(Job(0.01, 0.05)) == [100, 20]
    assert held(Job(0.01, 1, samples=500)) == [20, 0]


def test_last_batches_are_shared_so_that_no_worker_runs_out_long_before_the_others():
    job = Job(0.1, 0.1, 0.1, 0.1, samples=50)
    for session in job.workers:
        job.coordinator.work.revoke(session)
    job.rounds = job.store.policy = RoundRules().start(job.coordinator, 4)
    for session in job.workers:
        job.rounds.observe(session, idl.Pace(batch_size=10, step_seconds=0.1))
    held = [sum(lease.stop - lease.start for lease in job.claim(session)) for session in job.workers]
    assert sorted(held) == [10, 10, 10, 20]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_worker_that_sent_its_delta_earlier_gets_more_of_the_last_batches(order):
    job = Job(0.1, 0.1, 0.1, samples=360, before=100_000)
    job.now += 0.6
    for session, samples in zip(job.workers, (40, 50, 60), strict=True):
        job.delta(session, 0, samples=samples)
    job.store.close()
    held = {at: sum(lease.stop - lease.start for lease in job.claim(job.workers[at])) for at in order}
    assert held == {0: 80, 1: 70, 2: 60}


def test_last_data_moves_from_a_frozen_worker_whose_delta_is_then_refused():
    job = Job(0.1, 0.1, samples=20)
    (first, frozen), lease = job.workers, job.claim(job.workers[1])[0]
    job.round(1)
    assert job.claim(first) == []
    job.now += 3
    job.round(1)
    assert job.coordinator.ledger.finished
    late = Update(1, {0: np.float32([1])}, idl.Kind.DELTA, round=[lease])
    assert job.send(frozen, late).outcome == REFUSED
    assert "w1 is overdue" in job.log[-1]


def reread(rig):
    checkpoint.write(rig.checkpoint(), file := io.BytesIO())
    return checkpoint.read(file)


@pytest.mark.parametrize("shards", [1, 2])
def test_checkpoint_keeps_the_velocity_and_the_slots_of_a_clients_gradients(shards):
    job = Job(0.1, 0.1, optimizer=Optimizer("adam"))
    for _ in range(20):
        job.round(1, 2)
    assert len(job.checkpoint().arrays) == 2
    job.upload(job.join("client"))
    resumed = Job(0.1, 0.1, optimizer=Optimizer("adam"), checkpoint=reread(job), generation=2, shards=shards)
    for each in (job, resumed):
        each.round(1, 2)
        each.upload(each.join("client"), [5])
    assert resumed.w == job.w


def test_later_merges_leave_a_checkpoint_as_it_was():
    job = Job(0.1, 0.1)
    job.round(1, 1)
    views = [array[:] for array in job.checkpoint().arrays]
    before = [view.copy() for view in views]
    job.round(5, 5)
    np.testing.assert_array_equal(views, before)


def test_job_may_change_its_mode():
    steps = Rig(optimizer=Optimizer("momentum", 1, 0.5), plan=DataPlan(100_000, 1, 10))
    steps.upload(steps.join("a"))
    saved = reread(steps)
    rounds = Job(0.1, optimizer=steps.coordinator.rules.optimizer, checkpoint=saved)
    rounds.round(10)
    saved = reread(rounds)
    again = Rig(checkpoint=saved, optimizer=steps.coordinator.rules.optimizer)
    again.upload(again.join("a"), [0])
    assert again.w.tolist() == [-1 + 10 - 0.5]


def test_delta_for_a_round_is_an_error_in_another_mode():
    rig = Rig()
    with pytest.raises(InputError, match="does not run in rounds"):
        rig.upload(rig.join("a"), kind=idl.Kind.DELTA, round=[])


def test_first_lease_of_a_warm_up_trains_at_a_rate_above_zero():
    rig = Rig(plan=DataPlan(100, 1, 10), schedule=Schedule(warmup_steps=4))
    assert rig.claim(rig.join("a"), 1)[0].learning_rate == 0.25
