import contextlib
import json
import time

import numpy as np
import psutil
import pytest

from tests.daemons import until
from tests.engines.hosts import Hosts, shell

pytestmark = pytest.mark.engines

FOLDER, DATA = "my 'job'; $(x)", '-rows "a"; b.npy'
SCRIPT = """
import pathlib, sys, time
import keras, numpy as np
from parts import layers
from psserver import rank, world_size
from psserver.config.script import placement
from psserver.keras import fit, is_chief

print(f"copy {rank()} of {world_size()}, local: {placement().is_local}")
x, gate = np.load(sys.argv[1].partition("=")[2]), pathlib.Path(sys.argv[2][5:])


class Slow(keras.utils.PyDataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        time.sleep(0.02)
        return x[10 * index : 10 * index + 10], x[10 * index : 10 * index + 10] @ [1, 2, 3]


model = keras.Sequential(layers())
model.compile(keras.optimizers.SGD(0.1), "mse")
end = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", gate.exists()))
history = fit(model, Slow(), epochs=5000, verbose=0, callbacks=[end])
if is_chief():
    print("epochs", len(history.epoch))
    np.save("result.npy", model.get_weights()[0].ravel())
"""
PARTS = "from keras import Input, layers as k\ndef layers(): return [Input((3,)), k.Dense(1, use_bias=False)]"


@pytest.fixture
def hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        made = Hosts(tmp_path, ["ash", "birch", "cedar"], stack)
        (tmp_path / "ash" / FOLDER).mkdir()
        (tmp_path / "ash" / FOLDER / "train it.py").write_text(SCRIPT)
        (tmp_path / "ash" / FOLDER / "parts.py").write_text(PARTS)
        np.save(tmp_path / "ash" / DATA, np.random.default_rng(0).normal(size=(600, 3)))
        yield made


def launch(daemons, hosts, *flags):
    script = ("train it.py", f"--data={hosts.own / DATA}", f"gate:{hosts.top}/over")
    return daemons.start("psctl", "run", *flags, *script, before=hosts.inside("ash", FOLDER))


def join(daemons, hosts, out, *flags):
    return daemons.start("psctl", "join", hosts.own / FOLDER / out, *flags, before=hosts.inside("ash", "."))


def status(daemons, hosts, out):
    arguments = "status", "--json", f"--cluster-spec={out}/cluster.json"
    asking = daemons.start("psctl", *arguments, before=hosts.inside("ash", FOLDER))
    return {"workers": []} if asking.wait() else json.loads(asking.output)


def training(daemons, hosts, out):
    workers = status(daemons, hosts, out)["workers"]
    return sorted(worker["name"] for worker in workers if worker["state"] == "active" and worker["samples_applied"])


def ours():
    """The PID namespace holds nothing that this test run did not start."""
    found = psutil.process_iter(["cmdline"])
    return [p.info["cmdline"] for p in found if any("psserver." in word for word in p.info["cmdline"] or ())]


