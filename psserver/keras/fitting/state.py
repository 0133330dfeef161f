"""What the chief tells the other copies with each decision, and what a new chief goes on from."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from psserver.keras.fitting.values import Decoder, Encoder
from psserver.keras.fitting.watch import VALUE


@dataclass
class State:
    first_epoch: int = 0
    seed: int = 0  # of the data's order
    is_alone: bool = False  # no other copy was expected, so the data keeps the order of `model.fit`
    epochs: list[int] = field(default_factory=list)
    history: dict[str, list[Any]] = field(default_factory=dict)
    steps: int = 0  # of all copies, in the epochs before
    counts: list[int] | None = None  # of the optimizers
    changes: list[Any] = field(default_factory=list)
    repeated: list[str] = field(default_factory=list)  # the callbacks whose batch hooks every copy runs
    generators: dict[str, Any] = field(default_factory=dict)
    slots_serial: str = ""  # new each time that a callback changes the optimizer's slots
    has_begun_epoch: bool = True  # the changes include those of `on_epoch_begin`
    shares_validation: bool = False  # after this epoch
    diverged: bool = False
    was_stopped: bool = False  # by a callback
    files: dict[str, Any] = field(default_factory=dict)  # that the callbacks wrote: attachment and time, by path

    def encode(self) -> bytes:
        encoded = {name: Encoder().encode(getattr(self, name)) for name in ("history", "generators")}
        return json.dumps(vars(self) | encoded).encode()

    @classmethod
    def decode(cls, data: bytes | memoryview | None) -> Self:
        plain = json.loads(bytes(data or b"{}"))
        plain = _from_format_2(plain) if "learning_rates" in plain else plain
        return cls(**plain | {name: Decoder().decode(plain.get(name, {})) for name in ("history", "generators")})


def _from_format_2(plain: dict[str, Any]) -> dict[str, Any]:
    """Turns the callbacks' numbers and the learning rate into changes."""
    callbacks, numbers = plain.pop("callbacks", {}), list[tuple[tuple[str, ...], Any]]()
    numbers += [((key, name), value) for key, own in callbacks.items() for name, value in own.items()]
    for rate in plain.pop("learning_rates")[:1]:
        numbers += [
            (("model", "optimizer", *inner, "_learning_rate", VALUE), rate) for inner in ((), ("inner_optimizer",))
        ]
    generators = dict(zip(("python", "numpy"), plain.get("generators") or (), strict=False))
    changes = [[path, "format 2", value, False, []] for path, value in numbers]
    return plain | {"changes": changes, "generators": generators, "has_begun_epoch": False}
