"""What a PyTorch loop has come to know beside its weights, as the chief gives it to a copy that has missed an epoch."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from psserver.client.randomness import Generators
from psserver.tensors.layout import Array
from psserver.torch import schedules, shadows
from psserver.torch.hyperparameters import of_module
from psserver.torch.replica import TorchReplica
from psserver.torch.tensors import fingerprint
from psserver.torch.values import Decoder, Encoder, put_attributes


class Adapter(Protocol):
    def state(self) -> dict[str, Any]:
        """Gives what the loop has come to know, beside its model, optimizers and schedulers."""

    def restore(self, state: Mapping[str, Any]) -> None: ...

    def holders(self) -> Mapping[str, Any]:
        """Lists the user's objects whose tensors its state leaves out."""


class LoopState:
    def __init__(self, replica: TorchReplica, adapter: Adapter) -> None:
        self._replica, self._adapter, self._modules = replica, adapter, dict(replica.model.named_modules())
        self._first_attributes = {name: repr(of_module(each)) for name, each in self._modules.items()}
        self._first_shadows = {name: fingerprint(each) for name, each in self._shadows().items()}
        self.generators: Any = None  # encoded, as they were at the last `encode`

    def _shadows(self) -> dict[str, Any]:
        return {repr(path): each for path, each in shadows.find(self._adapter.holders, self._replica.model).items()}

    def decode(self, value: Any, fetch: Callable[[str], Array | None] = lambda _: None) -> Any:
        """Decodes a value, with its tensors on this copy's device."""
        decoder = Decoder(fetch)
        decoder.device = self._replica.device
        return decoder.decode(value)

    def encode(self) -> tuple[Any, dict[str, Array]]:
        """Gives the state, and the attachments that it refers to."""
        attributes = {name: of_module(each) for name, each in self._modules.items()}
        loop = {
            "adapter": self._adapter.state(),
            "modules": {name: own for name, own in attributes.items() if repr(own) != self._first_attributes[name]},
            "schedulers": list(map(schedules.state_of, self._replica.schedules.all)),
            "settings": self._replica.optimizers.settings(),
            "shadows": {k: v for k, v in self._shadows().items() if fingerprint(v) != self._first_shadows.get(k)},
        }
        self.generators = Encoder().encode(Generators().states())
        return (encoder := Encoder(attaches=True)).whole(loop), encoder.attachments

    def restore(self, loop: Mapping[str, Any]) -> None:
        self._adapter.restore(loop["adapter"])
        for name, attributes in loop["modules"].items():
            put_attributes(self._modules[name], attributes)
        for scheduler, state in zip(self._replica.schedules.all, loop["schedulers"], strict=True):
            schedules.restore(scheduler, state)
        self._replica.optimizers.take_settings(loop["settings"])
        for name, tensor in self._shadows().items():
            if (kept := loop.get("shadows", {}).get(name)) is not None and kept.shape == tensor.shape:
                tensor.copy_(kept)
