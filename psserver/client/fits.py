"""One copy of a script, as the ps knows it: a session that outlasts each call of `fit`, and the calls of `Fits`."""

import atexit
import contextlib
import dataclasses
import itertools
import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import xxhash

import idl
from psserver.client import excerpts, heartbeat, signature, slots
from psserver.client.channel import Channel, Target
from psserver.client.connection import Connection
from psserver.client.session import Session
from psserver.client.signature import Signature, Verdict
from psserver.client.sketch import Sketch
from psserver.config import script
from psserver.config.description import Description
from psserver.config.script import Placement
from psserver.config.spec import Address, ClusterSpec, Source
from psserver.errors import InputError
from psserver.limits import MIB
from psserver.store.attachments import OPTIMIZER, unedited
from psserver.tensors import buffers, spill
from psserver.tensors.layout import Array, Layout, Version
from psserver.wire import blobs

_PATIENCE_SECONDS, _SILENCE_SECONDS = 900.0, 60.0
_FIRST_CONTACT_SECONDS = 60.0
_WORTH_SENDING_AHEAD = MIB // 4

_workers: dict[Address, "ScriptWorker"] = {}  # the latest used is the last


class ScriptWorker:
    def __init__(
        self, target: Target, role: int, name: str | None, device: str, placed: Placement | None = None
    ) -> None:
        self.role, self.is_chief, self.placed = role, role != idl.WorkerRole.HELPER, placed
        self.session = session = Session(target, idl.Codec.LOSSLESS, name, device)
        self._calls, self._open = itertools.count(), contextlib.ExitStack()
        self.call: idl.Call
        self._attached: set[str] = set()
        self.sender = slots.SlotSender(session)
        description = Description.from_json(session.main.call("describe").job)
        self.job, self.identity = description.job, description.identity
        self.copies = (placed and placed.copies) or self.job.workers  # that were started together
        self.is_shared = self.copies > 1  # other copies are here, or expected
        if self.job.timeline:
            session.stopwatch.keep_spans()
        self._open.callback(lambda: session.close(self._report(), finish=False))
        self._open.enter_context(heartbeat.beating(session, self._report, self.job.heartbeat_timeout))
        atexit.register(self.close)

    @staticmethod
    def await_ps(target: Target) -> str:
        """Waits until the ps answers. Returns its job's identity."""
        with contextlib.closing(Channel(target)) as channel:
            return Description.from_json(channel.call("describe").job).identity

    def _report(self) -> idl.Report:
        return self.session.stopwatch.report()

    def close(self) -> None:
        self._open.close()

    def _ask(self, method: str, staged: Sequence[idl.Piece] = (), **arguments: object) -> object:
        session = self.session
        return session.main.run(lambda c: c.call(method, staged, session=session.id, call=self.call, **arguments))

    def enter(self) -> None:
        """Goes on to the script's next call."""
        self.session.drain()  # of a call that was left by an exception
        self.sender.finish()
        launch, is_local = (self.placed.launch, self.placed.is_local) if self.placed else ("", False)
        self.call = idl.Call(index=next(self._calls), launch=launch, is_remote=not is_local)

    def status(self) -> idl.FitStatus:
        status = self._ask("follow_fit", role=self.role)
        assert isinstance(status, idl.FitStatus)
        self.is_chief, self._attached = status.is_chief, set(status.attachments or ())
        self.is_shared = max(self.copies, status.copies) > 1
        return status

    def result(self, own: Sequence[Array] = ()) -> tuple[bytes, dict[int, Array]]:
        """Downloads the chief's state as the call ended or was last kept, and the weights that are not `own`."""
        arguments = {"session": self.session.id, "call": self.call, "digests": list(map(buffers.digest, own))}

        def ask(connection: Connection) -> tuple[bytes, dict[int, Array]]:
            result = connection.call("fit_result", (), slots.ANY_SIZE, **arguments)
            data = connection.take(result.weights.piece)
            return bytes(result.state), blobs.decode(Layout.of(result.layout), result.weights.sections, data)

        return self.session.main.run(ask)

    def attachment(self, name: str) -> Array | None:
        return slots.fetch(self.session, name=name)

    def result_attachment(self, name: str) -> Array | None:
        return slots.fetch(self.session, "result_attachment", call=self.call, name=name)

    def cut(self, epoch: int, batches: int = 0) -> None:
        self._about(epoch, "cut_epoch", batches=batches)

    def attend(self, epoch: int, step: int) -> idl.Attendance:
        attendance: idl.Attendance = self._about(epoch, "attend_epoch", step=step)
        return attendance

    def score(self, epoch: int, scored: idl.Scored) -> idl.Scoring:
        scoring: idl.Scoring = self._about(epoch, "score_epoch", scored=scored)
        return scoring

    def _about(self, epoch: int, method: str, **arguments: object) -> Any:
        number = idl.Epoch(call=self.call.index, number=epoch)
        return self.session.control.call(method, session=self.session.id, epoch=number, **arguments)

    def owners(self) -> int:
        """Counts the copies of a call in which each has its own data."""
        if self.placed and self.placed.has_joined:
            raise InputError("each copy of this job has its own data, so none can be added")
        return self.copies

    def own_data(self, batches: int, sketch: list[Sketch]) -> idl.OwnData:
        """Names this copy's own data by the copy's rank or, without a launcher, by its digest."""
        self.owners()
        digest = xxhash.xxh3_64_hexdigest(json.dumps(sketch).encode()) if sketch and all(sketch) else ""
        if self.role == idl.WorkerRole.EITHER:
            return idl.OwnData(owner=f"the copy with data {digest}" if digest else self.session.name, batches=batches)
        return idl.OwnData(
            owner=f"copy {self.placed.number}" if self.placed else self.session.name,
            batches=batches,
            digest=digest if self.placed else "",
        )

    def check_copy(self, own: Signature, status: idl.FitStatus) -> bool:
        """Refuses a call that is not the chief's. Returns whether the chief's is known by now."""
        if status.signature is None or not status.is_checked:
            return False
        by_hand = self.role == idl.WorkerRole.EITHER and status.phase == idl.Phase.OVER
        signature.check_copy(own, status.signature, self.call.index, takes_result=by_hand)
        return True

    def judge(self, own: Signature, status: idl.FitStatus, can_extend: Callable[[], bool]) -> Verdict:
        """Decides, for the chief, whether the call that the ps has from an earlier launch is still this script's."""
        stored, is_over = status.signature, status.phase == idl.Phase.OVER
        if stored is None:
            return Verdict.ANEW
        if self.role == idl.WorkerRole.EITHER or self.placed is None:
            return signature.judge_by_hand(own, stored, is_over=is_over)
        flag, where = self.placed.on_edit, f"call {self.call.index + 1} of fit in {self.job.out}"
        extends = flag == "resume" and is_over and own["epochs"] != stored["epochs"] and can_extend()
        return signature.judge(own, stored, where, flag, was_finished=status.was_finished, can_extend=extends)

    # For the chief

    def attach(self, attachments: Mapping[str, Array]) -> None:
        """Uploads those that the ps lacks. Each is named for its content."""
        for name in attachments.keys() - self._attached:
            slots.attach(self.session, name, attachments[name])

    def begin(
        self,
        signature: dict[str, str],
        config: idl.FitConfig,
        decision: idl.Decision,
        layout: Layout,
        weights: Sequence[Array],
        *,
        continues: bool,
    ) -> None:
        start = idl.Start(
            id=secrets.token_hex(8), signature=signature, config=config, decision=decision, continues=continues
        )
        held = self._held_among(weights)
        sections = [blobs.encode(p, array, idl.Codec.RAW) for p, array in enumerate(weights) if p not in held]
        blob, staged = blobs.pack(sections, reply=False)
        self.session.expect(layout)
        self._ask("begin_fit", staged, start=start, layout=layout.message(), blob=blob, held=held)
        if layout.nbytes > _WORTH_SENDING_AHEAD:
            self.sender.connect()

    def _held_among(self, weights: Sequence[Array]) -> dict[int, str]:
        """Gives the digests of those that the ps has from the last call, as it has a frozen base."""
        digests = {p: buffers.digest(array) for p, array in enumerate(weights) if array.nbytes >= excerpts.SMALLEST}
        held = self._has([idl.Excerpt(size=weights[p].nbytes, digest=digest) for p, digest in digests.items()])
        return dict(itertools.compress(digests.items(), held))

    def _has(self, named: list[idl.Excerpt]) -> list[bool]:
        return list(self.session.main.call("has_excerpts", session=self.session.id, excerpts=named)) if named else []

    def adopt(self, signature: dict[str, str], config: idl.FitConfig) -> None:
        self._ask("adopt_fit", signature=signature, config=config)

    def begin_edit(self, epoch: int, positions: list[int]) -> Version:
        version = self._ask("begin_edit", epoch=epoch, tensors=positions)
        assert isinstance(version, idl.Version)
        return Version.of(version)

    def without_edits(self, epoch: int, weights: Sequence[Array]) -> list[Array]:
        """Undoes, in the weights that this epoch is to open with, an edit that no decision has followed."""
        names = {position: unedited(epoch, position) for position in range(len(weights))}
        kept = {position: self.attachment(name) for position, name in names.items() if name in self._attached}
        return [
            array if (data := kept.get(position)) is None else data.view(array.dtype).reshape(array.shape)
            for position, array in enumerate(weights)
        ]

    def decide(self, decision: idl.Decision) -> None:
        self._ask("decide_fit", decision=decision)

    def send_slots_ahead(self, data: Array | None) -> None:
        """Starts to upload the slots that the call will end with, while the links carry its weights the other way."""
        if data is not None and len(data) > _WORTH_SENDING_AHEAD:
            self.sender.start(data)

    def attach_slots(self, data: Array) -> None:
        """Uploads them, unless just these went ahead and are still there."""
        is_there = self.sender.finish() and all(
            self._has([idl.Excerpt(size=len(data), digest=spill.digest(data), slots_start=0)])
        )
        if not is_there:
            slots.attach(self.session, OPTIMIZER, data)

    def store_model(self, kind: int, file: Array, places: Iterable[range], attached: Array | None = None) -> None:
        """Uploads a model's file, but for the arrays at `places` that are the ps's weights or `attached` slots."""
        session, named = self.session, excerpts.of(file, places, attached)

        def send(connection: Connection) -> bool:
            slots.append(connection, session, excerpts.without(file, named))
            return bool(connection.call("store_model", session=session.id, kind=kind, excerpts=named))

        while True:
            named = list(itertools.compress(named, self._has(named)))
            if session.main.run(send):
                return

    def report(self) -> None:
        """Sends this copy's stopwatch now, so that the summary has it."""
        self.session.main.call("heartbeat", session=self.session.id, report=self._report())


