"""`psctl export`, `evaluate` and `report`: what a job has left in its folder. No ps need be running."""

import argparse
import contextlib
import dataclasses
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from psserver.config import usercode
from psserver.config.description import Description
from psserver.config.flags import JobFlags
from psserver.config.models import NO_MODEL, is_code
from psserver.data import load
from psserver.data.dataset import Dataset
from psserver.errors import InputError, first_line
from psserver.keras import runtime
from psserver.observe import page, summary
from psserver.storage import folder, places, remote

FORMATS = {"keras": ".keras", "savedmodel": "", "npz": ".npz"}


class _Saved:
    def __init__(self, source: str) -> None:
        checkpoint = folder.find_checkpoint(source)
        self.source, self.layout, self.step = source, checkpoint.layout, checkpoint.step
        self.arrays = checkpoint.weights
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

    def network(self, given: str | None) -> Any:
        """The Keras model, with these weights."""
        runtime.start("cpu", in_rounds=self.description.job.in_rounds)
        from psserver.keras import definition, inference, roles

        job, given = self.description, given if is_code(given) else None
        network = None if given else definition.from_architecture(self._architecture)
        if job.script and not given:
            with places.at(_home(self.source)).reading(folder.TEMPLATE) as path:
                network = inference.load(path)
        if network is None:
            shape = job.form.shape if job.form else ()
            network = definition.from_file(given or self.own_code(job.job.model, "--model"), shape, job.outputs)
        if difference := roles.layout_of(network).difference(self.layout):
            raise InputError(f"the model does not fit the weights in {self.source}: {difference}")
        network.set_weights(self.arrays)
        roles.adopt_statistics(network)
        roles.apply_constraints(network)
        return network


def export(args: argparse.Namespace) -> None:
    by_suffix = {suffix: name for name, suffix in FORMATS.items()}.get(Path(args.output or "").suffix.lower())
    kind = args.format or (by_suffix if args.output else "keras")
    if kind is None or (args.output and FORMATS[kind] and by_suffix != kind):
        raise InputError(f"{args.output} must end in .keras or .npz to match its --format, or be a SavedModel's folder")
    saved = _Saved(args.source)
    if kind != "npz":
        saved.require_model()
    output, job = args.output or f"{_home(args.source)}/step-{saved.step}{FORMATS[kind]}", saved.description
    with _writing(output) as path:
        if kind == "npz":
            classes: dict[str, Any] = {"classes": np.array(job.classes)} if job.classes else {}
            _write_npz(path, {t.name: array for t, array in zip(saved.layout, saved.arrays, strict=True)} | classes)
        else:
            network = saved.network(args.model)
            from psserver.keras import export as formats

            if kind == "keras":
                formats.to_keras(network, job.classes, job.form, path)
            else:
                formats.to_saved_model(network, job.classes, job.form, path)
    print(f"wrote step {saved.step:,} to {output}")


def _write_npz(path: Path, arrays: dict[str, Any]) -> None:
    """Not by np.savez, whose own keywords a tensor's name could be."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def _home(source: str) -> str:
    """The job's folder."""
    is_file = source.lower().endswith(".ckpt") or Path(source).is_file()
    return source.rpartition("/")[0] or "." if is_file else source.rstrip("/")


@contextlib.contextmanager
def _writing(output: str) -> Iterator[Path]:
    """A path for a file or a folder, which is moved to `output` once it is whole."""
    parent, _, name = output.rstrip("/").rpartition("/")
    place = places.at(parent or ("/" if output.startswith("/") else "."))
    try:
        with tempfile.TemporaryDirectory(prefix="psserver-") as temporary:
            made = Path(temporary, Path(name).stem + Path(name).suffix.lower())
            yield made
            for file in [made] if made.is_file() else filter(Path.is_file, made.rglob("*")):
                with place.replacing(str(name / file.relative_to(made))) as target:
                    shutil.copyfile(file, target)
    except OSError as error:
        raise InputError(f"cannot write {output}: {first_line(error)}") from None


def evaluate(args: argparse.Namespace) -> None:
    saved = _Saved(args.source)
    saved.require_model()
    job = saved.description
    if job.script or job.form is None:
        raise InputError(f"only {job.script} can read this job's data; export the model, and evaluate it there")
    runtime.start("cpu", in_rounds=job.job.in_rounds)
    if args.test_data is not None:
        source = str(JobFlags(test_data=args.test_data).anchored(Path()).test_data)
        test = (stored := load.for_test(source, job.form, job.job.label_column)).ready(source, job.form, job.classes)
        data = Dataset(test, test, job.classes, job.form, label_shape=stored.label_shape).with_known_classes(stored.y)
    else:
        for name in filter(usercode.is_function, (job.job.data, job.job.test_data)):
            saved.own_code(str(name), "--test-data")
        data = load.for_job(job.job, like=job.form)
        if data.signature != job.data_signature:
            raise InputError(f"{job.job.data} has changed since the job ran; name the test set with --test-data")
        data = data.with_classes(job.classes)
    from psserver.keras.served import ServedModel

    if not job.classes and job.outputs != data.outputs:
        data = dataclasses.replace(data, tags=job.outputs)
    scores = ServedModel(job.job.model, saved.network(args.model), data).evaluate()
    if args.json:
        print(json.dumps({"step": saved.step, "samples": len(data.test), **scores}, indent=2))
    else:
        print(f"step {saved.step:,} on {len(data.test):,} samples: {summary.scores_text(scores)}")


def report(args: argparse.Namespace) -> None:
    try:
        html = page.render(summary.read(args.source), live=False)
    except FileNotFoundError:
        raise InputError(f"{args.source} has no {summary.FILE}; a job writes it when it finishes") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"cannot read the {summary.FILE} in {args.source}: {cause}") from None
    output = args.output or f"{args.source.rstrip('/')}/report.html"
    with _writing(output) as path:
        path.write_text(html, "utf-8", "replace")
    print(f"wrote {output}")
