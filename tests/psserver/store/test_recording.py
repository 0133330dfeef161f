"""The log under a power cut, and a store whose arithmetic fails halfway."""

import copy
import os

import numpy as np
import pytest

import idl
from psserver import PSError
from psserver.optim.optimizers import Optimizer
from psserver.storage import log
from psserver.store import recording
from psserver.store.gate import Gate
from psserver.store.update import Encoded, Update
from psserver.tensors.layout import Version
from tests.psserver.store.rig import APPLIED, Rig

ADAM = Optimizer("adam", 0.1, 0.9)


def send(rig, session, values, sequence):
    values = np.array(values, "f4")
    wire = Encoded([idl.Section(tensor=0, size=values.nbytes)], values.view(np.uint8), {})
    return rig.send(session, Update(sequence, {0: values}, encoded=[wire]))


@pytest.mark.parametrize("gradients", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_log_cut_at_every_byte_keeps_all_that_was_synced_and_repeats_nothing(tmp_path, monkeypatch, gradients):
    rules = {"optimizer": ADAM, "gate": Gate(gradients)}
    rig, records, synced, states = Rig(2, **rules), [], {0: 0}, {}
    base, sessions = rig.checkpoint(), [rig.join("a"), rig.join("b")]
    rig.store.recorder, writer = recording.Recorder(records.append), log.Writer(tmp_path, Version(1, 1))
    monkeypatch.setattr(os, "fsync", lambda file: synced.update({os.fstat(file).st_size: rig.coordinator.version.step}))
    for number in range(6):
        states[rig.coordinator.version.step] = rig.checkpoint().arrays
        send(rig, sessions[number % 2], [number + 1, -1], number // 2 + 1)
        if number in (1, 5):  # groups of several
            writer.append(records)
            records.clear()
    states[rig.coordinator.version.step] = rig.checkpoint().arrays
    monkeypatch.setattr(os, "fsync", lambda _: None)
    (path,) = tmp_path.glob("log-*")
    whole = path.read_bytes()
    assert synced[len(whole)] == 6 // gradients
    for size in range(len(whole) + 1):
        for rest in (b"", bytes(len(whole) - size)):  # what was not synced is gone, or reads as zeros
            path.unlink()  # ext4 syncs a file that is written over
            path.write_bytes(whole[:size] + rest)
            recording.replay(saved := copy.deepcopy(base), log.Reader(tmp_path, Version(1, 0)), ADAM)
            assert saved.step >= max(step for end, step in synced.items() if end <= size)
            np.testing.assert_equal(saved.arrays, states[saved.step])
        if size % 50 == 0 or size == len(whole):  # every client sends all again
            again = Rig(2, saved, 2, **rules)
            for number in range(6):
                send(again, again.join("ab"[number % 2]), [number + 1, -1], number // 2 + 1)
            np.testing.assert_equal(again.checkpoint().arrays, states[6 // gradients])


def test_log_that_starts_in_an_open_step_leaves_a_gap_for_it_and_records_the_next():
    rig, records = Rig(2, gate=Gate(2)), []
    send(rig, rig.join("a"), [1, 1], 1)
    rig.store.recorder = recording.Recorder(records.append, open_step=rig.store.steps.is_open)
    for name, sequence in (("b", 1), ("a", 2), ("b", 2)):
        send(rig, rig.join(name), [1, 1], sequence)
    assert [record and len(record.header["entries"]) for record in records] == [None, 3]


def test_half_applied_update_reaches_no_checkpoint_and_no_later_upload(monkeypatch):
    rig = Rig()
    session = rig.join("a")
    assert rig.upload(session).outcome == APPLIED
    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "step", lambda *_: 1 / 0)
        with pytest.raises(PSError, match="goes back to what is on its disk"):
            rig.upload(session)
    for action in (rig.checkpoint, lambda: rig.upload(session)):
        with pytest.raises(PSError, match="going back"):
            action()
