"""A coordinator and a shard as one store. With several ps, this is ps 0, and it logs each decision for the others.

The caller runs `initialize`, `upload`, `close` and `checkpoint` one at a time: that is the one writer.
Arithmetic goes through `run`, which may use another thread; decisions stay on the caller's.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

import idl
from idl.plain import to_plain
from psserver.errors import InputError, PSError, first_line
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.schema import Header, SavedHistory, SavedJob
from psserver.store.coordinator import Coordinator
from psserver.store.fit import Fit
from psserver.store.journal import Journal
from psserver.store.recording import Recorder
from psserver.store.rounds import Rounds
from psserver.store.sessions import SessionRecord
from psserver.store.shard import Run, Shard, inline, joined_state, sliced_state, state_tensor_positions
from psserver.store.update import Update
from psserver.tensors.layout import Array, Layout
from psserver.tensors.sharding import Sharding


class Store:
    def __init__(self, coordinator: Coordinator, run: Run = inline) -> None:
        self.coordinator = coordinator
        self.journal: Journal | None = None  # set before there are weights, where there are several ps
        self.recorder: Recorder | None = None  # under --durable
        self.is_spoilt = False  # an update is half applied, so the ps must go back to what its disk has
        self.sharding: Sharding | None = None
        self.shares: dict[int, list[Array]] = {}  # the states that the other shards are to start from
        self.run = run
        self.rounds: Rounds | None = None  # set with the weights, in a job of rounds
        self.fit: Fit | None = None  # in a script's job
        self.in_rounds = coordinator.rules.rounds is not None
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
        """Of the whole weights."""
        return self.shard.weights.layout if self.sharding is None else self.sharding.layout

    @property
    def state_tensor_positions(self) -> list[int]:
        return state_tensor_positions(self.layout, self.coordinator.rules.optimizer, rounds=self.in_rounds)

    def initialize(self, layout: Layout, state: Sequence[Array], counts: Sequence[int] = ()) -> bool:
        """True for the first caller, whose arrays the store now owns."""
        if self._shard is not None:
            if difference := layout.difference_by_name(self.layout):
                raise InputError(f"the ps already holds different weights: {difference}")
            return False
        sharding = None if self.journal is None else Sharding(layout, self.journal.shards)
        optimizer, version, rounds = self.coordinator.rules.optimizer, self.coordinator.version, self.in_rounds

        def start() -> Shard:
            if sharding is None:
                return Shard(optimizer, layout, version, state, counts, self.run, rounds=rounds)
            positions = state_tensor_positions(layout, optimizer, rounds=rounds)
            self.shares = {index: sliced_state(sharding, positions, state, index) for index in range(sharding.count)}
            return Shard(optimizer, sharding.layouts[0], version, self.shares.pop(0), counts, self.run, rounds=rounds)

        self._shard, self.sharding = self.run(start, layout.nbytes), sharding
        self.rounds = Rounds(self.coordinator, layout.nbytes) if rounds else None
        return True

    def upload(self, session: SessionRecord, update: Update, deposit: str = "") -> idl.Receipt:
        """With several ps, `update` is this one's slice, and the others hold theirs under `deposit`."""
        coordinator = self.coordinator
        self._check_whole()
        coordinator.note_part(session)
        if update.round is not None and self.rounds is None:
            self._log(idl.Action.DROP, deposit)
            raise InputError("the upload is for a round, but this job does not run in rounds")
        if (receipt := coordinator.screen(session, update)) is not None:
            self._log(idl.Action.DROP, deposit)
            return receipt
        self.shard.check_room(update)
        with self._changing():
            self._apply(session, update, deposit)
        assert session.receipt is not None
        return session.receipt

    def _apply(self, session: SessionRecord, update: Update, deposit: str) -> None:
        coordinator, shard = self.coordinator, self.shard
        if update.round is not None and self.rounds is not None:
            weight = self.rounds.admit(session, update)
            self._admit(idl.Action.HOLD, update, deposit, weight)
            shard.hold(update, weight)
        elif update.kind == idl.Kind.PARAMETERS:
            if coordinator.step_is_open:
                self._close_step()  # those gradients were promised a place
            coordinator.admit(session, update)
            self._admit(idl.Action.REPLACE, update, deposit)
            shard.replace(update)
            coordinator.commit(shard.weights.version)
            self._record(idl.Action.REPLACE)
        else:
            coordinator.admit(session, update)
            self._admit(idl.Action.GATHER, update, deposit)
            shard.gather(update)
            if coordinator.step_is_full:
                self._close_step()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.is_spoilt = True
            cause = f"applying an update failed ({type(error).__name__}: {first_line(error)})"
            self.coordinator.log(f"warning: {cause}; going back to what is on the disk")
            raise PSError(f"{cause}, so the ps goes back to what is on its disk", idl.ErrorCode.INTERNAL) from error

    def _check_whole(self) -> None:
        if self.is_spoilt:
            raise PSError("it is going back to what is on its disk", idl.ErrorCode.BUSY)

    def due_at(self) -> float:
        """When `close` has work to do, unless more uploads come."""
        if self.rounds is not None:
            return self.rounds.merge_at()
        return -math.inf if self.coordinator.step_is_full else math.inf

    def close(self) -> None:
        """Ends the open round, or a sync step whose other clients have left."""
        self.shard.check_room()
        with self._changing():
            if self.rounds is not None:
                self.merge()
            elif self.coordinator.step_is_open:
                self._close_step()

    def _close_step(self) -> None:
        rate = self.coordinator.learning_rate
        self._log(idl.Action.APPLY, rate=rate)
        self.shard.apply(rate)
        self.coordinator.commit(self.shard.weights.version)
        self._record(idl.Action.APPLY, rate)

    def merge(self) -> None:
        assert self.rounds is not None
        momentum = self.rounds.close()
        self._log(idl.Action.MERGE, rate=momentum)
        self.shard.merge(momentum)
        self.rounds.commit(self.shard.weights.version)
        self._record(idl.Action.MERGE, momentum)

    def _admit(self, action: int, update: Update, deposit: str, weight: float | None = None) -> None:
        self._log(action, deposit, weight or 0.0)
        if (recorder := self.recorder) is not None:
            self.run(lambda: recorder.admit(update, weight), sum(len(each.data) for each in update.encoded))

    def _record(self, action: int, rate: float = 0.0) -> None:
        if self.recorder is not None:
            books = self.coordinator.save(self.coordinator.committed)
            self.recorder.commit(action, rate, books, self.fit.save() if self.fit else None)

    def _log(self, action: int, deposit: str = "", rate: float = 0.0) -> None:
        if self.journal is not None:
            self.journal.append(action, deposit, rate)

    def checkpoint(self, job: SavedJob, history: SavedHistory | None = None) -> Checkpoint:
        """Later uploads cannot change it. With several ps its arrays are this one's, and are to be `joined`."""
        self._check_whole()
        state = self.header(job, history, self.layout)
        state["counts"] = list(self.shard.counts)
        if self.coordinator.ledger is not None:
            state["plan"] = vars(self.coordinator.ledger.plan)
        if self.in_rounds:
            state["has_velocity"] = True
        if self.fit is not None:
            state["fit"] = self.fit.save()
        return Checkpoint(state, self.shard.state(slots=True))

    def header(self, job: SavedJob, history: SavedHistory | None, layout: Layout) -> Header:
        """For weights alone."""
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
        """The caller has checked that the checkpoint is of this job."""
        self.coordinator.restore(checkpoint.state["coordinator"])
        if "fit" in checkpoint.state:
            self.fit = Fit(self.coordinator, checkpoint.state["fit"])
        layout, weights = checkpoint.layout, checkpoint.weights
        end = len(layout) + len(layout.trainable) * checkpoint.state.get("has_velocity", False)
        velocity, slots = checkpoint.arrays[len(layout) : end], checkpoint.arrays[end:]
        if not self.in_rounds:  # the job may have changed its mode
            velocity = []
        elif not velocity:
            velocity = [np.zeros_like(weights[position]) for position in layout.trainable]
        self.initialize(layout, [*weights, *velocity, *slots], checkpoint.state["counts"])
