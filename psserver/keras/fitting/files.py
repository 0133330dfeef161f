"""Files that leave the chief: the model's for the ps, and those that callbacks write, for copies on other machines."""

import logging
import os
import re
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import isfunction
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

import idl
from psserver.client import excerpts
from psserver.client.fits import ScriptWorker
from psserver.config import usercode
from psserver.keras.fitting import graph
from psserver.limits import MIB
from psserver.storage import places
from psserver.tensors import buffers, spill
from psserver.tensors.layout import Array

log = logging.getLogger(__name__)

_MOST_BYTES, _MOST_FILES = 2048 * MIB, 1000
_CHEAP, _LONGEST_DEFERRAL = 20, 2.0  # times the saving, for a call that is not short; seconds
_WORTH_SEARCHING = MIB // 4  # bytes of a model's file
_LOOKED_AT = 200_000  # files under one folder
_CLOCK_SLACK = 0.05  # seconds by which a file's time may lag the clock
_NOT_SENT = re.compile(r"events\.out\.tfevents\..*|.*\.pyc")


class ModelFiles:
    """Gives the ps a call's model: as a template for its weights, and as the result. A short call saves it once."""

    _is_short = False  # the last call in this process was

    def __init__(self, worker: ScriptWorker, model: Any) -> None:
        self._worker, self._model, self._began = worker, model, time.monotonic()
        self._has_template = self._has_deferred = False

    def before_end(self, slots: Array | None) -> None:
        """`slots` are those that the ps has just been given."""
        began = time.monotonic()
        self._store(idl.ModelFile.KERAS, *[idl.ModelFile.TEMPLATE] * self._has_deferred, slots=slots)
        ModelFiles._is_short = began - self._began < _CHEAP * (time.monotonic() - began)

    def after_decision(self) -> None:
        if self._has_template:
            return
        if ModelFiles._is_short and time.monotonic() - self._began < _LONGEST_DEFERRAL:
            self._has_deferred = True
        else:
            self._store(idl.ModelFile.TEMPLATE)

    def _store(self, *kinds: int, slots: Array | None = None) -> None:
        self._has_template |= idl.ModelFile.TEMPLATE in kinds
        self._has_deferred &= not self._has_template
        try:
            with warnings.catch_warnings(action="ignore"):  # about a file that the script did not ask for
                file = _saved(self._model)
        except Exception as error:  # whatever the user's layers raise
            if idl.ModelFile.TEMPLATE in kinds:
                log.warning("warning: the job will have no model.keras: %s", usercode.explain(error))
            return
        for kind in kinds:
            self._worker.store_model(kind, file, _arrays_in(file), slots)


def _saved(model: Any) -> Array:
    """Gives the bytes of a .keras file. Keras would build its archive in memory, optimizer and all."""
    with tempfile.TemporaryDirectory(prefix="psserver-") as folder, tempfile.TemporaryFile() as file:
        keras.saving.save_model(model, parts := Path(folder, "model"), zipped=False)
        with zipfile.ZipFile(file, "w") as archive:
            for part in sorted(each for each in parts.rglob("*") if each.is_file()):
                archive.write(part, part.relative_to(parts))
        return spill.mapped(file)


def _arrays_in(file: Array) -> list[range]:
    """Finds where the weights and slots lie in a .keras file."""
    if len(file) < _WORTH_SEARCHING:
        return []
    member, places = excerpts.members(file)["model.weights.h5"], []

    def visit(_: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and (start := node.id.get_offset()) is not None:
            places.append(member[start : start + node.id.get_storage_size()])

    with h5py.File(spill.Reader(file[member.start : member.stop])) as weights:
        weights.visititems(visit)
    return places


def named_places(reached: Iterable[tuple[graph.Path, object]]) -> list[Path]:
    """Lists where callbacks may write: the working folder, and each absolute path that one of them holds."""
    values = [value for _, owner in reached for value in graph.members(owner).values()]
    values += [constant for _, owner in reached if isfunction(owner) for constant in owner.__code__.co_consts]
    texts = {os.fspath(value) for value in values if isinstance(value, str | Path)}
    return [
        Path.cwd(),
        *(Path(text) for text in sorted(texts) if text.startswith("/") and len(text) > 1 and text.isprintable()),
    ]


def _covers(place: Path, path: Path) -> bool:
    """Says whether a path is at a place, or matches it as a pattern such as ckpt-{epoch}.keras."""
    start = str(place).partition("{")[0]
    return path.is_relative_to(place) or (start != str(place) and str(path).startswith(start))


def _files_at(place: Path) -> Iterator[Path]:
    if os.path.isfile(place):  # noqa: PTH113 (any text may be taken for a path)
        yield place
    start, looked = str(place).partition("{")[0], 0
    for folder, below, names in os.walk(place if start == str(place) else os.path.dirname(start)):  # noqa: PTH120
        skipped = (places.LOCK, "pyvenv.cfg")  # a job's own folder, or an environment
        below[:] = [n for n in below if not n.startswith(".") and not any(Path(folder, n, s).exists() for s in skipped)]
        yield from (Path(folder, name) for name in names if not _NOT_SENT.fullmatch(name))
        if (looked := looked + len(names)) > _LOOKED_AT:
            return


def written_since(began: float, roots: list[Path]) -> tuple[dict[str, tuple[str, int]], dict[str, Array]]:
    """Reads the files that are new at these places, newest first. Returns their attachments and times, and those."""
    found = {path: path.stat() for root in roots for path in _files_at(root) if _covers(root, path) and path.is_file()}
    outputs = [os.fstat(descriptor) for descriptor in (1, 2)]
    new = [
        p
        for p, s in found.items()
        if s.st_mtime > began - _CLOCK_SLACK and not any(os.path.samestat(s, o) for o in outputs)
    ]
    names, attachments, room = dict[str, tuple[str, int]](), {}, _MOST_BYTES
    for path in sorted(new, key=lambda path: -found[path].st_mtime):
        if (room := room - found[path].st_size) < 0 or len(names) == _MOST_FILES:
            log.warning("warning: %s and older files stay on the chief's machine, as the newer fill 2 GiB", path)
            break
        data, shown = np.fromfile(path, np.uint8), path.relative_to(roots[0]) if path.is_relative_to(roots[0]) else path
        attachments[name := buffers.digest(data)] = data
        names[str(shown)] = name, found[path].st_mtime_ns
    return names, attachments


def receive(names: Mapping[str, tuple[str, int]], roots: list[Path], fetch: Callable[[str], Array | None]) -> None:
    """Writes those that this machine lacks, where this copy's own callbacks would have."""
    for text, (name, written_at) in names.items():
        path = Path(os.path.normpath(roots[0] / text))
        if not any(_covers(root, path) for root in roots):
            continue
        # On a shared disk the chief may have written it again by now.
        if path.is_file() and path.stat().st_mtime_ns >= written_at:
            continue
        if (data := fetch(name)) is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            data.tofile(partial := path.with_name(f".{path.name}.{os.getpid()}.{time.monotonic_ns()}"))
            os.utime(partial, ns=(written_at, written_at))
            partial.replace(path)
