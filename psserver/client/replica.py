"""What rounds need of a framework: a worker's own copy of the model. Only the thread that trains calls it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from psserver.optim.carry import Rule
from psserver.tensors.layout import Array


class HasSquares(Protocol):
    def squares(self) -> Array:
        """Gives the optimizer's second moments as one new array, without the bias of its first steps."""

    def load_squares(self, squares: Array) -> None: ...


class Replica(HasSquares, Protocol):
    must_finish: bool  # whether `finish` changes anything

    @property
    def most_momentum(self) -> float:
        """The most that its optimizer can bear from the merge."""

    def view(self, position: int) -> Array:
        """Gives a tensor's value, which may share its memory until the next step."""

    def holds(self, position: int, array: Array) -> bool:
        """Says whether a tensor has this value, as nearly as its dtype allows."""

    def write(self, arrays: Mapping[int, Array]) -> None: ...

    def add(self, changes: Mapping[int, Array]) -> None: ...

    def rules(self, positions: Sequence[int]) -> dict[int, Rule | None]:
        """Finds how a step changes these tensors, which have no gradient. It leaves out those it cannot tell yet."""

    def take_loss(self) -> float | None:
        """Gives the mean loss of the steps since the last call."""

    def slots(self) -> Array | None:
        """Packs the optimizer's state as bytes. None if it has none, or has not trained."""

    def load_slots(self, data: Array) -> None: ...

    def drop_momentum(self) -> None:
        """Zeroes the optimizer's means of recent gradients, and keeps its other slots."""

    def finish(self) -> None:
        """Turns the merged weights into the result, as by taking their moving average."""
