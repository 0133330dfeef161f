"""Writes each step to the log, and holds answers back until what they show is on the disk. Greenlets only.

A step is *safe* once a checkpoint holds it, or the log leads to it without a gap from a checkpoint of its generation.
The log is on from the start in a plain store and under `--durable`. Elsewhere a client's first upload starts it.
"""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from enum import Enum
from typing import cast

from gevent.event import Event

import idl
from psserver import recovery
from psserver.errors import PSError, first_line
from psserver.limits import MIB
from psserver.server.job.preparation import Prepared
from psserver.server.rpc.changes import Changes
from psserver.server.rpc.pools import Pool
from psserver.storage import log as wal
from psserver.storage import places, remote
from psserver.storage.folder import Folder
from psserver.storage.schema import Record
from psserver.store.recording import Recorder
from psserver.store.sessions import SessionRecord
from psserver.store.store import Store
from psserver.tensors.layout import Version

log = logging.getLogger(__name__)

# A checkpoint is due once playing the log would take a few times as long as reading one.
_WEIGHTS_PER_LOG, _SMALLEST_WEIGHTS, _RECORD_COST = 6, 32 * MIB, MIB // 32
_PATIENCE_SECONDS = 20.0
# Handing a write to a thread costs more than a quick disk's sync of a few records.
_INLINE_BYTES, _INLINE_SECONDS = MIB // 16, 0.001

_Break = Enum("_Break", ["NEW_SEGMENT", "GAP"])


