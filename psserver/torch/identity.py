"""What tells one run of a PyTorch loop from another, and one copy's data from the next one's."""

from collections.abc import Sequence
from typing import Any

from psserver.client import signature, sketch
from psserver.tensors import buffers
from psserver.torch import loaders
from psserver.torch.replica import TorchReplica

_KEPT = 8  # sketches


class Identity:
    def __init__(self, replica: TorchReplica, epochs: range, data: Sequence[Any]) -> None:
        """`data` has the loaders and sets by which an edit of the script is told."""
        self._sketches: dict[int, tuple[Any, list[sketch.Sketch]]] = {}
        optimizers = replica.optimizers
        settings = [
            sorted((name, value) for name, value in group.items() if name not in ("fused", "foreach"))
            for group in optimizers.settings()
        ]
        parts = {
            "model": [tensor.describe() for tensor in replica.layout()],
            "shapes": replica.shapes,
            "optimizer": [type(each).__name__ for each in (*optimizers.all, *replica.schedules.all)],
            "settings": [() if any(each.state for each in optimizers.all) else settings],
            "epochs": (epochs.start, epochs.stop),
            "backend": "PyTorch",
            "first weights": list(map(buffers.digest, replica.read())),
        }
        self.signature = signature.made_of(parts, {"data": [part for each in data for part in self.sketch(each)]})

    def sketch(self, loader: Any) -> list[sketch.Sketch]:
        """Sketches a data set as it first was, which is how a copy that starts again has it."""
        data = getattr(loader, "dataset", loader) if hasattr(loader, "batch_sampler") else loader
        if id(data) not in self._sketches:
            latest = list(self._sketches.items())[1 - _KEPT :]
            self._sketches = dict(latest) | {id(data): (data, loaders.sketch_of(data))}
        return self._sketches[id(data)][1]
