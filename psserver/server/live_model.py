"""The ps's Keras model on a thread of its own, where each piece of work finds one whole version loaded."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from predictor.inference import Inference
from psserver.layout import Array, Version
from psserver.server.pools import Pool
from psserver.server.store_service import StoreService

if TYPE_CHECKING:
    from psserver.keras.served import ServedModel

T = TypeVar("T")


class Whole(NamedTuple):
    version: Version
    arrays: Sequence[Array]


class LiveModel:
    def __init__(self, model: "ServedModel", service: StoreService) -> None:
        self.model, self.inference = model, Inference(model)
        self._service, self._pool = service, Pool(1)
        self._copied: Whole | None = None

    def newest(self) -> Whole:
        service, leader, shard = self._service, self._service.leader, self._service.store.shard
        if leader is None and not shard.weights.layout.tables:
            return Whole(shard.weights.version, shard.weights.arrays)
        if self._copied is None or self._copied.version != shard.weights.version:
            with service.writer:
                version, arrays = shard.weights.version, shard.state(slots=False)
                ticket = 0 if leader is None else leader.journal.send_state(slots=False)
            self._copied = Whole(version, arrays if leader is None else leader.whole(arrays, ticket))
        return self._copied

    def run(self, weights: Whole, work: Callable[[], T]) -> T:
        def loaded() -> T:
            self.inference.load(*weights)
            return work()

        return self._pool.run(loaded)
