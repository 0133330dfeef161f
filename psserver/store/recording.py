"""Under `--durable`: each step as a record of the log, and a checkpoint brought forward by such records.

A record has the uploads behind one version, as they came off the wire, and the coordinator's books after it.
"""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

import idl
from idl.plain import from_plain, to_plain
from psserver.optim.optimizers import Optimizer
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.schema import Record, SavedCoordinator, SavedFit, SavedStep, SavedUpload
from psserver.store.shard import Shard, joined_state, sliced_state, state_tensor_positions
from psserver.store.update import Encoded, Update
from psserver.tensors.layout import Array, Layout, Version
from psserver.tensors.sharding import Sharding
from psserver.wire import blobs

_ALIGNMENT = 8


class Recorder:
    def __init__(self, emit: Callable[[Record], None]) -> None:
        self._emit = emit
        # A client's step may close while a round is open, so each has its own uploads.
        self._open: dict[bool, list[tuple[SavedUpload, list[Array]]]] = {False: [], True: []}

    def admit(self, update: Update, weight: float | None) -> None:
        """Copies its bytes, which applying it overwrites. A round's delta has a weight."""
        saved: SavedUpload = {
            "kind": update.kind,
            "samples": update.samples,
            "steps": update.steps,
            "scale": update.scale,
            "weight": weight,
            "slices": [
                {"sections": to_plain(sections), "rows": [[p, len(ids)] for p, ids in rows.items()]}
                for sections, _, rows in update.encoded
            ],
        }
        self._open[weight is not None].append((saved, list(map(_joined, update.encoded))))

    def commit(self, action: int, rate: float, books: SavedCoordinator, fit: SavedFit | None) -> None:
        is_merge = action == idl.Action.MERGE
        uploads, self._open[is_merge] = self._open[is_merge], []
        header: SavedStep = {"action": action, "rate": rate, "uploads": [u for u, _ in uploads], "coordinator": books}
        if fit is not None:
            header["fit"] = fit
        self._emit(Record(header, [blob for _, own in uploads for blob in own]))


def _joined(encoded: Encoded) -> Array:
    padding = np.zeros(-len(encoded.data) % _ALIGNMENT, np.uint8)
    return np.concatenate([*(ids.view(np.uint8) for ids in encoded.rows.values()), encoded.data, padding])


def replay(checkpoint: Checkpoint, records: Iterable[Record], optimizer: Optimizer) -> int:
    """Brings the checkpoint forward, in place. Returns the number of steps."""
    if (first := next(records := iter(records), None)) is None:
        return 0
    state, layout, before = checkpoint.state, checkpoint.layout, checkpoint.step
    rounds, sharding = state.get("has_velocity", False), Sharding(layout, len(first.header["uploads"][0]["slices"]))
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
    for upload in step["uploads"]:
        for index, shard in enumerate(shards):
            update, data = _decoded(upload, index, data, shard.weights.layout)
            if upload["weight"] is not None:
                shard.hold(update, upload["weight"])
            else:
                (shard.replace if step["action"] == idl.Action.REPLACE else shard.gather)(update)
    for shard in shards if step["action"] != idl.Action.REPLACE else ():
        (shard.merge if step["action"] == idl.Action.MERGE else shard.apply)(step["rate"])


def _decoded(upload: SavedUpload, index: int, data: Array, layout: Layout) -> tuple[Update, Array]:
    """One slice, and the bytes after it."""
    rows, sections = {}, [from_plain(idl.Section, each) for each in upload["slices"][index]["sections"]]
    for position, count in upload["slices"][index]["rows"]:
        rows[position], data = data[: 8 * count].view(np.int64), data[8 * count :]
    size, layout = sum(section.size for section in sections), layout.narrowed(rows)
    update = Update(0, {}, upload["kind"], None, upload["samples"], upload["steps"], upload["scale"], rows=rows)
    if upload["weight"] is None:
        update.arrays = blobs.decode(layout, sections, data[:size])
    else:
        update.arrays, update.quantised = blobs.decode_lazily(layout, sections, data[:size])
    return update, data[size + -size % _ALIGNMENT :]
