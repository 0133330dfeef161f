"""Several ps as real processes, against one."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from psserver import Client, PSError
from tests.daemons import Daemons, assert_one_line, run, until
from tests.sockets import Relay

PLAIN = ("--model", "none", "--learning-rate", 1)
WEIGHTS = {"big": np.zeros((900, 100), "f4"), "rest": np.zeros(9_999, "f4"), "one": np.float32(0), "n": np.arange(2)}
ONES = {name: np.ones_like(array) for name, array in WEIGHTS.items() if name != "n"}


def gradients(seed):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(np.shape(array), np.float32) for name, array in ONES.items()}


def assert_same(ours, theirs):
    assert {name: array.tobytes() for name, array in ours.items()} == {n: a.tobytes() for n, a in theirs.items()}


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("shards")) as daemons:
        shards = daemons.shards(3, *PLAIN)
        with Client(shards[0].address) as client:
            client.initialize(WEIGHTS)
        yield shards


def test_sync_steps_on_three_shards_give_the_same_bits_as_on_one(daemons):
    flags = ("--model", "none", "--optimizer", "adam", "--mode", "sync", "--workers", 2)

    def train(address, index):
        with Client(address, "lossless") as client:
            client.initialize(WEIGHTS)
            client.download()
            # Both send the same values, since the order of a mean would change its last bits.
            return [client.exchange(gradients(step), samples=1 + index) for step in range(5)][-1]

    with ThreadPoolExecutor(4) as pool:
        addresses = [daemons.shards(count, *flags)[0].address for count in (1, 3)]
        one, _, three, _ = pool.map(train, np.repeat(addresses, 2), [0, 1] * 2)
    assert_same(three, one)
    assert three.version.step == 5


@pytest.mark.parametrize("prefetch", ["off", "timed"])
@pytest.mark.parametrize("codec", ["raw", "lossless", "bf16", "int8", "topk"])
def test_every_snapshot_is_one_whole_version(three, codec, prefetch):
    def work(_):
        with Client(three[0].address, codec, prefetch) as client, Client(three[0].address) as exact:
            for _ in range(10):
                exact.non_blocking_upload(ONES)
                snapshot = client.download()
                # Top-k's view lags by design, but never on a slice this small.
                for name in ["one"] if codec == "topk" else ONES:
                    np.testing.assert_allclose(
                        snapshot[name], start - snapshot.version.step, rtol=1e-2 if codec == "topk" else 1e-6
                    )

    with Client(three[0].address) as client, ThreadPoolExecutor(3) as pool:
        start = client.upload(WEIGHTS, kind="parameters").version.step
        list(pool.map(work, range(3)))
        assert (client.download()["big"] == -30).all()


@pytest.mark.parametrize("codec", ["topk", "int4", "int2"])
def test_codec_of_changes_loses_nothing_through_shards(three, codec):
    with Client(three[0].address, codec) as client:
        client.upload(WEIGHTS, kind="parameters")
        client.upload(sent := gradients(0))
        for _ in range(150):
            view = client.exchange({name: 0 * array for name, array in ONES.items()})
    for name, array in sent.items():
        np.testing.assert_allclose(view[name], -array, atol=0.02)


def test_each_shard_carries_its_share_when_one_tensor_is_nine_tenths(three):
    with Client(three[0].address) as client:
        before = client.get_global_status().shards

        def traffic():
            pairs = zip(client.get_global_status().shards, before, strict=True)
            return np.array([sum(now[way] - then[way] for way in ("bytes_up", "bytes_down")) for now, then in pairs])

        for _ in range(200):
            client.exchange(ONES)
        until(lambda: traffic().sum() > 200 * 2 * 400_000)
        np.testing.assert_allclose(traffic(), traffic().mean(), rtol=0.1)


def test_client_reaches_the_shards_by_its_own_spec(three, tmp_path):
    with Relay(three[2].address) as tunnel:
        (tmp_path / "spec.json").write_text(json.dumps({"ps": [three[0].address, three[1].address, tunnel.address]}))
        tunnel.after(1000, up=False)
        with Client(tmp_path / "spec.json") as client:
            assert list(client.download()) == list(WEIGHTS)
        assert tunnel.fired.is_set()  # so a download that was cut on one shard was repeated, too


def test_wrong_calls_say_where_to_go_and_change_nothing(three):
    assert_one_line(run("psctl", "status", "--cluster-spec", three[1].address), 2, "this is ps 1", three[0].address)
    with Client(three[0].address) as client:
        version = client.get_global_status().version
        with pytest.raises(PSError, match="NaN"):
            client.upload({"rest": np.r_[np.zeros(9_998), np.nan]})
        assert client.download().version == version


@pytest.mark.parametrize(("victim", "flags"), [(0, ()), (1, ()), (2, ("--no-durable",))])
def test_killing_any_shard_takes_all_back_to_what_is_on_the_disk(daemons, victim, flags):
    shards, kept = daemons.shards(3, *PLAIN, "--checkpoint-every", 1000, *flags), int(not flags)
    with Client(shards[0].address, "lossless") as client:
        client.initialize(WEIGHTS)
        until(lambda: client.get_global_status().checkpoint)
        lost = client.exchange(ONES).version
        shards[victim].kill()
        daemons.again(shards[victim])
        after = client.exchange({name: 5 * array for name, array in ONES.items()})
    assert (after.version.step, after.version.generation > lost.generation) == (kept + 1, True)
    assert all((after[name] == -5 - kept).all() for name in ONES)


def test_sigterm_to_a_shard_loses_no_upload(daemons):
    shards = daemons.shards(2, *PLAIN, "--checkpoint-every", 1000)
    with Client(shards[0].address) as client:
        client.initialize(WEIGHTS)
        client.upload(ONES)
        shards[1].signal(signal.SIGTERM)
        assert shards[1].wait() == 0
        with Client(shards[0].address, timeout=0.1) as hasty, pytest.raises(PSError, match="cannot reach ps 1"):
            hasty.download()
        daemons.again(shards[1])
        assert (client.exchange(ONES)["big"] == -2).all()


@pytest.mark.slow
def test_checkpoint_resumes_on_any_number_of_shards_under_a_running_client(daemons):
    flags = ("--model", "none", "--optimizer", "adam")
    shards, straight = daemons.shards(3, *flags), daemons.ps(*flags)
    with Client(shards[0].address) as ours, Client(straight.address) as theirs:
        for client in (ours, theirs):
            client.initialize(WEIGHTS, tables=["big"])
        for step, count in enumerate((2, 1, 4, None)):
            assert_same(*(client.exchange(gradients(step)) for client in (ours, theirs)))
            assert run("psctl", "stop", "--cluster-spec", shards[0].address).returncode == 0
            assert [shard.wait() for shard in shards] == [0] * len(shards)
            shards = count and daemons.shards(count, *flags, first=shards[0].address, out=shards[0].out)


def test_hundred_clients_lose_no_update(ps):
    clients = [Client(ps.address) for _ in range(100)]
    clients[0].initialize({"w": np.zeros(100, "f4")})
    with ThreadPoolExecutor(100) as pool:
        list(pool.map(lambda i: [clients[i].exchange({"w": np.eye(100)[i]}) for _ in range(5)], range(100)))
    assert clients[0].download()["w"].tolist() == [-5] * 100
    for client in clients:
        client.close()
