from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import idl
from psserver import PSError
from psserver.client.channel import Channel, Target
from psserver.client.outgoing import Outgoing
from psserver.client.peers import Peers
from psserver.client.session import Session
from psserver.tensors.layout import Layout, Tensor


def copy_of_script(ps, planned):
    session = Session(Target.of(ps.address, 60), idl.Codec.RAW, device="cpu")
    session.initialize(Layout([Tensor("w", (1,), "float32")]), [np.zeros(1, "f4")])
    session.main.call("heartbeat", session=session.id, report=idl.Report(stopwatch={}, planned_uploads=planned))
    return session


def peers(ps, copies, patience):
    return Peers(Channel(Target.of(ps.address, 60)), copies, patience)


def test_start_counts_workers_but_not_clients_or_those_that_left_before(ps):
    copy_of_script(ps, 0).close()
    Session(Target.of(ps.address, 60), idl.Codec.RAW).download()
    waiting = peers(ps, 2, 0)
    copy_of_script(ps, 0)
    with pytest.raises(PSError, match="only 1 of 2"):
        waiting.await_start()
    copy_of_script(ps, 0)
    waiting.await_start()
    assert waiting.active == 2


def test_copy_waits_until_the_other_has_done_the_same_share_of_its_uploads(ps):
    other, mine = copy_of_script(ps, 4), copy_of_script(ps, 20)
    for _ in range(10):
        mine.upload(Outgoing({0: np.ones(1, "f4")}))
    with ThreadPoolExecutor(1) as pool:
        level = pool.submit(peers(ps, 2, 60).keep_pace, mine.name, 20)
        for _ in range(2):
            assert not level.done()
            other.upload(Outgoing({0: np.ones(1, "f4")}))
        level.result(60)


def test_copy_that_makes_no_progress_is_left_behind_with_a_warning(ps, caplog):
    copy_of_script(ps, 4)
    peers(ps, 2, 0).await_end()
    assert "going on without it" in caplog.text