class Durability:
    def __init__(self, store: Store, prepared: Prepared, folder: Folder, restored_step: int | None) -> None:
        self.want_checkpoint: Callable[[], None] = lambda: None
        self.has_overflowed: Callable[[], bool] = lambda: False  # so that no checkpoint can be written
        self._store, self._out, self._disk, self._cutting = store, folder, Pool(1), Pool(1)
        self._folder = wal.folder_of(folder.name, prepared.description.identity)
        self._is_allowed = prepared.given.durable is not False
        self._may_start_log = not prepared.description.script and store.journal is None
        self._has_clients = self._is_announced = False
        self._generation = store.coordinator.version.generation
        self._queue: list[Record | _Break] = []
        self._queued, self._synced = Event(), Changes()
        self._writer: wal.Writer | None = None
        self._failure: str | None = None  # the latest
        self._is_broken = False  # this segment
        self._is_quick = False  # the last sync
        self._is_checkpointing = False  # a sync may then have to wait for all of that
        self._safe = -1 if restored_step is None else restored_step
        self._checkpoints: list[int] = []  # the steps of this generation's last two
        self._logged = range(0)  # the latest steps that are in the log without a gap
        self._cost = 0  # of playing this segment
        self._is_overdue = False  # the log has asked for a checkpoint for its length, and got none yet
        if prepared.description.job.durable:
            store.recorder = Recorder(self._append)

    # For the Store service

    def expect_upload(self, session: SessionRecord, kind: int) -> None:
        """Starts the log for a client, which cannot redo what a crash loses. Call it holding the writer."""
        if self._is_overdue and self.has_overflowed() and kind != idl.Kind.PARAMETERS:  # or it would fill the disk
            raise PSError(
                "the weights have overflowed, and the log is full; upload new parameters, "
                f"or stop the ps and run `psctl accept-loss {self._out.name}` to go back to its last checkpoint"
            )
        if self._is_allowed and self._store.recorder is None and not session.status.is_worker:
            self._has_clients = True
            if self._may_start_log:  # otherwise it is a checkpoint that makes each of a client's uploads safe
                self._store.recorder = Recorder(self._append, open_step=self._store.steps.is_open, open_round=True)
                self._checkpoints.clear()

    def await_safe(self, version: idl.Version, session: SessionRecord | None) -> None:
        """Waits until no crash can undo this version. With no log, only clients wait, once one has uploaded."""
        if self._store.recorder is None and not (self._has_clients and session and not session.status.is_worker):
            return
        if version.generation != self._generation or version.step <= self._safe:
            return
        if not self._checkpoints or self._store.recorder is None:
            self.want_checkpoint()
        if not self._synced.wait_until(lambda: version.step <= self._safe, _PATIENCE_SECONDS):
            raise PSError(self._failure or "no checkpoint is on the disk yet; see its log", idl.ErrorCode.BUSY)

    def problem(self) -> str | None:
        return None if self._store.coordinator.version.step <= self._safe else self._failure

    # For checkpoints

    def begin_segment(self) -> None:
        """Has the next record begin a new file. Call it holding the writer, at the version of a checkpoint."""
        self._queue.append(_Break.NEW_SEGMENT)
        self._queued.set()
        self._cost, self._is_checkpointing = self._cost if self.has_overflowed() else 0, True

    def note_checkpoint(self, step: int) -> None:
        """Counts a checkpoint as written, and cuts the log back to the one before it. It may raise OSError."""
        before, is_logging = self._checkpoints[-1:], self._store.recorder is not None

        def note() -> None:
            if is_logging and not self._is_announced:
                self._announce(step)
            if is_logging or self._has_clients:
                self._mark(max(step, self._safe))
            elif not before:  # what an earlier ps acknowledged is in this checkpoint
                with contextlib.suppress(OSError):
                    (self._folder / wal.MARK).unlink()
                recovery.forget_log_place(self._out)

        if before:  # on a thread of its own, since freeing a long file takes as long as many syncs
            self._cutting.run(lambda: wal.cut(self._folder, Version(self._generation, before[0])))
        self._disk.run(note)
        self._checkpoints = [*self._checkpoints[-1:], step]
        self._is_checkpointing = self._is_overdue = False
        self._advance()
        if self._store.recorder is not None and len(self._checkpoints) == 1:
            self.want_checkpoint()  # a log follows only its own generation's checkpoints, and that one may get damaged

    def make_room(self) -> None:
        """Removes the part of the log that the newest checkpoint holds, which is kept only in case that is damaged."""
        with contextlib.suppress(OSError, IndexError):
            wal.cut(self._folder, Version(self._generation, self._checkpoints[-1]))

    def _announce(self, step: int) -> None:
        if remote.is_url(self._out.name):
            self._make_folder()
            wal.write_mark(self._folder, Version(self._generation, step))
            for path in (self._folder / wal.MARK, self._folder, self._folder.parent):
                places.sync(path)
            recovery.tell_log_place(self._out, self._folder, self._generation)
            log.info("the log of the steps since the last checkpoint is in %s", self._folder)
        if (kind := places.file_system(self._folder)) in ("tmpfs", "ramfs"):
            log.warning("warning: %s is in memory (%s), so it survives a crash but no power cut", self._folder, kind)
        self._is_announced = True

    def _make_folder(self) -> None:
        if remote.is_url(self._out.name):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)

    def _mark(self, step: int) -> None:
        with contextlib.suppress(OSError):  # one that lags is still true
            wal.write_mark(self._folder, Version(self._generation, step))

    # The log

    def _append(self, record: Record | None) -> None:
        self._queue.append(record or _Break.GAP)
        self._queued.set()
        if record is None:
            return
        # Only rows cost less to play than the whole weights would.
        layout = self._store.layout
        slices = [each["upload"]["slices"][0] for each in record.header["entries"] if "upload" in each]
        dense = sum(not each["rows"] for each in slices)
        touched = {section["tensor"] for each in slices for section in each["sections"]}
        self._cost += _RECORD_COST + max(sum(map(len, record.blobs)), dense * sum(layout[p].nbytes for p in touched))
        if self._cost > _WEIGHTS_PER_LOG * max(layout.nbytes, _SMALLEST_WEIGHTS):
            self._is_overdue = True
            self.want_checkpoint()

    def keep_writing(self) -> None:
        """Writes what is queued, for ever. What arrives during one sync shares the next."""
        while self._queued.wait():
            records = list(itertools.takewhile(lambda item: isinstance(item, Record), self._queue))
            if records:
                del self._queue[: len(records)]
                self._write(cast(list[Record], records))
            elif self._queue:
                self._close_segment()
                self._is_broken = self._queue.pop(0) is _Break.GAP
            else:
                self._queued.clear()
            del records
            if self._is_broken and not self._queue and self._store.coordinator.version.step > self._safe:
                self.want_checkpoint()  # which is then what makes these steps safe

    def _write(self, records: list[Record]) -> None:
        first, last = (record.header["coordinator"]["step"] for record in (records[0], records[-1]))
        logged = range(self._logged.start if self._logged.stop == first else first, last + 1)
        is_chained = self._follows_checkpoint(logged)

        def write() -> None:
            if self._writer is None:
                self._make_folder()
                self._writer = wal.Writer(self._folder, Version(self._generation, first))
            began = time.monotonic()
            self._writer.append(records)
            self._is_quick = time.monotonic() - began < _INLINE_SECONDS
            if is_chained:
                self._mark(max(last, self._safe))

        if self._is_broken:
            return
        try:
            is_small = sum(len(blob) for record in records for blob in record.blobs) <= _INLINE_BYTES
            self._disk.run(write, inline=is_small and self._is_quick and not self._is_checkpointing)
            self._logged, self._failure = logged, None
            self._advance()
        except (OSError, MemoryError) as error:
            self._failure = f"the log in {self._folder} cannot be written: {first_line(error)}"
            self._is_broken = True
            self.make_room()

    def _follows_checkpoint(self, logged: range) -> bool:
        return self._is_announced and bool(self._checkpoints) and logged.start <= self._checkpoints[-1] + 1

    def _advance(self) -> None:
        logged = self._logged.stop - 1 if self._follows_checkpoint(self._logged) else -1
        self._safe = max(self._safe, logged, *self._checkpoints)
        self._synced.announce()

    def _close_segment(self) -> None:
        writer, self._writer = self._writer, None
        with contextlib.suppress(OSError):
            if writer is not None:
                writer.close()
