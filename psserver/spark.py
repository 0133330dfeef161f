"""Training from a PySpark program: a whole job on its session, or a model on a DataFrame."""

import argparse
import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

import idl
from psserver.cli import run as command
from psserver.client.channel import Target
from psserver.client.client import Client
from psserver.client.fits import ScriptWorker
from psserver.config.flags import JobFlags
from psserver.config.models import NO_MODEL
from psserver.data import spool
from psserver.errors import InputError, PSError, first_line
from psserver.keras import runtime
from psserver.launch import spark_process
from psserver.launch.cluster import Cluster
from psserver.launch.engine import LaunchPlan, Local
from psserver.launch.spark import Spark, environment_for
from psserver.launch.task import cause_in
from psserver.tensors.layout import Array

__all__ = ["fit", "run"]

_BLOCK_ROWS = 4096
_PATIENCE_SECONDS = 300.0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def run(flags: Sequence[object] = (), session: Any = None) -> dict[str, Any]:
    """`psctl run --engine spark` with these flags, on `session` or else the current one. Gives the job's summary."""
    parser = _Parser(prog="psserver.spark.run")
    command.add_flags(parser)
    args = parser.parse_args([*map(str, flags), "--engine=spark"])
    plan = command.plan_from(args)
    with contextlib.closing(Spark(plan, session, args.engine_address)) as engine:
        return command.train(plan, engine)


def fit(
    frame: Any,
    build: Callable[[], Any],
    *,
    features: str | Sequence[str] = "features",
    label: str = "label",
    workers: int = 2,
    epochs: int = 1,
    batch_size: int = 64,
    local_steps: int = 4,
    codec: str = "lossless",
) -> Any:
    """The compiled Keras model that `build` makes, trained on the rows of `frame`, which stay on the executors.

    `features` is a column of vectors or arrays, or several numeric columns. Spark must have room for `workers` at once.
    It trains in rounds, which choose their own length, so `local_steps` has no effect.
    """
    from psserver.keras.weights import Weights

    columns = [*([features] if isinstance(features, str) else features), label]
    for name in (name for name in columns if name not in frame.columns):
        raise InputError(f"the DataFrame has no column {name!r}; it has {', '.join(frame.columns[:20])}")
    if frame.sparkSession.sparkContext.getConf().get("spark.dynamicAllocation.enabled", "").lower() == "true":
        raise InputError(
            "Spark runs no barrier stage under dynamic allocation; set spark.dynamicAllocation.enabled=false"
        )
    if not environment_for(frame.sparkSession.sparkContext.resources):
        runtime.take_no_gpu()  # which may be an executor's
    model = build()
    if not getattr(model, "built", False) or not model.compiled:
        raise InputError("`build` must give a compiled Keras model that has an Input layer")
    with tempfile.TemporaryDirectory(prefix="psserver-") as out:
        given = {"model": NO_MODEL, "out": out, "codec": codec, "workers": workers}
        job = JobFlags.from_mapping(given | {"epochs": epochs, "batch_size": batch_size})
        plan = LaunchPlan(job, 0, bind=Spark(LaunchPlan(job, 0), frame.sparkSession).host)
        with Cluster(plan, Local(plan), lambda _: None) as cluster:
            train = partial(_train, build, str(cluster.address), cluster.token, epochs, batch_size)
            parts = frame.select(*(frame[f"`{name}`"] for name in columns)).repartition(workers).rdd
            try:
                rows = sum(parts.barrier().mapPartitions(train).collect())
            except Exception as error:
                raise PSError(f"training on Spark failed: {cause_in(error)}") from error
            if not rows:
                raise InputError("the DataFrame has no rows")
            with Client(cluster.spec, token=cluster.token) as client:
                Weights(model).load(list(client.download().values()))
    return model


def _train(build: Callable[[], Any], ps: str, token: str, epochs: int, size: int, rows: Iterable[Any]) -> Iterator[int]:
    """Trains on one partition, as a task on an executor. Yields its number of rows."""
    from pyspark import BarrierTaskContext

    task = BarrierTaskContext.get()
    x, y = _arrays(iter(rows))
    counts, index = list(map(int, task.allGather(str(0 if y is None else len(y))))), task.partitionId()

    def train(x: Array, y: Array) -> None:
        from psserver.keras.fitting import entry

        model = build()
        x = x.reshape(-1, *model.inputs[0].shape[1:]) if hasattr(model, "inputs") else x
        role = idl.WorkerRole.HELPER if any(counts[:index]) else idl.WorkerRole.CHIEF
        target = Target.of(ps, _PATIENCE_SECONDS, token)
        with contextlib.closing(ScriptWorker(target, role, f"worker-{index}", runtime.device_in_use())) as worker:
            worker.copies = sum(map(bool, counts))
            entry.fit(model, lambda: worker, x, y, size, epochs, verbose=0, own_data=True)

    if x is not None and y is not None:
        spark_process.call(partial(train, x, y), task)
    yield 0 if y is None else len(y)


def _arrays(rows: Iterator[Any]) -> tuple[Array | None, Array | None]:
    """A large partition is memory-mapped."""
    xs, ys = spool.Spool(), spool.Spool()
    while block := list(itertools.islice(rows, _BLOCK_ROWS)):
        try:
            cells = [[cell.toArray() if hasattr(cell, "toArray") else cell for cell in row] for row in block]
            x = np.array([row[0] if len(row) == 2 else row[:-1] for row in cells], np.float32).reshape(len(block), -1)
            y = np.array([row[-1] for row in cells], np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"features and labels must be numbers, as many in each row: {first_line(error)}") from None
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            raise InputError("a row of the DataFrame holds null, NaN or Inf")
        xs.append(x)
        ys.append(y)
    return (xs.array(), ys.array()) if xs.rows else (None, None)
