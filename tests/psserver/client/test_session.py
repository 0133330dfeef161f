import subprocess
import sys

import numpy as np

from psserver import Client
from tests.daemons import PATIENCE

WORKER = """
import sys
import idl
from psserver.client.channel import Target
from psserver.client.session import Session

session = Session(Target.of(sys.argv[1], 86400), idl.Codec.RAW, device="cpu")
session.main.call("describe")
print("joined", flush=True)
sys.stdin.readline()
session.in_background(session.download)
sys.exit(3)
"""
CLIENT = """
import sys
import numpy as np
from psserver import Client

client = Client(sys.argv[1])
client.initialize({"w": np.zeros(1 << 20, np.float32)})
for _ in range(4):
    client.non_blocking_upload({"w": np.ones(1 << 20, np.float32)})
"""


def test_worker_ends_though_its_last_call_waits_for_a_dead_ps(ps):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER, ps.address], **pipes) as worker:
        try:
            assert worker.stdout.readline() == b"joined\n"
            ps.kill()
            worker.communicate(b"\n", PATIENCE)
        finally:
            worker.kill()
    assert worker.returncode == 3


def test_client_that_is_never_closed_sends_its_queued_uploads_before_it_ends(ps):
    subprocess.run([sys.executable, "-c", CLIENT, ps.address], check=True, timeout=PATIENCE)
    with Client(ps.address) as client:
        np.testing.assert_array_equal(client.download()["w"], -4)
