"""A 2.5 GB tensor goes up, comes down, is checkpointed and restored, while status calls are timed."""

import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.memory import peak_bytes
from psserver import Client

VALUES = 625_000_000


def _timed(name: str, work: Callable[[], Any]) -> Any:
    began = time.monotonic()
    result = work()
    print(f"{name}: {time.monotonic() - began:.1f} s", flush=True)
    return result


def main() -> None:
    values, latencies, done = np.arange(VALUES, dtype=np.float32), [], threading.Event()
    with harness.plain_store("--learning-rate", 0.5, "--checkpoint-every", 1) as (address, ps):
        with Client(address, timeout=300) as client, Client(address) as watcher:

            def watch() -> None:
                while not done.wait(0.02):
                    began = time.monotonic()
                    watcher.get_global_status()
                    latencies.append(time.monotonic() - began)

            def await_checkpoint() -> None:
                while client.get_global_status().checkpoint != version:
                    time.sleep(0.1)

            thread = threading.Thread(target=watch)
            thread.start()
            _timed("initialize", lambda: client.initialize({"w": values}))
            version = _timed("upload", lambda: client.upload({"w": values})).version
            values /= 2
            assert np.array_equal(_timed("download", client.download)["w"], values)
            _timed("further wait for its checkpoint", await_checkpoint)
            done.set()
            thread.join()
        print(f"{len(latencies)} status calls: median {np.median(latencies):.4f} s, worst {max(latencies):.3f} s")
        print(f"peak memory of the ps {peak_bytes(ps.pid) / values.nbytes:.1f} times the tensor")
        ps.kill()
        ps.wait()
        with harness.started(ps.args), Client(address, timeout=300) as client:
            assert np.array_equal(_timed("download after a restore", client.download)["w"], values)


if __name__ == "__main__":
    main()