def test_hosts_join_a_script_train_through_a_cut_link_and_leave_nothing_behind(daemons, hosts):
    names, folder = ["ash", "birch", "cedar"], hosts.top / "ash" / FOLDER
    first = launch(daemons, hosts, "--workers=1", "--out=first").expect("to look inside")  # on loopback
    assert join(daemons, hosts, "first", "--hosts=birch", "--host-python=/none").expect("has no psserver").wait() == 2
    joined = join(daemons, hosts, "first", "--hosts=birch,cedar")
    assert joined.wait() == 0, joined.output
    until(lambda: training(daemons, hosts, "first") == ["birch", "cedar", "worker-0"])
    assert "copy 2 of 3, local: False" in (folder / "first" / "logs" / "cedar.log").read_text()
    assert [line.split()[-1] for line in joined.lines if line.startswith("copied 3 file(s)")] == ["birch", "cedar"]
    assert "rounds" not in first.output and (folder / "first" / "token").read_text().strip() not in str(ours())
    with hosts.cut_off("cedar"):
        first.kill()
        killed = time.monotonic()
        until(lambda: not ours())
        assert time.monotonic() - killed < 30

    second = launch(daemons, hosts, "--hosts=birch,ash", "--out=second", "--heartbeat-timeout=3")
    until(lambda: training(daemons, hosts, "second") == ["ash", "birch"])
    assert join(daemons, hosts, "second", "--hosts=cedar,birch").expect("the job has birch already").wait() == 2
    assert (joined := join(daemons, hosts, "second", "--hosts=cedar")).wait() == 0, joined.output
    until(lambda: training(daemons, hosts, "second") == names)
    assert "copied" not in second.output + joined.output
    with hosts.cut_off("cedar"):
        second.expect("the link to cedar is lost; trying again")
    until(lambda: [w["name"] for w in status(daemons, hosts, "second")["workers"]].count("cedar") == 2)
    until(lambda: training(daemons, hosts, "second") == names)
    (hosts.top / "over").touch()
    assert second.wait() == 0, second.output
    epochs = int(next(line for line in second.lines if line.startswith("epochs")).split()[1])
    summary = json.loads((folder / "second" / "summary.json").read_text())
    assert summary["samples_applied"] == sum(each["samples_applied"] for each in summary["workers"]) == 600 * epochs
    assert any(each["samples_applied"] for each in summary["workers"] if each["name"] == "cedar")
    np.testing.assert_allclose(np.load(folder / "result.npy"), [1, 2, 3], atol=0.05)  # which birch wrote
    assert (folder / "second" / "logs" / "cedar.log").stat().st_size
    assert until(lambda: not ours())


def test_copy_is_announced_and_a_host_reads_its_own_excluded_data(daemons, hosts):
    for name in ("ash", "birch"):
        (hosts.top / name / FOLDER / "data").mkdir(parents=True)
        (hosts.top / name / FOLDER / "data" / "owner").write_text(name)
    (hosts.top / "ash" / FOLDER / "train it.py").write_text("print('the data of', open('data/owner').read())")
    first = launch(daemons, hosts, "--hosts=birch", "--out=first")
    assert first.wait() == 0 and "the data of ash" in first.output
    assert first.lines[0].startswith(f"sending to birch: {hosts.own / DATA} (14.2 KiB), parts.py (")
    assert "data/ (3 B); --exclude PATH" in first.lines[0]
    second = launch(daemons, hosts, "--hosts=birch", "--exclude=data", "--out=second")
    assert second.wait() == 0 and "the data of birch" in second.output
    assert [(hosts.top / name / FOLDER / "data" / "owner").read_text() for name in ("ash", "birch")] == ["ash", "birch"]


def test_every_host_is_checked_and_all_problems_are_told_at_once(daemons, hosts):
    top, birch, cedar = hosts.top, hosts.holders["birch"], hosts.holders["cedar"]
    with (top / "ash" / FOLDER / "large").open("wb") as file:
        file.truncate(1 << 21)
    shell(f"nsenter -t {birch} -m mount -t tmpfs -o size=1m none {hosts.own}")
    shell(f"nsenter -t {cedar} -n sh -ec 'ip rule add priority 2 dport 1024-65534 sport 1024-65534 prohibit'")
    (top / "ssh.conf").write_text(
        "Host stranger\n HostName 10.78.0.2\n HostKeyAlias new\n" + (top / "ssh.conf").read_text()
    )
    odd = f"-oProxyCommand=touch {top}/ran", f"a b';touch {top}/ran;'"
    check = launch(daemons, hosts, f"--hosts=birch,cedar,stranger,{','.join(odd)}")
    assert check.wait() == 2
    for words in (
        "birch has no room",
        "cedar has no way back",
        "stranger is unreachable (Host key verification failed",
    ):
        assert words in check.output
    assert all(f"{name} is unreachable" in check.output for name in odd)
    assert not (top / "ran").exists()
    assert "5 problem(s)" in check.lines[-1]
