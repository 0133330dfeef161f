"""A ps must not say that all is well when it is not, and must not stop writing checkpoints for good."""

import datetime
import io
import json
import os
import resource
import shutil
import signal
import ssl
import subprocess
from pathlib import Path

import numpy as np
import pytest
import trustme

from psserver import Client, recovery
from psserver.config.addresses import free_address
from psserver.storage import checkpoint, log
from psserver.storage.schema import Record
from psserver.tensors.layout import Version
from tests.daemons import assert_one_line, command, run, until
from tests.files import idx_folder
from tests.psserver.server.test_http import get, port_of
from tests.psserver.server.test_recovery import ONES, checkpoints, start_over, upload_and_await_checkpoint

MEGABYTE = np.ones(250_000, "f4")


def kinds(client):
    return [problem["kind"] for problem in client.get_global_status().problems]


def test_failing_checkpoints_show_everywhere_and_stop_says_so(daemons):
    ps = daemons.plain_store("--checkpoint-every", 0.01, "--http-port", 0, "--no-durable")
    with Client(ps.address) as client:
        client.initialize({"w": ONES})
        upload_and_await_checkpoint(client)
        assert run("psctl", "status", "--cluster-spec", ps.address).returncode == 0
        resource.prlimit(ps.process.pid, resource.RLIMIT_FSIZE, (4000, 4000))
        client.upload({"w": ONES})
        assert until(lambda: kinds(client)) == ["checkpoint"]
    status, text = get(port_of(ps), "/healthz")
    assert (status, "file too large; the last is" in text) == (503, True)
    assert 'psserver_problem{kind="checkpoint"} 1.0' in get(port_of(ps), "/metrics")[1]
    assert_one_line(run("psctl", "status", "--cluster-spec", ps.address), 1, "not healthy", "no checkpoint written")
    assert_one_line(run("psctl", "stop", "--cluster-spec", ps.address), 1, "the last checkpoint failed")
    assert ps.wait() == 1


def test_stop_does_not_take_a_crash_for_success(daemons):
    leader, shard = daemons.shards(2, "--model", "none")
    with Client(leader.address) as client:
        client.initialize({"w": ONES})
        client.upload({"w": ONES})
        shard.signal(signal.SIGSTOP)  # so that the last checkpoint never ends
        stopping = daemons.start("psctl", "stop", "--cluster-spec", leader.address)
        until(lambda: client.get_global_status().state == "stopping")
        leader.kill()
    assert (stopping.wait(), "did not say that its last checkpoint is written" in stopping.output) == (1, True)


@pytest.mark.parametrize("deleted", ["the folder", "its checkpoints"])
@pytest.mark.slow
def test_what_is_deleted_is_written_anew_and_the_lock_holds(daemons, deleted):
    ps = daemons.plain_store("--checkpoint-every", 1000)
    with Client(ps.address) as client:
        client.initialize({"w": ONES})
        client.upload({"w": 3 * ONES})
        assert run("psctl", "stop", "--cluster-spec", ps.address).returncode == ps.wait() == 0
        ps = daemons.again(ps).expect("listening on")
        ps.signal(signal.SIGSTOP)
        shutil.rmtree(ps.out) if deleted == "the folder" else checkpoints(ps)[0].unlink()
        assert_one_line(start_over(ps), 2, "another ps-daemon is using")
        ps.signal(signal.SIGCONT)
        until(lambda: checkpoints(ps))
        ps.kill()
        daemons.again(ps)
        assert client.download()["w"][0] == -2


