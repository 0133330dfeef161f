"""The Fits service. It runs on the hub."""

import logging
import math
from collections.abc import Callable

import gevent
import numpy as np
from gevent.lock import Semaphore

import idl
from idl.plain import to_plain
from psserver import limits
from psserver.config.description import Description
from psserver.config.models import NO_MODEL
from psserver.errors import InputError, PSError
from psserver.server.job.checkpoints import Checkpoints
from psserver.server.job.lifecycle import Lifecycle
from psserver.server.job.results import Results
from psserver.server.job.script import ScriptFiles
from psserver.server.rpc.peer import Peer
from psserver.server.services.store import attachment_reply, first_weights
from psserver.server.shards.sole import Sole
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.schema import Header, SavedFit
from psserver.store import fit
from psserver.store.attachments import Attachments, unedited
from psserver.store.sessions import SessionRecord
from psserver.tensors import buffers
from psserver.tensors.layout import Layout
from psserver.wire import blobs

log = logging.getLogger(__name__)


class FitsService:
    def __init__(
        self,
        role: Sole,
        lifecycle: Lifecycle,
        checkpoints: Checkpoints,
        results: Results,
        files: ScriptFiles,
        description: Description,
        replace_run: Callable[[Checkpoint], Results],
    ) -> None:
        """`replace_run` starts the next run, and returns that one's results."""
        self._role, self._lifecycle, self._checkpoints, self._results = role, lifecycle, checkpoints, results
        self._store, self._coordinator = role.store, lifecycle.coordinator
        self._files, self._job = files, description.job
        self._first_chief: SessionRecord | None = None  # until the job has a call
        self._replace_run, self._deciding = replace_run, Semaphore()

    def _member(self, session: str) -> SessionRecord:
        self._lifecycle.check_open()
        if self._job.model != NO_MODEL or (self._store.initialized and self._store.fit is None):
            raise InputError("this ps holds another job's weights; give fit a ps-daemon of its own, with --model none")
        if self._lifecycle.stopping.is_set() and not (self._store.fit and self._store.fit.phase == idl.Phase.OVER):
            raise PSError("the job was stopped", idl.ErrorCode.NOT_READY)
        return self._coordinator.members.mark_alive(session)

    def _is_chief(self, member: SessionRecord) -> bool:
        return member is self._first_chief if self._store.fit is None else self._store.fit.is_chief(member)

    # For every copy

    def follow_fit(self, peer: Peer, session: str, call: idl.Call, role: int) -> idl.FitStatus:
        status = idl.FitStatus(phase=idl.Phase.NEW, is_chief=False)
        self._member(session).is_remote = call.is_remote

        def has_work() -> bool:
            nonlocal status
            status = self._status(self._member(session), call, role)
            return status.is_chief or (status.is_checked and status.phase in (idl.Phase.OPEN, idl.Phase.OVER))

        self._lifecycle.changes.wait_until(has_work)
        if (current := self._store.fit) is not None and call.index <= current.index:
            status.signature = self._signature(current, call.index)
            status.was_finished = current.phase == idl.Phase.OVER and self._files.was_finished(current.save())
        if status.phase in (idl.Phase.OPEN, idl.Phase.CLOSED):
            status.layout = self._store.layout.message()
        status.copies = sum(bool(each.status.is_worker) for each in self._coordinator.sessions.active())
        status.has_remote = any(each.is_remote for each in self._coordinator.sessions.values())
        status.attachments = list(self._store.attachments)
        return status

    def _status(self, member: SessionRecord, call: idl.Call, role: int) -> idl.FitStatus:
        if (current := self._store.fit) is not None:
            current.elect(member, role)
        elif role == idl.WorkerRole.CHIEF or (
            role == idl.WorkerRole.EITHER and not (self._first_chief and self._first_chief.active)
        ):
            self._first_chief = member
        if current is None or call.index > current.index:
            return idl.FitStatus(phase=idl.Phase.NEW, is_chief=self._is_chief(member))
        status = idl.FitStatus(phase=idl.Phase.OVER, is_chief=current.is_chief(member))
        if call.index == current.index:
            with self._deciding:  # nobody may go on from a call's end before that is on the disk
                status = current.status(member)
        status.is_checked = current.is_checked(call)
        return status

    def _signature(self, current: fit.Fit, index: int) -> dict[str, str]:
        return current.signature_of(index) or self._files.result_header(index)["fit"]["call"]["signature"]

    def fit_result(self, peer: Peer, session: str, call: idl.Call, digests: list[str]) -> idl.Result:
        self._member(session)
        result = self._files.read_result(call.index)
        own = self._store.run(lambda: list(map(buffers.digest, result.weights)), result.layout.nbytes)
        lacking = [position for position, digest in enumerate(own) if digests[position : position + 1] != [digest]]
        peer.reserve(sum(result.weights[position].nbytes for position in lacking))
        sections = [blobs.encode(position, result.weights[position], idl.Codec.RAW) for position in lacking]
        blob, peer.outgoing = blobs.pack(sections, reply=True)
        state = result.state["fit"]["state"].encode("latin-1")
        return idl.Result(state=state, weights=blob, layout=result.layout.message())

    def result_attachment(self, peer: Peer, session: str, call: idl.Call, name: str) -> idl.Attachment:
        self._member(session)
        return attachment_reply(peer, self._files.read_result(call.index).attachments.get(name))

    def cut_epoch(self, peer: Peer, session: str, epoch: idl.Epoch, batches: int) -> None:
        self._member(session)
        if self._store.fit is not None:
            self._store.fit.cut(epoch, batches)
            self._lifecycle.notify()

    def attend_epoch(self, peer: Peer, session: str, epoch: idl.Epoch, step: int) -> idl.Attendance:
        member, current = self._member(session), self._store.fit
        if current is None:
            return idl.Attendance(is_present=False, others=0)
        if step == idl.Attending.AWAIT_OTHERS:
            self._lifecycle.changes.wait_until(lambda: not current.attend(member, epoch, step).others)
        attendance = current.attend(member, epoch, step)
        self._lifecycle.notify()
        return attendance

    def score_epoch(self, peer: Peer, session: str, epoch: idl.Epoch, scored: idl.Scored) -> idl.Scoring:
        member, current, scoring = self._member(session), self._store.fit, idl.Scoring(is_over=True)

        def is_answered() -> bool:
            nonlocal scoring
            if current is None or self._lifecycle.replaced.is_set():
                return True
            scoring = current.score(member, epoch, scored)
            return scoring.is_over or scoring.start < scoring.stop

        is_answered()
        self._lifecycle.notify()
        self._lifecycle.changes.wait_until(is_answered, min(scored.patience or math.inf, limits.PARK_SECONDS))
        return scoring

    # For the chief. A call that is repeated or overtaken does nothing; `follow_fit` says where the job is.

    def adopt_fit(
        self, peer: Peer, session: str, call: idl.Call, signature: dict[str, str], config: idl.FitConfig
    ) -> None:
        member, current = self._member(session), self._store.fit
        if current is not None and current.is_chief(member) and call.index <= current.index:
            is_edited = signature != self._signature(current, call.index)
            if is_edited and call.index == current.index and current.phase != idl.Phase.OVER:
                current.resize(config)
            current.adopt(member, call, signature if is_edited else None)
            if is_edited:
                self._checkpoints.save(again=True)
            self._lifecycle.notify()

    def begin_fit(
        self,
        peer: Peer,
        session: str,
        call: idl.Call,
        start: idl.Start,
        layout: list[idl.Tensor],
        blob: idl.Blob,
        held: dict[int, str],
    ) -> None:
        member, current, decision = self._member(session), self._store.fit, start.decision
        if not self._is_chief(member) or (current and current.began_with(start)) or not self._has_all(decision):
            return
        tensors = Layout.of(layout)
        named = [idl.Excerpt(size=tensors.at(position).nbytes, digest=digest) for position, digest in held.items()]
        if (found := self._files.find_all(named)) is None:
            return
        arrays = first_weights(peer, tensors, blob, self._store.run, dict(zip(held, found, strict=True)))
        with self._deciding:
            before = None if current is None else current.save()
            is_stage = bool(start.continues and before and before["call"]["index"] == call.index and not before["over"])
            is_replaced = bool(current and current.index >= call.index and not is_stage)
            if before and before["call"]["index"] < call.index and not before["over"]:
                self._write_result(before)  # the script has left that call by an exception
            if is_replaced:
                aside = self._files.copy_aside(call.index)
            record = fit.first_record(call, start, session, self._coordinator.version.step, before)
            first = Checkpoint(self._checkpoints.header(tensors, fit.decided(record, decision)), arrays)
            if is_replaced:
                self._rewind(first.state, call.index - (not start.continues))
            first.attachments = {name: self._store.attachments[name] for name in decision.attachments}
            if first.state["fit"]["over"] or decision.keep:
                self._files.write_result(call.index, first)
            self._lifecycle.closed = True
            if not self._checkpoints.supersede(first):
                self._lifecycle.closed = False
                raise PSError(f"it cannot write a checkpoint to {self._results.folder}", idl.ErrorCode.BUSY)
            if not is_stage:
                self._files.forget_after(call.index, is_replaced=is_replaced)
            log.info("%s %s call %d of fit", member.name, "goes on with" if is_stage else "begins", call.index + 1)
            results = self._replace_run(first)
        if is_replaced:
            log.warning("warning: call %d of fit trains anew; what the job had is now in %s", call.index + 1, aside)
        if not is_stage:
            results.begin_call(call.index, start.config.first_epoch, start.config.epochs)
        elif decision.scores:
            results.add_scores(decision.epoch, _finite(decision.scores))

    def _rewind(self, header: Header, index: int) -> None:
        """Gives a header the counts and the history of this call's end, or of the job's start for -1."""
        books, earlier = header["coordinator"], self._files.result_header(index) if index >= 0 else None
        zero = {"step": 0, "totals": to_plain(idl.Totals()), "train_seconds": 0.0, "loss": None, "staleness": []}
        books.update({name: earlier["coordinator"].get(name, []) if earlier else zero[name] for name in zero})  # type: ignore[typeddict-item]
        present = {each.id for each in self._coordinator.sessions.active()}
        books["sessions"] = [
            *(each for each in (earlier["coordinator"]["sessions"] if earlier else ()) if each["id"] not in present),
            *(
                e | {"status": e["status"] | {"totals": zero["totals"]}}
                for e in books["sessions"]
                if e["id"] in present
            ),
        ]
        header["history"], header["fit"]["first_step"] = earlier.get("history") if earlier else None, books["step"]

    def _has_all(self, decision: idl.Decision) -> bool:
        """Says whether its attachments are here. A restart of the ps loses those that no checkpoint had."""
        return all(name in self._store.attachments for name in decision.attachments)

    def _awaiting(self, member: SessionRecord, call: idl.Call, epoch: int) -> fit.Fit | None:
        """Gives the present call, if it is this one and waits for this member's decision on the epoch."""
        current = self._store.fit
        return current if current and current.index == call.index and current.awaits(member, epoch) else None

    def begin_edit(self, peer: Peer, session: str, call: idl.Call, epoch: int, tensors: list[int]) -> idl.Version:
        member = self._member(session)
        with self._deciding:
            if self._awaiting(member, call, epoch) is None:
                return idl.Version(generation=0, step=0)
            weights = self._role.snapshot()
            for position in tensors:
                weights.layout.at(position)  # which refuses one that it lacks
                data = np.asarray(buffers.bytes_of(weights.arrays[position]))
                self._store.attachments.setdefault(unedited(epoch, position), data)
            if self._job.durable and tensors:  # the log will have the edit, and holds no attachment
                self._checkpoints.save(again=True)
        return weights.version.message()

    def decide_fit(self, peer: Peer, session: str, call: idl.Call, decision: idl.Decision) -> None:
        member, store = self._member(session), self._store
        with self._deciding:
            if (current := self._awaiting(member, call, decision.epoch)) is None:
                return
            if not self._has_all(decision) or decision.generation not in (None, self._coordinator.version.generation):
                return
            store.attachments, record = (
                store.attachments.only(decision.attachments),
                fit.decided(current.save(), decision),
            )
            if decision.scores:
                self._results.add_scores(decision.epoch, _finite(decision.scores))
            if record["over"]:
                cause, epoch = decision.cause, decision.result_epoch
                self._results.end_call(call.index, cause=cause, result_epoch=epoch, diverged=decision.diverged)
            if record["over"] or decision.keep:
                self._write_result(record)
            current.decide(decision)
            if record["over"]:
                store.attachments = Attachments()  # the result has them
                buffers.drop_unused()
                while not (
                    self._checkpoints.save(again=True) or self._checkpoints.overflowed or self._lifecycle.closed
                ):
                    gevent.sleep(1)
                self._checkpoints.remove_older()
                self._results.write_progress()
            elif self._job.durable and decision.attachments:  # the log's next record refers to those
                self._checkpoints.save(again=True)
            else:
                self._checkpoints.hurry()  # so that a crash seldom repeats an epoch that callbacks have seen
        self._lifecycle.notify()

    def _write_result(self, record: SavedFit) -> None:
        header, weights = self._checkpoints.header(self._store.layout, record), list(self._role.snapshot().arrays)
        attachments = dict(self._store.attachments) if record["over"] else {}
        self._files.write_result(record["call"]["index"], Checkpoint(header, weights, attachments))

    def has_excerpts(self, peer: Peer, session: str, excerpts: list[idl.Excerpt]) -> list[bool]:
        self._member(session)
        return [each is not None for each in self._files.find(excerpts)]

    def store_model(self, peer: Peer, session: str, kind: int, excerpts: list[idl.Excerpt]) -> bool:
        rest = peer.take_appended()
        return not self._is_chief(self._member(session)) or self._files.write_model(kind, rest, excerpts)


def _finite(scores: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}
