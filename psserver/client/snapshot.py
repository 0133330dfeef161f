"""One version of the weights, as a client sees it."""

from collections.abc import Iterator, Mapping

from psserver.errors import PSError
from psserver.tensors.layout import Array, Layout, Version


class Snapshot(Mapping[str, Array]):
    """Read-only arrays by name. They never change, whatever is uploaded later."""

    def __init__(self, version: Version, layout: Layout, arrays: Mapping[int, Array]) -> None:
        self.version = version
        for array in arrays.values():
            array.flags.writeable = False
        self._arrays = {layout[position].name: arrays[position] for position in sorted(arrays)}

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            raise _NoSuchTensor(f"this snapshot has no tensor {name!r}")
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self)} tensors at step {self.version.step}>"


class _NoSuchTensor(PSError, KeyError):
    pass
