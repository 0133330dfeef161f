"""Makes a record of each step for the log on the disk, and brings a checkpoint forward by such records.

A record has the entries behind one version, their uploads as they came off the wire, and the books after them.
"""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

import idl
from idl.plain import from_plain, to_plain
from psserver.optim.carry import Rule
from psserver.optim.optimizers import Optimizer
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.schema import Record, SavedCoordinator, SavedEntry, SavedFit, SavedStep, SavedUpload
from psserver.store import entries
from psserver.store.shard import Shard, joined_state, sliced_state, state_tensor_positions
from psserver.store.update import Encoded, Update
from psserver.tensors import buffers
from psserver.tensors.layout import Array, Layout, Version
from psserver.tensors.sharding import Sharding
from psserver.wire import blobs

_ALIGNMENT = 8


class Recorder:
    def __init__(
        self, emit: Callable[[Record | None], None], *, open_step: bool = False, open_round: bool = False
    ) -> None:
        """Emits None for a step that it cannot record, as one that may have been open before this was made."""
        self._emit, self._is_partial = emit, {False: open_step, True: open_round}
        # A client's step may close while a round is open, so each has its own entries.
        self._open: dict[bool, list[tuple[SavedEntry, list[Array]]]] = {False: [], True: []}

    def add(self, entry: idl.Entry, update: Update | None) -> None:
        """Adds an entry to its open step. Call it before the entry is applied."""
        saved: SavedEntry = {"action": entry.action, "rate": entry.rate}
        if entry.momenta:
            saved["momenta"] = entry.momenta
        if update is not None:
            saved["upload"] = {
                "kind": update.kind,
                "samples": update.samples,
                "steps": update.steps,
                "scale": update.scale,
                "slices": [
                    {"sections": to_plain(sections), "rows": [[p, len(ids)] for p, ids in rows.items()]}
                    for sections, _, rows in update.encoded
                ],
                "carried": [[position, *rule] for position, rule in update.carried.items()],
            }
        self._open[entry.action in entries.OF_ROUNDS].append((saved, _blobs(update.encoded) if update else []))

    def commit(self, last: idl.Entry, books: SavedCoordinator, fit: SavedFit | None) -> None:
        """Emits the record of the step that `last` has closed."""
        is_merge = last.action in entries.OF_ROUNDS
        step, self._open[is_merge] = self._open[is_merge], []
        if self._is_partial.pop(is_merge, False):
            self._emit(None)
            return
        header: SavedStep = {"entries": [saved for saved, _ in step], "coordinator": books}
        if fit is not None:
            header["fit"] = fit
        self._emit(Record(header, [blob for _, own in step for blob in own]))


def _blobs(slices: list[Encoded]) -> list[Array]:
    """Lists an upload's bytes. Those that this ps views as raw arrays are copied, since applying overwrites them."""
    parts = []
    for index, (sections, data, rows) in enumerate(slices):
        if index == 0 and any(section.codec == idl.Codec.RAW for section in sections):
            data, original = buffers.allocate(len(data)), data
            data[:] = original
        parts += [*(ids.view(np.uint8) for ids in rows.values()), data, np.zeros(-len(data) % _ALIGNMENT, np.uint8)]
    return parts


def replay(checkpoint: Checkpoint, records: Iterable[Record], optimizer: Optimizer) -> int:
    """Brings the checkpoint forward, in place. Returns the number of steps."""
    if (first := next(records := iter(records), None)) is None:
        return 0
    state, layout, before = checkpoint.state, checkpoint.layout, checkpoint.step
    rounds, sharding = (
        state.get("has_velocity", False),
        Sharding(layout, len(first.header["entries"][0]["upload"]["slices"])),
    )
    positions, version = state_tensor_positions(layout, optimizer, rounds=rounds), Version(state["generation"], before)
    shards = (
        [
            Shard(
                optimizer,
                own,
                version,
                sliced_state(sharding, positions, checkpoint.arrays, index),
                state["counts"],
                rounds=rounds,
            )
            for index, own in enumerate(sharding.layouts)
        ]
        if sharding.count > 1
        else [Shard(optimizer, layout, version, checkpoint.arrays, state["counts"], rounds=rounds)]
    )
    checkpoint.arrays = []
    sessions = {session["id"]: session for session in state["coordinator"]["sessions"]}
    for header, (data,) in itertools.chain([first], records):
        _play(header, data, shards)
        state["coordinator"] = header["coordinator"]
        sessions |= {session["id"]: session for session in header["coordinator"]["sessions"]}
        if "fit" in header:
            state["fit"] = header["fit"]
    state["coordinator"]["sessions"], state["counts"] = list(sessions.values()), shards[0].counts
    states = [shard.state(slots=True) for shard in shards]
    checkpoint.arrays = joined_state(sharding, positions, states) if sharding.count > 1 else states[0]
    return checkpoint.step - before


def _play(step: SavedStep, data: Array, shards: list[Shard]) -> None:
    for saved in step["entries"]:
        entry, update = from_plain(idl.Entry, dict(saved)), None
        for index, shard in enumerate(shards):
            if "upload" in saved:
                update, data = _decoded(saved["upload"], index, data, shard.weights.layout, entry.action)
            entries.apply(entry, shard, update)


def _decoded(upload: SavedUpload, index: int, data: Array, layout: Layout, action: int) -> tuple[Update, Array]:
    """Decodes one shard's slice of an upload. Returns it, and the bytes after it."""
    rows, sections = {}, [from_plain(idl.Section, each) for each in upload["slices"][index]["sections"]]
    for position, count in upload["slices"][index]["rows"]:
        rows[position], data = data[: 8 * count].view(np.int64), data[8 * count :]
    size, layout = sum(section.size for section in sections), layout.narrowed(rows)
    update = Update(0, {}, upload["kind"], None, upload["samples"], upload["steps"], upload["scale"], rows=rows)
    update.carried = {position: Rule(*rule) for position, *rule in upload.get("carried", ())}
    if action != idl.Action.HOLD:
        update.arrays = blobs.decode(layout, sections, data[:size])
    else:
        update.arrays, update.quantised = blobs.decode_lazily(layout, sections, data[:size])
        update.sparse = blobs.sent_by_rows(sections)
    return update, data[size + -size % _ALIGNMENT :]
