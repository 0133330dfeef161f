"""A coordinator, a step policy and a shard as one store. Each decision is an entry of the log, applied by all shards.

The caller runs `initialize`, `upload`, `close` and `checkpoint` one at a time: that is the one writer.
Arithmetic goes through `run`, which may use another thread; decisions stay on the caller's.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

import idl
from idl.plain import to_plain
from psserver.errors import InputError, PSError, first_line
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.schema import Header, SavedHistory, SavedJob
from psserver.store import entries
from psserver.store.attachments import Attachments
from psserver.store.coordinator import Coordinator
from psserver.store.fit import Fit
from psserver.store.journal import Journal
from psserver.store.policy import StepPolicy
from psserver.store.recording import Recorder
from psserver.store.sessions import SessionRecord
from psserver.store.shard import Run, Shard, inline, joined_state, sliced_state, state_tensor_positions
from psserver.store.steps import StepByStep
from psserver.store.update import Update
from psserver.tensors.layout import Array, Layout
from psserver.tensors.sharding import Sharding


class Store:
    def __init__(self, coordinator: Coordinator, run: Run = inline) -> None:
        self.coordinator = coordinator
        self.journal: Journal | None = None  # set before there are weights, where there are several ps
        self.recorder: Recorder | None = None  # while the log on the disk is kept
        self.needs_restore = False  # an update is half applied, so the ps must go back to what its disk has
        self.sharding: Sharding | None = None
        self.shares: dict[int, list[Array]] = {}  # the states that the other shards are to start from
        self.run = run
        self.steps = StepByStep(coordinator)
        self.policy: StepPolicy = self.steps  # of the workers; another takes its place once there are weights
        self.fit: Fit | None = None  # in a script's job
        self.attachments = Attachments()
        self._shard: Shard | None = None

    @property
    def initialized(self) -> bool:
        return self._shard is not None

    @property
    def shard(self) -> Shard:
        if self._shard is None:
            raise PSError("the ps has no weights yet; a client must call initialize", idl.ErrorCode.NOT_READY)
        return self._shard

    @property
    def layout(self) -> Layout:
        """The layout of the whole weights, of which this ps may hold a slice."""
        return self.shard.weights.layout if self.sharding is None else self.sharding.layout

    @property
    def state_tensor_positions(self) -> list[int]:
        rules = self.coordinator.rules
        return state_tensor_positions(self.layout, rules.optimizer, rounds=rules.has_velocity)

    def initialize(self, layout: Layout, state: Sequence[Array], counts: Sequence[int] = ()) -> bool:
        """Takes over the first caller's arrays as its state. Returns whether this caller was the first."""
        if self._shard is not None:
            if difference := layout.difference_by_name(self.layout):
                raise InputError(f"the ps already holds different weights: {difference}")
            return False
        sharding = None if self.journal is None else Sharding(layout, self.journal.shards)
        rules, version = self.coordinator.rules, self.coordinator.version
        optimizer, rounds = rules.optimizer, rules.has_velocity

        def start() -> Shard:
            if sharding is None:
                return Shard(optimizer, layout, version, state, counts, self.run, rounds=rounds)
            positions = state_tensor_positions(layout, optimizer, rounds=rounds)
            self.shares = {index: sliced_state(sharding, positions, state, index) for index in range(sharding.count)}
            return Shard(optimizer, sharding.layouts[0], version, self.shares.pop(0), counts, self.run, rounds=rounds)

        self._shard, self.sharding = self.run(start, layout.nbytes), sharding
        if rules.policy is not None:
            self.policy = rules.policy.start(self.coordinator, layout.nbytes)
        return True

    def upload(self, session: SessionRecord, update: Update, deposit: str = "") -> idl.Receipt:
        """Screens an upload and applies it. With several ps, the others hold their slices under `deposit`."""
        self._check_whole()
        self.steps.count_toward_quorum(session)
        policy = self.steps if update.round is None else self.policy
        if update.round is not None and policy is self.steps:
            self.drop(deposit)
            raise InputError("the upload is for a round, but this job does not run in rounds")
        if (receipt := self.coordinator.screen(session, update, policy)) is not None:
            self.drop(deposit)
            return receipt
        if self.recorder is None:
            update.encoded = []
        self.shard.check_room(update)
        with self._changing():
            if update.kind == idl.Kind.PARAMETERS and self.steps.is_open:
                self._apply(self.steps, self.steps.close())  # those gradients were promised a place
            entry = policy.admit(session, update)
            entry.deposit = deposit
            self._apply(policy, entry, update)
            if self.steps.is_full:
                self._apply(self.steps, self.steps.close())
        assert session.receipt is not None
        return session.receipt

    def drop(self, deposit: str) -> None:
        """Has the other shards forget their slices of an upload."""
        if self.journal is not None:
            self.journal.append(idl.Entry(action=idl.Action.DROP, deposit=deposit))

    def close(self) -> None:
        """Ends the open round, or a sync step whose other clients have left."""
        self.shard.check_room()
        if self.policy is not self.steps or self.steps.is_open:
            with self._changing():
                self._apply(self.policy, self.policy.close())

    def _apply(self, policy: StepPolicy, entry: idl.Entry, update: Update | None = None) -> None:
        """Logs an entry, for the other shards and for the disk, and applies it here."""
        coordinator, recorder = self.coordinator, self.recorder
        if (
            entry.action == idl.Action.MERGE and entry.rate and not entry.momenta
        ):  # by this shard's slices, for all shards
            entry.momenta = self.shard.momenta(entry.rate, entry.ceiling)
        if self.journal is not None:
            self.journal.append(entry)
        if recorder is not None:
            self.run(lambda: recorder.add(entry, update), sum(len(e.data) for e in update.encoded) if update else 0)
        entries.apply(entry, self.shard, update)
        if (version := self.shard.weights.version) != coordinator.version:
            policy.commit(version)
            if recorder is not None:
                recorder.commit(entry, coordinator.save(coordinator.committed), self.fit.save() if self.fit else None)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.needs_restore = True
            cause = f"applying an update failed ({type(error).__name__}: {first_line(error)})"
            self.coordinator.log(f"warning: {cause}; going back to what is on the disk")
            raise PSError(f"{cause}, so the ps goes back to what is on its disk", idl.ErrorCode.INTERNAL) from error

    def _check_whole(self) -> None:
        if self.needs_restore:
            raise PSError("it is going back to what is on its disk", idl.ErrorCode.BUSY)

    def checkpoint(self, job: SavedJob, history: SavedHistory | None = None) -> Checkpoint:
        """Copies the state, so that no upload changes it. With several ps its arrays are to be `joined`."""
        self._check_whole()
        state = self.header(job, history, self.layout)
        state["counts"] = list(self.shard.counts)
        if self.coordinator.ledger is not None:
            state["plan"] = vars(self.coordinator.ledger.plan)
        if self.coordinator.rules.has_velocity:
            state["has_velocity"] = True
        if self.fit is not None:
            state["fit"] = self.fit.save()
        return Checkpoint(state, self.shard.state(slots=True), dict(self.attachments))

    def header(self, job: SavedJob, history: SavedHistory | None, layout: Layout) -> Header:
        """Makes the header of a checkpoint that holds weights alone."""
        return {
            "job": job,
            "generation": self.coordinator.version.generation,
            "layout": to_plain(layout.message()),
            "counts": [],
            "coordinator": self.coordinator.save(),
            "history": history,
        }

    def joined(self, states: Sequence[Sequence[Array]]) -> list[Array]:
        assert self.sharding is not None
        return joined_state(self.sharding, self.state_tensor_positions, states)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Starts from a checkpoint, which the caller has checked to be of this job."""
        self.coordinator.restore(checkpoint.state["coordinator"])
        self.attachments = Attachments(checkpoint.attachments)
        if "fit" in checkpoint.state:
            self.fit = Fit(self.coordinator, checkpoint.state["fit"])
        layout, weights = checkpoint.layout, checkpoint.weights
        end = len(layout) + len(layout.trainable) * checkpoint.state.get("has_velocity", False)
        velocity, slots = checkpoint.arrays[len(layout) : end], checkpoint.arrays[end:]
        if not self.coordinator.rules.has_velocity:  # the job may have changed its mode
            velocity = []
        elif slots and not velocity:
            velocity = [np.zeros_like(weights[position]) for position in layout.trainable]
        self.initialize(layout, [*weights, *velocity, *slots], checkpoint.state["counts"])
