"""`--durable` through real processes. $KILLS sets how often the ps is killed."""

import json
import os
import random
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from psserver import Client
from psserver.config.addresses import free_address
from psserver.wire import codecs
from tests.daemons import assert_one_line, run, until
from tests.files import idx_folder

ONES = np.ones(2000, "f4")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("shards", [1, 2])
def test_kills_at_random_moments_lose_and_repeat_no_acknowledged_upload(daemons, shards):
    flags = ("--model=none", "--learning-rate=1", "--durable", "--checkpoint-every=0.1")
    servers, over, chance = daemons.shards(shards, *flags), threading.Event(), random.Random(0)

    def count(number):
        with Client(servers[0].address) as client:
            for acknowledged in range(1 << 30):
                if over.is_set():
                    return acknowledged
                client.upload({"w": -np.eye(8)[number], "items": [[-1]]}, rows={"items": [number]})
        return None

    with Client(servers[0].address) as client, ThreadPoolExecutor(8) as pool:
        client.initialize({"w": np.zeros(8), "items": np.zeros((8, 1))}, tables=["items"])
        counts = pool.map(count, range(8))
        try:
            for _ in range(int(os.environ.get("KILLS", 10))):
                goal = client.get_global_status().version.step + chance.randrange(150)
                until(lambda goal=goal: client.get_global_status().version.step >= goal)
                victim = chance.randrange(shards)
                servers[victim].kill()
                servers[victim] = daemons.again(servers[victim])
        finally:
            over.set()
        counts, weights = list(counts), client.download()
    assert weights["w"].tolist() == weights["items"].ravel().tolist() == counts
    assert min(counts) > 0


@pytest.mark.parametrize("shards", [1, 3])
def test_every_codec_and_kind_comes_back_bit_for_bit_with_its_slots(daemons, shards):
    flags = ("--model=none", "--optimizer=adam", "--checkpoint-every=1000")
    servers, twin = daemons.shards(shards, *flags, "--durable"), daemons.shards(shards, *flags)
    first = {"w": ONES, "items": np.zeros((9, 3), "f4"), "n": np.array(1)}

    def train(address):
        values = np.random.default_rng(0)
        for codec in codecs.BY_NAME:
            with Client(address, codec) as client:
                client.initialize(first, tables=["items"])
                client.upload({"n": np.array(len(codec))}, kind="parameters")
                for kind in ("gradient", "delta"):
                    step = {"w": values.normal(size=2000), "items": values.normal(size=(2, 3))}
                    client.upload(step, kind=kind, rows={"items": values.choice(9, 2, replace=False)})

    train(twin[0].address)
    train(servers[0].address)
    servers[0].kill()
    daemons.again(servers[0]).expect("step(s) of the log")
    ends = []
    for address in (servers[0].address, twin[0].address):
        with Client(address) as client:
            ends.append(dict(client.exchange({"w": ONES, "items": first["items"] + 1})))
    np.testing.assert_equal(*ends)
    assert until(lambda: len(list(servers[0].out.glob("log-*"))) <= 1)


def test_upload_is_not_answered_while_the_disk_takes_nothing(daemons):
    ps = daemons.plain_store("--durable")
    with Client(ps.address) as client:
        client.initialize({"w": 0 * ONES})
        unlimited = resource.prlimit(ps.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(ps.process.pid, resource.RLIMIT_FSIZE, (4000, unlimited[1]))
        receipt = client.non_blocking_upload({"w": ONES})
        until(lambda: "log" in [problem["kind"] for problem in client.get_global_status().problems])
        assert not receipt.done()
        resource.prlimit(ps.process.pid, resource.RLIMIT_FSIZE, unlimited)
        assert receipt.result().version.step == 1
        client.upload({"w": ONES})
        ps.kill()
        daemons.again(ps)
        assert client.download()["w"][0] == -2


def test_place_that_cannot_keep_the_promise_is_named_at_the_start(daemons):
    flags = (f"--cluster-spec={free_address()}", "--model=none", "--durable")
    assert_one_line(run("ps-daemon", *flags, "--out=memory://job"), 2, "--durable needs a local --out")


@pytest.mark.slow
def test_job_in_rounds_loses_no_merge(daemons, tmp_path):
    flags = ("--model=mlp", "--data", idx_folder(tmp_path / "data", 2000), "--epochs=150", "--durable", "--codec=int4")
    leader, _ = daemons.shards(2, *flags, "--exit-when-done")
    workers = [daemons.worker(leader, index) for index in range(2)]
    with Client(leader.address) as client:
        until(lambda: client.get_global_status().version.step > 6)
    leader.kill()
    leader = daemons.again(leader).expect("resuming from step")
    assert int(leader.output.partition("resuming from step ")[2].partition(",")[0]) >= 5
    assert [daemon.wait() for daemon in (leader, *workers)] == [0, 0, 0]
    summary = json.loads((leader.out / "summary.json").read_text())
    assert (summary["samples_applied"], summary["test_accuracy"]) == (300_000, 1)
