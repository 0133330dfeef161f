"""`PredictClient`: inference on the live weights, and the forecast of arrivals."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

import idl
from psserver import limits
from psserver.client.arrays import to_array
from psserver.client.channel import Channel, Target
from psserver.client.connection import Connection
from psserver.config.spec import Source
from psserver.errors import InputError, first_line
from psserver.tensors.layout import Array, Version
from psserver.wire import pieces, tensors


@dataclass(frozen=True)
class Answer:
    outputs: Any  # an array with a row for each sample, or a dict of such where the model has several outputs
    version: Version  # of the weights behind every row
    classes: tuple[str, ...]  # the name of each column


@dataclass(frozen=True)
class Arrival:
    worker: str
    seconds: float  # from now; 0 when it is overdue
    step_seconds: float
    deviation_seconds: float


def _named(inputs: Any) -> dict[str, Array]:
    if isinstance(inputs, list | tuple) and inputs and all(isinstance(row, Mapping) for row in inputs):
        inputs = {name: [row.get(name) for row in inputs] for name in inputs[0]}
    if hasattr(inputs, "columns") and hasattr(inputs, "items") and any(kind.kind == "O" for kind in inputs.dtypes):
        inputs = dict(inputs.items())  # a DataFrame with text
    given = inputs if isinstance(inputs, Mapping) else {"input": inputs}
    return {str(name): _array(values) for name, values in given.items()}


def _array(values: Any) -> Array:
    values = _with_files(values)
    if not _has_text(values):
        return to_array("the input", values)
    array = np.array(values, object)
    if any(isinstance(cell, list | tuple) for cell in array.flat):
        raise InputError("the input's rows differ in length")
    return array


def _has_text(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return any(map(_has_text, values))
    return isinstance(values, str | bytes | None) or getattr(getattr(values, "dtype", None), "kind", "") in (
        "O",
        "S",
        "U",
    )


def _with_files(values: Any) -> Any:
    """Each picture as its file's bytes, so that the server decodes it as training did."""
    if isinstance(values, list | tuple) and values and not isinstance(values[0], int | float):
        return list(map(_with_files, values))
    try:
        if isinstance(values, os.PathLike):
            return Path(values).read_bytes()
        if hasattr(values, "getexif"):
            values.save(file := io.BytesIO(), "PNG", exif=values.getexif(), compress_level=1)
            return file.getvalue()
    except OSError as error:
        raise InputError(f"cannot read {values}: {first_line(error)}") from None
    return values


class PredictClient:
    """Threads may share one. It reconnects by itself for `timeout` seconds."""

    def __init__(
        self, spec: Source, *, timeout: float = 60.0, token: str | None = None, tls_ca: str | None = None
    ) -> None:
        self._channel = Channel(Target.of(spec, timeout, token, tls_ca))
        self._channel.run(lambda _: None)

    def predict(self, inputs: Any) -> Answer:
        """`inputs` are samples as the training data stores them, such as pixels from 0 to 255.

        A picture may also be bytes, a `Path` or a Pillow image, and a table's row a list or a dict of its cells.
        A model with several inputs takes a dict of them.
        """
        described, chunks = tensors.pack(_named(inputs))
        if (size := sum(map(len, chunks))) > limits.PREDICT_BYTES:
            message = f"the batch has {size:,} bytes, and the limit is {limits.PREDICT_BYTES:,}; split it"
            raise InputError(message, idl.ErrorCode.LIMIT)
        *staged, last = pieces.split(chunks)

        def ask(connection: Connection) -> Answer:
            answer: idl.Inferred = connection.call("infer", staged, limits.PREDICT_BYTES, inputs=described, piece=last)
            named = tensors.unpack(answer.outputs, connection.take(answer.piece))
            outputs = named if len(named) > 1 else next(iter(named.values()))
            return Answer(outputs, Version.of(answer.version), tuple(answer.classes))

        return self._channel.run(ask)

    def forecast(self) -> list[Arrival]:
        """When each worker will next need weights, soonest first."""
        return [Arrival(**vars(arrival)) for arrival in self._channel.call("forecast")]

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
