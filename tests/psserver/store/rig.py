"""A store with a clock that the test moves."""

import numpy as np

import idl
from psserver.layout import Layout, Tensor
from psserver.store.coordinator import Coordinator, Rules
from psserver.store.gate import Gate
from psserver.store.optimizers import Optimizer
from psserver.store.schedule import Schedule
from psserver.store.store import Store
from psserver.store.update import Update


class Rig:
    def __init__(self, size=1, checkpoint=None, generation=1, tensors=None, **rules):
        self.now, self.events, self.log = 0.0, [], []
        defaults = {"optimizer": Optimizer("sgd", 1.0), "schedule": Schedule(), "gate": Gate()}
        self.coordinator = Coordinator(
            Rules(**defaults | rules), generation, lambda: self.now, self.events.append, self.log.append
        )
        self.store = Store(self.coordinator)
        layout = Layout(tensors or [Tensor("w", (size,), "float32")])
        if checkpoint is None:
            self.store.initialize(layout, [np.zeros(tensor.shape, tensor.dtype) for tensor in layout])
        else:
            self.store.restore(checkpoint)

    @property
    def w(self):
        return self.store.shard.weights.arrays[0]

    def join(self, name):
        return self.coordinator.join(name, name, "cpu")

    def upload(self, session, values=(1,), **fields):
        if lease := fields.get("lease"):
            fields["samples"] = lease.stop - lease.start
        fields.setdefault("sequence", session.sequence + 1)
        return self.store.upload(session, Update(arrays={0: np.array(values, "f4")}, **fields))


APPLIED, GATHERED, REFUSED = idl.Outcome.APPLIED, idl.Outcome.GATHERED, idl.Outcome.REFUSED
