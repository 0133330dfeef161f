"""The model in a job's checkpoint. It imports Keras only when that is asked for."""

from typing import Any

from psserver import recovery
from psserver.config.description import Description
from psserver.config.models import NO_MODEL, is_code
from psserver.errors import InputError
from psserver.keras import runtime
from psserver.storage import folder, places, remote
from psserver.tensors.layout import Version


def home_of(source: str) -> str:
    """Names the folder of the job that a checkpoint or a folder belongs to."""
    return source.rpartition("/")[0] or "." if folder.is_checkpoint_name(source) else source.rstrip("/")


class Saved:
    def __init__(self, source: str) -> None:
        checkpoint = recovery.latest(source)
        self.source, self.layout, self.step = source, checkpoint.layout, checkpoint.step
        self.arrays, self.version = checkpoint.weights, Version(checkpoint.state["generation"], checkpoint.step)
        self.call = checkpoint.state["fit"]["call"] if "fit" in checkpoint.state else None  # of a script
        self.description = Description.from_json(checkpoint.state["job"]["description"])
        self._architecture = checkpoint.state["job"].get("architecture")

    def require_model(self) -> None:
        if self.description.job.model == NO_MODEL and not self.description.script:
            raise InputError(
                f"{self.source} is of a plain store, which has no model; its weights export with --format npz"
            )

    def own_code(self, name: str, flag: str) -> str:
        """A file that a checkpoint names is run only where the checkpoint is on this machine too."""
        if remote.is_url(self.source):
            raise InputError(f"{self.source} was trained with {name}; name it with {flag} to run it")
        return name

    def network(self, given: str | None, device: str = "cpu") -> Any:
        """Builds the Keras model, with these weights."""
        runtime.start(device, in_rounds=self.description.job.in_rounds)
        from psserver.keras import definition, inference, roles
        from psserver.keras.weights import Weights

        job, given = self.description, given if is_code(given) else None
        network = None if given else definition.from_architecture(self._architecture)
        if job.script and not given:
            if folder.SAFETENSORS in places.at(home := home_of(self.source)).names():
                raise InputError(f"{home} is of a PyTorch loop; load its {folder.SAFETENSORS}, or export --format npz")
            with places.at(home_of(self.source)).reading(folder.TEMPLATE) as path:
                network = inference.load(path)
        if network is None:
            shape = job.form.shape if job.form else ()
            network = definition.from_file(given or self.own_code(job.job.model, "--model"), shape, job.outputs)
        own, held = [tuple(weight.shape) for weight in network.weights], [tensor.shape for tensor in self.layout]
        if own != held[: len(own)] or (len(held) > len(roles.variables_of(network)) and not job.script):
            difference = roles.layout_of(network).difference(self.layout)
            raise InputError(f"the model does not fit the weights in {self.source}: {difference}")
        Weights(network).load(self.arrays)
        roles.apply_constraints(network)
        return network
