"""The same exchange (send a gradient, apply SGD, get the weights back) done by other means.

Each peer is a context manager that yields one exchange. Run as a module, this is a peer's server.
"""

import contextlib
import io
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from psserver import Client
from psserver.config.addresses import free_address
from psserver.tensors.layout import Array

RATE = 0.01
_BLOCK = 1 << 16

Exchange = Callable[[Array], Array]


def descend(weights: Array, gradient: Array) -> None:
    """In place and in cache-sized blocks: the fastest way that NumPy has."""
    scratch = np.empty(_BLOCK, np.float32)
    for start in range(0, len(weights), _BLOCK):
        block = gradient[start : start + _BLOCK]
        weights[start : start + _BLOCK] -= np.multiply(block, RATE, out=scratch[: len(block)])


@contextlib.contextmanager
def _server(name: str, count: int) -> Iterator[int]:
    port = free_address().port
    arguments = [sys.executable, "-m", __name__, name, str(port), str(count)]
    with harness.started(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        harness.await_line(server, "ready")
        yield port


@contextlib.contextmanager
def psserver(count: int) -> Iterator[Exchange]:
    with harness.plain_store("--optimizer", "sgd", "--learning-rate", RATE) as (address, _), Client(address) as client:
        client.initialize({"w": np.zeros(count, np.float32)})
        yield lambda gradient: client.exchange({"w": gradient})["w"]


def _fill(sock: socket.socket, array: Array) -> bool:
    rest = array.view(np.uint8).data
    while rest and (count := sock.recv_into(rest, len(rest), socket.MSG_WAITALL)):
        rest = rest[count:]
    return not rest


@contextlib.contextmanager
def bare(count: int) -> Iterator[Exchange]:
    with _server("bare", count) as port, socket.create_connection(("127.0.0.1", port)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        weights = np.empty(count, np.float32)

        def exchange(gradient: Array) -> Array:
            sock.sendall(gradient)
            _fill(sock, weights)
            return weights

        yield exchange


def _serve_bare(port: int, count: int) -> None:
    weights, gradient = np.zeros(count, np.float32), np.empty(count, np.float32)
    with socket.create_server(("127.0.0.1", port)) as listener:
        print("ready", flush=True)
        sock, _ = listener.accept()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while _fill(sock, gradient):
            descend(weights, gradient)
            sock.sendall(weights)


def _stock_service() -> Any:
    import thriftpy2

    return thriftpy2.load_fp(io.StringIO("service Stock { binary exchange(1: binary g) }"), "stock_thrift").Stock


@contextlib.contextmanager
def thriftpy2(count: int) -> Iterator[Exchange]:
    from thriftpy2.rpc import make_client

    with _server("thriftpy2", count) as port:
        client = make_client(_stock_service(), "127.0.0.1", port, timeout=60_000)
        yield lambda gradient: np.frombuffer(client.exchange(gradient.tobytes()), np.float32)


def _serve_thriftpy2(port: int, count: int) -> None:
    from thriftpy2.rpc import make_server

    weights = np.zeros(count, np.float32)

    class Handler:
        def exchange(self, gradient: bytes) -> bytes:
            descend(weights, np.frombuffer(gradient, np.float32))
            return weights.tobytes()

    server = make_server(_stock_service(), Handler(), "127.0.0.1", port, client_timeout=600_000)
    server.trans.listen()
    print("ready", flush=True)
    server.handle(server.trans.accept())


@contextlib.contextmanager
def tensorflow(count: int) -> Iterator[Exchange]:
    """A variable on a `tf.distribute.Server` in another process, reached over gRPC."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    with _server("tensorflow", count) as port, tf.Graph().as_default():
        with tf.device("/job:ps/task:0"):
            weights = tf.Variable(tf.zeros(count))
            given = tf.compat.v1.placeholder(tf.float32, [count])
            step = tf.raw_ops.ResourceApplyGradientDescent(var=weights.handle, alpha=RATE, delta=given)
            with tf.control_dependencies([step]):
                result = weights.read_value()
        with tf.compat.v1.Session(f"grpc://127.0.0.1:{port}") as session:
            session.run(weights.initializer)
            yield lambda gradient: session.run(result, {given: gradient})


def _serve_tensorflow(port: int, count: int) -> None:
    import tensorflow as tf

    server = tf.distribute.Server(tf.train.ClusterSpec({"ps": [f"127.0.0.1:{port}"]}), "ps", 0)
    print("ready", flush=True)
    server.join()


@contextlib.contextmanager
def ray(count: int) -> Iterator[Exchange]:
    """An actor. On one machine Ray moves arrays through shared memory, not a socket."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # or it is kept in the first HOME
        import ray

        class Store:
            def __init__(self) -> None:
                self.weights = np.zeros(count, np.float32)

            def exchange(self, gradient: Array) -> Array:
                descend(self.weights, gradient)
                return self.weights

        ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="ERROR", log_to_driver=False)
        try:
            actor = ray.remote(Store).remote()
            yield lambda gradient: ray.get(actor.exchange.remote(gradient))
        finally:
            ray.shutdown()


PEERS = {peer.__name__: peer for peer in (bare, psserver, thriftpy2, tensorflow, ray)}

if __name__ == "__main__":
    servers = {"bare": _serve_bare, "thriftpy2": _serve_thriftpy2, "tensorflow": _serve_tensorflow}
    servers[sys.argv[1]](int(sys.argv[2]), int(sys.argv[3]))
