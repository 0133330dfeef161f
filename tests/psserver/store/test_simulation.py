"""Exactly once, under every fault at once.

Each position of the job has its own coordinate, and a gradient is one-hot on its lease's positions.
"""

import io
import random

import numpy as np
import pytest

import idl
from psserver import PSError
from psserver.client.holdings import Holdings
from psserver.optim import merge
from psserver.storage import checkpoint
from psserver.store.coordinator import Coordinator
from psserver.store.gate import Gate
from psserver.store.ledger import DataPlan
from psserver.store.rounds import RoundRules
from psserver.store.update import Update
from tests.psserver.store.rig import APPLIED, GATHERED, REFUSED, Rig

GATES = {"async": Gate(), "bounded": Gate(1, 2), "sync": Gate(3, 0)}
SCHEDULES = 300


class Simulation:
    def __init__(self, gate, seed, sharded=False, **rules):
        self.random = random.Random(seed)
        self.plan = DataPlan(self.random.randint(1, 23), self.random.randint(1, 3), self.random.randint(1, 4))
        self.rules = {"gate": gate, "plan": self.plan, **rules}
        # After the data come coordinates for a client that has no leases: the duplicate check is its only guard.
        self.extra = 6 if gate.gradients == 1 else 0
        self.size, self.shards = self.plan.total + self.extra, (2, 3, 4) if sharded else (1,)
        self.rig = Rig(self.size, shards=self.random.choice(self.shards), **self.rules)
        self.saved, self.delayed, self.born, self.acknowledged = None, [], 0, set()
        self.saved_acknowledged = set()
        self.actors = [self.worker() for _ in range(self.random.randint(1, 5))]

    def chance(self, probability):
        return self.random.random() < probability

    def deliver(self, name, sequence, coordinates, lease, base):
        gradient = np.zeros(self.size, "f4")
        gradient[coordinates] = -1 / len(coordinates)
        update = Update(sequence, {0: gradient}, base=base, samples=len(coordinates), lease=lease)
        coordinator, before = self.rig.coordinator, self.rig.coordinator.totals.updates_applied
        bound, step = self.rules["gate"].max_staleness, coordinator.version.step
        if self.rig.followers and self.chance(0.1):
            self.rig.deposit(update)  # a try that never reached its commit
        receipt = self.rig.send(coordinator.members.mark_alive(name), update)
        if bound is not None and coordinator.totals.updates_applied > before:
            assert base.generation == coordinator.version.generation
            assert step - base.step <= bound
        return receipt

    def upload(self, *message):
        """Send until a reply comes; requests and replies are lost, and copies turn up late."""
        while True:
            yield
            self.rig.join(message[0])
            if self.chance(0.15):
                self.delayed.append(message)
            receipt = None if self.chance(0.1) else self.deliver(*message)
            if receipt is not None and not self.chance(0.2):
                return receipt

    def worker(self):
        self.born += 1
        name, sequence, taken = f"worker{self.born}", 0, set()
        while True:
            leases = self.rig.claim(self.rig.join(name), self.random.randint(1, 2))
            yield
            for lease in [] if self.chance(0.1) else leases:
                if (lease.generation, lease.id) not in taken:
                    taken.add((lease.generation, lease.id))
                    sequence += 1
                    positions = list(range(lease.start, lease.stop))
                    yield from self.upload(name, sequence, positions, lease, self.rig.coordinator.version)

    def client(self):
        sequence = 0
        # What was acknowledged after the last checkpoint is lost with the ps, so the client sends it anew.
        while True:
            yield
            for coordinate in set(range(self.plan.total, self.size)) - self.acknowledged:
                sequence += 1
                receipt = yield from self.upload("client", sequence, [coordinate], None, self.rig.coordinator.version)
                if receipt.outcome != REFUSED:
                    self.acknowledged.add(coordinate)

    def fault(self):
        if self.chance(0.02):  # a death, and a new worker
            self.actors[self.random.randrange(len(self.actors))] = self.worker()
        if self.chance(0.05):  # everyone who has been silent for a while counts as frozen
            self.rig.now += 6
            self.rig.coordinator.members.expire()
        if self.delayed and self.chance(0.1):
            message = self.delayed.pop(self.random.randrange(len(self.delayed)))
            try:
                self.deliver(*message)
            except PSError as error:
                assert "join first" in str(error)
        if self.chance(0.08):
            self.saved, self.saved_acknowledged = io.BytesIO(), set(np.flatnonzero(self.rig.w[self.plan.total :]))
            checkpoint.write(self.rig.checkpoint(), self.saved)
        for follower in self.rig.followers:  # each lags by its own amount
            if self.chance(0.2):
                follower.play(self.random.randint(1, 5))
        if self.chance(0.015):  # any shard dies; all come back, perhaps as another number
            saved, generation = self.saved and checkpoint.read(self.saved), self.rig.coordinator.version.generation
            self.rig = Rig(self.size, saved, generation + 1, shards=self.random.choice(self.shards), **self.rules)
            self.acknowledged &= {self.plan.total + index for index in self.saved_acknowledged}
            self.delayed = []  # they died with their connections

    def run(self):
        client = self.client()
        for _ in range(100_000):
            if self.rig.coordinator.ledger.finished and len(self.acknowledged) == self.extra:
                return self.rig
            self.fault()
            next(self.random.choice([*self.actors, client]))
        raise AssertionError("the job did not end")

    def is_exact(self):
        rig, plan, gate = self.run(), self.plan, self.rules["gate"]
        # A step is a mean, so a sample weighs one over the samples in its step.
        per_step = plan.lease_samples * gate.gradients
        place = np.arange(plan.total) % plan.samples
        in_step = np.minimum(per_step, plan.samples - place // per_step * per_step)
        counts = rig.w * np.concatenate([in_step, np.ones(self.extra)])
        return np.allclose(counts, 1, atol=1e-5) and rig.coordinator.totals.samples_applied == len(counts)


class InRounds(Simulation):
    """A delta is 1 at each position that was trained on. Workers train on while it travels, as real ones do."""

    def __init__(self, seed, sharded=False):
        super().__init__(Gate(), seed, sharded, policy=RoundRules())

    def deliver(self, name, sequence, coordinates, trained_ranges, base):
        if trained_ranges is None:
            return super().deliver(name, sequence, coordinates, None, base)
        delta = np.bincount(coordinates, minlength=self.size).astype("f4")
        update = Update(sequence, {0: delta}, idl.Kind.DELTA, base, len(coordinates), round=trained_ranges)
        return self.rig.send(self.rig.coordinator.members.mark_alive(name), update)

    def claim(self, name, pace):
        session, rounds = self.rig.join(name), self.rig.store.policy
        rounds.observe(session, pace)
        return rounds.claim(session, wanted=True)[0]

    def train(self, holdings, size):
        steps = self.random.randint(0, 3)
        return [position for _ in range(steps) if holdings for position in range(*holdings.take(size))]

    def worker(self):
        self.born += 1
        name, sequence, holdings, unsent = f"worker{self.born}", 0, Holdings(), []
        pace = idl.Pace(batch_size=self.random.randint(1, 4), step_seconds=self.random.choice([0.01, 0.1, 3]))
        while True:
            leases = self.claim(name, pace)
            yield
            if not holdings.accept(idl.Grant(state=idl.JobState.TRAINING, leases=leases)):
                holdings, unsent = Holdings(), []
            unsent += self.train(holdings, pace.batch_size)
            if unsent:
                sequence += 1
                message = name, sequence, unsent, holdings.cut(), self.rig.coordinator.version
                unsent = self.train(holdings, pace.batch_size)
                while (receipt := (yield from self.upload(*message))).outcome == GATHERED:
                    pass
                if receipt.outcome != APPLIED:
                    holdings, unsent = Holdings(), []

    def fault(self):
        self.rig.now += 0.02
        super().fault()
        if self.rig.store.policy.due_at() <= self.rig.now and self.chance(0.5):
            self.rig.store.close()

    def is_exact(self):
        rig = self.run()
        return np.array_equal(rig.w, np.ones(self.size)) and rig.coordinator.totals.samples_applied == self.size


@pytest.fixture
def summing_merge(monkeypatch):
    """So that a weight counts how often its sample was applied."""
    monkeypatch.setattr(merge, "shares", lambda speeds: [1.0] * len(speeds))
    monkeypatch.setattr(merge, "discount", lambda _: 1.0)
    monkeypatch.setattr(merge, "momentum", lambda *_: 0.0)


@pytest.mark.parametrize("sharded", [False, True])
def test_every_sample_is_merged_once_whatever_happens(summing_merge, sharded):
    assert [seed for seed in range(SCHEDULES) if not InRounds(seed, sharded).is_exact()] == []


def test_simulation_of_rounds_fails_if_a_delta_commits_its_whole_lease(summing_merge, monkeypatch):
    admit = Coordinator.admit

    def admit_all(coordinator, session, update, staleness):
        if update.round is not None:
            update.round = [lease for lease in session.leases if lease.id in {each.id for each in update.round}]
        return admit(coordinator, session, update, staleness)

    monkeypatch.setattr(Coordinator, "admit", admit_all)
    assert sum(not InRounds(seed).is_exact() for seed in range(20)) > 5


@pytest.mark.parametrize("mode", GATES)
def test_every_sample_is_applied_once_whatever_happens(mode):
    assert [seed for seed in range(SCHEDULES) if not Simulation(GATES[mode], seed).is_exact()] == []


@pytest.mark.parametrize("mode", GATES)
def test_every_sample_is_applied_once_on_every_shard(mode):
    assert [seed for seed in range(SCHEDULES // 3) if not Simulation(GATES[mode], seed, sharded=True).is_exact()] == []


@pytest.mark.parametrize("mode", ["async", "bounded"])
def test_simulation_fails_without_the_duplicate_check(mode, monkeypatch):
    monkeypatch.setattr(Coordinator, "is_retry", lambda *_: False)
    assert sum(not Simulation(GATES[mode], seed).is_exact() for seed in range(20)) > 5
