"""After SIGKILL of the ps: the time from the new one listening to each worker's next applied upload."""

import contextlib
import subprocess
import time

from benchmarks import harness
from psserver import Client
from psserver.config.addresses import free_address

WORKERS, KILLS = 2, 3


def _uploads(client: Client) -> list[int]:
    return [worker["updates_applied"] for worker in client.get_global_status().workers if worker["device"]]


def main() -> None:
    placement = harness.Placement(str(free_address()))
    with contextlib.ExitStack() as stack:
        job = harness.running_job(["--epochs", 10_000, "--checkpoint-every", 0.5], WORKERS, placement)
        _, (ps, *_) = stack.enter_context(job)
        client = stack.enter_context(Client(placement.address, timeout=120))
        for _ in range(KILLS):
            while (status := client.get_global_status()).checkpoint is None or status.checkpoint.step < 50:
                time.sleep(0.1)
            ps.kill()
            ps.wait()
            killed = time.monotonic()
            ps = stack.enter_context(harness.started(ps.args, stdout=subprocess.PIPE))
            harness.await_line(ps, "listening on")
            listening = time.monotonic()
            # Counted from this first look, so the figure can only err on the long side.
            restored = _uploads(client)
            while not all(now > then for now, then in zip(_uploads(client), restored, strict=True)):
                time.sleep(0.005)
            flowing = time.monotonic() - listening
            print(f"listening {listening - killed:.1f} s after the kill; all uploading {flowing:.2f} s later")


if __name__ == "__main__":
    main()
