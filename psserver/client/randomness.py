"""The generators of random numbers that a script draws from: how to save, restore and seed them together."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from psserver.config import seeds


def derive(*key: object) -> int:
    """Makes a seed of 31 bits from anything that has a stable `repr`."""
    return xxhash.xxh32_intdigest(repr(key).encode()) >> 1


def seed_from_states() -> int:
    """Makes a seed that follows from the script's own, and draws nothing."""
    states = Generators(of_python()).states()
    return derive(states["python"], states["numpy"][1].tobytes(), states["numpy"][2], bytes(states.get("torch", b"")))


def is_generator(value: object) -> bool:
    tensorflow, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    kinds: list[Any] = [np.random.Generator, np.random.RandomState]
    kinds += [*([tensorflow.random.Generator] if tensorflow else ()), *([torch.Generator] if torch else ())]
    return isinstance(value, tuple(kinds)) or type(value) is random.Random or _is_of_keras(value)


def _is_of_keras(generator: object) -> bool:
    return "keras.random" in sys.modules and isinstance(generator, sys.modules["keras.random"].SeedGenerator)


def of_python() -> dict[str, Any]:
    """Lists the global generators that Python code which makes batches tends to draw from."""
    found = {"python": random, "numpy": np.random.mtrand._rand, "entropy": seeds.ENTROPY}
    return found | ({"torch": sys.modules["torch"].default_generator} if "torch" in sys.modules else {})


def of_process() -> dict[str, Any]:
    """Lists all global generators."""
    found = of_python()
    if (of_keras := sys.modules.get("keras.src.backend.common.global_state")) is not None:
        found["keras"] = of_keras.get_global_attribute("global_seed_generator")
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    if (context := sys.modules.get("tensorflow.python.eager.context")) is not None:
        found["tensorflow"] = getattr(context.context(), "_rng", None)  # which gives each eager op its seed
    return {name: generator for name, generator in found.items() if generator is not None}


class Generators:
    def __init__(self, named: Mapping[str, Any] | None = None) -> None:
        """Without any, they are the global ones."""
        self._named = of_process() if named is None else named

    def states(self) -> dict[str, Any]:
        return {name: _state(generator) for name, generator in self._named.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name in self._named.keys() & states.keys():
            _restore(self._named[name], states[name])

    def seed(self, *key: object) -> None:
        for name, generator in self._named.items():
            _seed(generator, derive(name, *key))

    @contextlib.contextmanager
    def seeded(self, *key: object) -> Iterator[None]:
        """Has what runs inside draw the same numbers in every copy, and leaves the generators as they were."""
        states = self.states()
        self.seed(*key)
        try:
            yield
        finally:
            self.restore(states)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if _is_of_keras(generator):
        return np.array(generator.state.numpy())
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "manual_seed"):
        return generator.get_state().numpy()
    return generator.get_state() if isinstance(generator, np.random.RandomState) else generator.state.numpy()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif _is_of_keras(generator):
        generator.state.assign(np.array(state))
    elif hasattr(generator, "getstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif hasattr(generator, "manual_seed"):
        generator.set_state(sys.modules["torch"].from_numpy(np.array(state)))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state if isinstance(state, dict) else tuple(state))
    else:
        generator.reset(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif _is_of_keras(generator):
        generator.state.assign(np.array([seed, 0], generator.state.dtype))
    else:
        name = next(name for name in ("manual_seed", "reset_from_seed", "seed") if hasattr(generator, name))
        getattr(generator, name)(seed)
