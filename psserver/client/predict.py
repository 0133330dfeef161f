"""`PredictClient`: inference on the live weights, and the forecast of arrivals."""

from dataclasses import dataclass
from typing import Self

from numpy.typing import ArrayLike

import idl
from psserver import limits
from psserver.client.arrays import to_array
from psserver.client.channel import Channel, Target
from psserver.client.connection import Connection
from psserver.config.spec import Source
from psserver.tensors.layout import Array, Version
from psserver.wire import batches


@dataclass(frozen=True)
class Answer:
    outputs: Array  # a row for each input
    version: Version  # of the weights behind every row
    classes: tuple[str, ...]  # the name of each column


@dataclass(frozen=True)
class Arrival:
    worker: str
    seconds: float  # from now; 0 when it is overdue
    step_seconds: float
    deviation_seconds: float


class PredictClient:
    """Threads may share one. It reconnects by itself for `timeout` seconds."""

    def __init__(
        self, spec: Source, *, timeout: float = 60.0, token: str | None = None, tls_ca: str | None = None
    ) -> None:
        self._channel = Channel(Target.of(spec, timeout, token, tls_ca))
        self._channel.run(lambda _: None)

    def predict(self, inputs: ArrayLike) -> Answer:
        """`inputs` are samples as the training data stores them, such as pixels from 0 to 255."""
        batch, staged = batches.pack(to_array("the input", inputs), reply=False)

        def ask(connection: Connection) -> Answer:
            answer: idl.Answer = connection.call("predict", staged, limits.PREDICT_BYTES, inputs=batch)
            outputs = batches.unpack(answer.outputs, connection.take(answer.outputs.piece))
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
