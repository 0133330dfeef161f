"""Follows what a loop's steps do to `requires_grad`. Only parameters that have it as an epoch opens are merged."""

from collections.abc import Mapping, Sequence
from typing import Any

from psserver.errors import InputError

Record = dict[str, Any]


class Freezing:
    """It lasts for one epoch, and must be closed."""

    def __init__(self, parameters: Mapping[str, Any], *, is_shared: bool) -> None:
        """`parameters` are those that an optimizer has."""
        self._parameters, self._is_shared = parameters, is_shared
        self._trainable = {name: each for name, each in parameters.items() if each.requires_grad}
        self._frozen: dict[str, int] = {}  # the position after which each of those was first seen so
        self._trained: set[str] = set()  # that have had a gradient since they were seen frozen
        self._hooks = [self._watch(name) for name in parameters.keys() - self._trainable.keys()]

    def _watch(self, name: str) -> Any:
        parameter = self._parameters[name].requires_grad_(True)
        hook = parameter.register_post_accumulate_grad_hook(lambda _: self._trained.add(name))
        parameter.requires_grad_(False)
        return hook

    def after_batch(self, position: int) -> None:
        if self._is_shared and (thawed := self._trained - self._trainable.keys()):
            raise InputError(
                f"the loop thaws {min(thawed)} inside an epoch, but only what has requires_grad as an epoch begins "
                "is merged; thaw it before the loop over the batches"
            )
        for name in [
            name for name, each in self._trainable.items() if not (each.requires_grad or name in self._frozen)
        ]:
            self._frozen[name] = position
            self._hooks.append(self._watch(name))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def record(self) -> Record:
        return {"frozen": self._frozen, "trained": sorted(self._trained)}

    def combine(self, records: Sequence[tuple[int, Record]]) -> None:
        """Takes each stretch's record, with the position after its last batch.

        What the loop freezes and thaws in turns, as a GAN's does, is left thawed for the next epoch.
        """
        trained = {name for _, each in records for name in each["trained"]}
        for name, position in (item for _, each in records for item in each["frozen"].items()):
            if name not in trained and any(end > position + 1 and name not in e["frozen"] for end, e in records):
                raise InputError(
                    f"the loop freezes {name} at a step that only one copy has; freeze it between two epochs, "
                    "or test the count with >="
                )
            self._parameters[name].requires_grad_(name in trained)
