import numpy as np
import pytest

import idl
from psserver import Client, PredictClient
from psserver.client.channel import Target
from psserver.client.prefetch import Prefetcher
from psserver.client.session import Session
from tests.daemons import until
from tests.sockets import call_frame, connect, dial, parse


@pytest.fixture
def writer(ps):
    with Client(ps.address) as client:
        client.initialize({"w": np.zeros(4, "f4")})
        yield client


@pytest.mark.parametrize("mode", ["eager", "timed"])
def test_prefetched_snapshots_are_whole_and_never_go_back(ps, writer, mode):
    with Client(ps.address, prefetch=mode) as client:
        steps = []
        for _ in range(50):
            snapshot = client.download()
            assert (snapshot["w"] == -snapshot.version.step).all()
            steps.append(snapshot.version.step)
            client.upload({"w": np.ones(4)})
    assert steps == sorted(steps)
    assert steps[-1] >= 48


def test_hits_misses_and_waste_are_counted(ps, writer):
    clock = [0.0]
    session = Session(Target.of(ps.address, 60), idl.Codec.RAW)
    prefetcher = Prefetcher(session, "eager", lambda: clock[0])
    for pushes, pause in ((0, 0), (1, 0), (2, 100)):
        until(lambda pushes=pushes: prefetcher.report().pushes == pushes)
        clock[0] += pause
        writer.upload({"w": np.ones(4)})
        step = prefetcher.next().version.step
    report = prefetcher.report()
    prefetcher.close(finish=True)
    assert step == 3  # the push from before the pause was thrown away
    assert (report.prefetch_hits, report.prefetch_misses, report.wasted_bytes) == (1, 2, 16)


def park(ticket, step_seconds):
    prefetch = idl.Prefetch(ticket=ticket, step_seconds=step_seconds)
    return call_frame("non_blocking_download", session="s", download=idl.Download(), prefetch=prefetch)


def test_parked_call_is_held_until_hurried_and_then_has_the_newest_weights(ps, writer):
    with connect(ps.address) as control, dial(ps.address) as parked, PredictClient(ps.address) as predictor:
        control.call("join", session="s", name="slow")
        parked.sendall(park(1, 1000.0))
        assert parse(parked, idl.Store.non_blocking_download_result).success.weights is None
        (arrival,) = predictor.forecast()
        assert (arrival.worker, arrival.step_seconds) == ("slow", 1000)
        writer.upload({"w": np.ones(4)})
        control.call("hurry", session="s", ticket=1)
        parked.sendall(park(1, 1000.0))
        assert parse(parked, idl.Store.non_blocking_download_result).success.weights.version.step == 1
        control.call("leave", session="s")
        until(lambda: predictor.forecast() == [])


def test_parked_call_is_answered_by_the_forecast_alone(ps, writer):
    with connect(ps.address) as control, dial(ps.address) as parked:
        control.call("join", session="s")
        parked.sendall(park(1, 0.2))
        assert parse(parked, idl.Store.non_blocking_download_result).success.weights is not None


def test_worker_that_stops_reading_delays_nobody(ps):
    ones = np.ones(3_000_000, "f4")
    with Client(ps.address) as client, connect(ps.address) as control, dial(ps.address) as deaf:
        client.initialize({"w": 0 * ones})
        control.call("join", session="s")
        deaf.sendall(b"".join(park(ticket, None) for ticket in range(1, 20)))
        deaf.recv(1)
        for step in range(1, 6):
            assert client.exchange({"w": ones})["w"][-1] == -step