def store_on_small_disk(daemons, size):
    """A plain store of 1 MB, and its folder as seen from here. Its output has no room either."""
    (disk := daemons.folder / "disk").mkdir()
    mount = f"mount -t tmpfs -o size={size} none {disk}"
    if subprocess.run(["unshare", "-m", "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    before = ["unshare", "-m", "sh", "-ec", f'{mount}; exec "$@" >/dev/full 2>&1', "-"]
    ps = daemons.ps("--model=none", "--checkpoint-every=0.01", out=disk, before=before)
    with Client(ps.address) as client:
        client.initialize({"w": MEGABYTE})
    return ps, Path(f"/proc/{ps.process.pid}/root{disk}")


def test_disk_with_room_for_three_checkpoints_and_none_for_the_log(daemons):
    ps, _ = store_on_small_disk(daemons, "3500k")
    with Client(ps.address) as client:
        for _ in range(6):
            upload_and_await_checkpoint(client, MEGABYTE)
    assert run("psctl", "stop", "--cluster-spec", ps.address).returncode == ps.wait() == 0


def test_log_before_the_only_checkpoint_makes_room_for_the_next(daemons):
    ps, folder = store_on_small_disk(daemons, "10m")
    with Client(ps.address) as client:
        for _ in range(3):
            upload_and_await_checkpoint(client, MEGABYTE)
        for older in sorted(folder.glob("checkpoint-*"))[:-1]:
            older.unlink()
        (folder / "other").write_bytes(bytes(shutil.disk_usage(folder).free - 1_500_000))
        upload_and_await_checkpoint(client, MEGABYTE)
        assert kinds(client) == []


def test_record_that_does_not_fit_gives_its_room_back(daemons):
    _, folder = store_on_small_disk(daemons, "10m")
    (own := folder / "own").mkdir()
    writer = log.Writer(own, Version(1, 1))
    writer.append([Record({"entries": [], "coordinator": {"step": 1}}, [np.ones(9, "u1")])])
    (segment,) = own.iterdir()
    before = segment.read_bytes()
    with pytest.raises(OSError, match="No space"):
        writer.append([Record({"entries": [], "coordinator": {"step": 2}}, [np.ones(4000, "u1")] * 3000)])
    writer.close()
    assert segment.read_bytes() == before


@pytest.mark.slow
def test_launcher_that_cannot_print_still_trains(tmp_path):
    flags = ("--model=sparse", "--data", idx_folder(tmp_path / "data"), "--epochs=1", "--workers=1", "--out=out")
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert subprocess.run(command("psctl", "run", *flags), stdout=full, stderr=full, cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["state"] == "exported"


def test_shard_whose_state_passes_max_in_flight_is_checkpointed(daemons):
    leader, _ = daemons.shards(2, "--model=none", "--optimizer=adam", "--max-in-flight=30", "--checkpoint-every=0.01")
    big = np.ones(7_000_000, "f4")
    with Client(leader.address) as client:
        client.initialize({"w": big})
        upload_and_await_checkpoint(client, big)
        assert kinds(client) == []


@pytest.mark.slow
def test_certificate_that_expires_stops_no_checkpoint_and_a_renewed_one_is_taken_up(daemons, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.configure_trust(trust)

    def issue(**options):
        authority.issue_cert("127.0.0.1", **options).private_key_and_cert_chain_pem.write_to_path(tmp_path / "new")
        (tmp_path / "new").replace(tmp_path / "ps.pem")

    def is_trusted(ps):
        return (
            run("psctl", "forecast", "--cluster-spec", ps.address, "--tls-ca", tmp_path / "ca.pem").stderr.count(
                "expired"
            )
            == 0
        )

    issue()
    leader, shard = daemons.shards(2, "--model=none", "--tls-cert=ps.pem", "--tls-ca=ca.pem", "--checkpoint-every=0.01")
    with Client(leader.address, tls_ca=str(tmp_path / "ca.pem")) as client:
        client.initialize({"w": ONES})
        upload_and_await_checkpoint(client)
        issue(not_after=datetime.datetime(2001, 1, 1))
        until(lambda: not is_trusted(shard))
        upload_and_await_checkpoint(client)
        issue()
        assert until(lambda: is_trusted(leader))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_shard_that_is_dead_or_frozen_is_a_problem(daemons, fault):
    leader, shard = daemons.shards(2, "--model=none", "--heartbeat-timeout=2")
    with Client(leader.address) as client:
        client.initialize({"w": ONES})
        client.upload({"w": ONES})
        shard.signal(fault)
        # The first checkpoint may be on its way, and then fails for want of the shard.
        assert until(lambda: set(kinds(client)) - {"checkpoint"}) == {"shards"}
        leader.expect(f"warning: ps 1 at {shard.address} has been silent")


@pytest.mark.parametrize("flags", [("--no-durable",), ("--durable",)])
def test_weights_that_overflow_replace_no_good_checkpoint(daemons, flags):
    ps = daemons.plain_store("--checkpoint-every", 0.01, "--learning-rate=1e25", *flags)
    with Client(ps.address) as client:
        client.initialize({"w": 0 * ONES})
        upload_and_await_checkpoint(client)
        good = checkpoints(ps)
        for _ in range(5):
            client.upload({"w": 1e18 * ONES})
        ps.expect("tensor 'w' has overflowed")
    assert run("psctl", "stop", "--cluster-spec", ps.address).returncode == 1
    kept = [checkpoint.read(io.BytesIO(path.read_bytes())) for path in checkpoints(ps)]
    assert kept[-1].step == 1 and not any(each.overflowed() for each in kept)
    if "--durable" in flags:  # its log may ask for the good step once more
        assert good[-1] in checkpoints(ps)
        assert_one_line(start_over(ps), 2, "steps 2 to 6", "overflow", "to go on from step 1")
        assert recovery.accept_loss(str(ps.out)) == recovery.latest(str(ps.out)).step == 1
    else:
        assert checkpoints(ps) == good


@pytest.mark.slow
def test_interrupted_launcher_says_that_the_last_checkpoint_failed(daemons, tmp_path):
    import psutil

    flags = ("--model=sparse", "--data", idx_folder(tmp_path / "data"), "--epochs=100000", "--workers=1", "--out=out")
    launcher = daemons.start("psctl", "run", *flags).expect("joined").expect("to look inside")
    ps = next(p for p in psutil.Process(launcher.process.pid).children() if "--exit-when-done" in p.cmdline())
    resource.prlimit(ps.pid, resource.RLIMIT_FSIZE, (10, 10))
    launcher.signal(signal.SIGTERM)
    assert (launcher.wait(), "error: the last checkpoint failed" in launcher.lines[-1]) == (1, True)


@pytest.mark.parametrize(
    ("name", "module"), [("psctl", "numpy"), ("ps-daemon", "gevent"), ("worker-daemon", "tensorflow.python")]
)
@pytest.mark.slow
def test_interrupt_during_the_first_imports_is_one_line(name, module, tmp_path):
    hook = "import os, sys\nsys.addaudithook(lambda e, a: e == 'import' and a[0] == {!r} and os.kill(os.getpid(), 2))"
    (tmp_path / "sitecustomize.py").write_text(hook.format(module))
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}".strip(":")}
    arguments = [*["status"] * (name == "psctl"), "--cluster-spec", free_address()]
    result = run(name, *arguments, env=environment, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert_one_line(result, 1, f"{name}: interrupted")
