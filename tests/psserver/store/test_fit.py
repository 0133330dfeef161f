"""A call of `fit` under any order of events: copies train, die and come back, and the ps returns to a checkpoint."""

import copy
import io
import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import idl
from psserver.storage import checkpoint
from psserver.store import fit
from psserver.store.ledger import DataPlan
from psserver.store.rounds import RoundRules
from psserver.store.update import Update
from tests.psserver.store.rig import REFUSED, Rig

EPOCHS, BATCHES, CALL = 3, 5, idl.Call(index=0, launch="one")


def decision(epoch, history):
    state = json.dumps(history).encode()
    return idl.Decision(epoch=epoch, ends=False, state=state, scores={}, keep=False, attachments=[])


class Simulation:
    """Each tally lists the batches of its stretch, and the chief's state is the list of each epoch's."""

    def __init__(self):
        config = idl.FitConfig(script="s", optimizer="", first_epoch=0, epochs=EPOCHS, batches=BATCHES, batch_size=1)
        start = idl.Start(id="first", signature={}, config=config, decision=decision(0, []), continues=False)
        self.generation, self.lives = 0, [0, 0, 0]
        self.start(fit.decided(fit.first_record(CALL, start, "0-0", 0, None), start.decision), None)
        self.save()

    def start(self, record, saved):
        self.generation += 1
        plan = DataPlan(**record["plan"])
        self.rig = Rig(plan=plan, policy=RoundRules(), start_workers=1, generation=self.generation, checkpoint=saved)
        self.rig.store.fit = self.fit = fit.Fit(self.rig.coordinator, record)
        self.stretches = {}

    def session(self, number):
        session = self.rig.join(f"{number}-{self.lives[number]}")
        self.fit.elect(session, idl.WorkerRole.HELPER if number else idl.WorkerRole.CHIEF)
        return session

    def train(self, number):
        session, policy = self.session(number), self.rig.store.policy
        if self.fit.phase != idl.Phase.OPEN or (session.receipt and session.receipt.outcome == idl.Outcome.GATHERED):
            return
        policy.observe(session, idl.Pace(batch_size=1, step_seconds=0.1))
        if leases := policy.claim(session, wanted=True)[0]:
            (front := copy.copy(leases[0])).stop = leases[0].start + 1
            name = f"{session.id} {self.generation} {self.fit.status(session).epoch}"
            batches = [*self.stretches.get(name, ()), front.start]
            base, tally = self.rig.coordinator.version, {name: json.dumps(batches)}
            update = Update(session.sequence + 1, {0: np.ones(1, "f")}, idl.Kind.DELTA, base, 1, round=[front])
            update.tally = tally
            if self.rig.send(session, update).outcome != REFUSED:
                self.stretches[name] = batches

    def merge(self, _=None):
        if self.rig.store.policy.due_at() < np.inf:
            self.rig.store.close()

    def decide(self, number):
        """Any copy may try, and the chief may say the same again."""
        status = self.fit.status(session := self.session(number))
        seen = sorted(batch for tally in status.tallies for batch in json.loads(tally))
        made = decision(status.epoch, [*json.loads(status.state or "[]"), seen])
        for _ in range(2):
            if self.fit.awaits(session, made.epoch):
                assert not number
                self.fit.decide(made)

    def die(self, number):
        self.rig.coordinator.members.leave(self.session(number))
        self.lives[number] += 1

    def save(self, _=None):
        checkpoint.write(self.rig.checkpoint(), file := io.BytesIO())
        self.file = file.getvalue()

    def crash(self, _):
        saved = checkpoint.read(io.BytesIO(self.file))
        self.start(saved.state["fit"], saved)


ACTIONS = ["train"] * 4 + ["merge", "merge", "decide", "decide", "die", "save", "crash"]


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 2)), min_size=30, max_size=120))
def test_chief_hears_of_each_batch_of_each_epoch_once(events):
    simulation = Simulation()
    for action, number in events:
        getattr(simulation, action)(number)
    simulation.merge()
    for number in (1, 2):
        simulation.die(number)
    for action in ("train", "merge", "decide") * EPOCHS * BATCHES:
        getattr(simulation, action)(0)
    assert simulation.fit.phase == idl.Phase.OVER
    assert json.loads(simulation.fit.save()["state"]) == [list(range(BATCHES))] * EPOCHS
    assert simulation.rig.coordinator.totals.samples_applied == EPOCHS * BATCHES