def latest_worker() -> ScriptWorker | None:
    return next(reversed(_workers.values()), None)


def worker_for(cluster: Source | None, device: Callable[[], str]) -> ScriptWorker:
    """Gives this process's one worker for a cluster, or else for that of `psctl run`."""
    if (placed := script.placement() if cluster is None else None) is not None:
        spec = ClusterSpec.load(placed.spec)
        spec = dataclasses.replace(spec, token_file=placed.token_file or spec.token_file)
        target, name = Target.of(spec, placed.patience, tls_ca=placed.tls_ca), placed.name
        role = idl.WorkerRole.HELPER if placed.number else idl.WorkerRole.CHIEF
    else:
        assert cluster is not None
        target, name, role = Target.of(cluster, _FIRST_CONTACT_SECONDS), None, idl.WorkerRole.EITHER
    worker = _workers.pop(target.address, None)
    if (worker is None or cluster is not None) and ScriptWorker.await_ps(target) != (worker and worker.identity):
        if worker is not None:  # a notebook outlives its ps
            worker.close()
        target = dataclasses.replace(target, patience=_PATIENCE_SECONDS, silence=_SILENCE_SECONDS)
        worker = ScriptWorker(target, role, name, device(), placed)
    assert worker is not None
    _workers[target.address] = worker
    return worker
