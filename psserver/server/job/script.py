"""What ps 0 keeps of a script's calls of `fit`: each one's result, the model's files, and the model for predict."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import gevent

import idl
from psserver.config.input_schema import InputSchema
from psserver.errors import InputError, PSError, first_line
from psserver.keras import facade
from psserver.observe import tensorboard
from psserver.server.job import excerpts
from psserver.server.job.live_model import LiveModel
from psserver.server.rpc.pools import Pool
from psserver.server.shards.sole import Sole
from psserver.storage import checkpoint
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.folder import FINISHED_MARK, MODEL, SAFETENSORS, TEMPLATE, Folder
from psserver.storage.places import LocalPlace
from psserver.storage.schema import Header, SavedFit
from psserver.store.attachments import OPTIMIZER
from psserver.tensors import spill
from psserver.tensors.layout import Array

if TYPE_CHECKING:
    from psserver.keras.facade import Predictor

T = TypeVar("T")

_RESULT = re.compile(r"fit-(\d+)\.ckpt")
_KEPT_SECONDS = 5.0
_MODEL_FILES = {idl.ModelFile.KERAS: MODEL, idl.ModelFile.TEMPLATE: TEMPLATE, idl.ModelFile.SAFETENSORS: SAFETENSORS}


class ScriptFiles:
    def __init__(self, folder: Folder, role: Sole, *, form: InputSchema | None, trusted: bool) -> None:
        """Copies are `trusted` if they had to show a token."""
        self._folder, self._role, self._trusted = folder, role, trusted
        self._form = form
        self._recent: dict[int, Checkpoint] = {}
        self._disk, self._live = Pool(1), list[LiveModel["Predictor"]]()

    def write_result(self, index: int, result: Checkpoint) -> None:
        def write() -> None:
            with self._folder.place.replacing(_name(index)) as path, path.open("wb") as file:
                checkpoint.write(result, file)

        self._on_disk(write)
        self._recent.pop(index, None)
        if result.state["fit"]["over"]:  # every copy is about to ask for it
            self._keep(index, result)

    def _keep(self, index: int, result: Checkpoint) -> None:
        self._recent = {index: result}
        gevent.spawn_later(_KEPT_SECONDS, self._recent.clear)

    def read_result(self, index: int) -> Checkpoint:
        """Keeps it for a moment, since each copy asks for it in several calls."""
        if (result := self._recent.get(index)) is None:
            self._keep(index, result := self._disk.run(lambda: self._folder.read(_name(index))))
        return result

    def result_header(self, index: int) -> Header:
        return self.read_result(index).state

    def was_finished(self, last: SavedFit) -> bool:
        """Says whether the script had run to its end. Without a launcher, no more is known than that `last` had."""
        return not last["call"].get("launch") or FINISHED_MARK in self._on_disk(self._folder.place.names)

    def copy_aside(self, first: int) -> str:
        """Keeps the job as it is in a folder of its own, which resumes or exports like any job's. Returns its name."""
        place = self._folder.place

        def copy() -> str:
            names = place.names()
            aside = next(name for number in itertools.count(1) if (name := f"earlier-{number}") not in names)
            for name in names:
                if name in (*_MODEL_FILES.values(), FINISHED_MARK, self._folder.newest()) or _RESULT.fullmatch(name):
                    with place.reading(name) as source, place.replacing(f"{aside}/{name}") as target:
                        _link_or_copy(source, target)
            if isinstance(place, LocalPlace) and tensorboard.FOLDER in names and not first:
                Path(place.name, tensorboard.FOLDER).rename(Path(place.name, aside, tensorboard.FOLDER))
            return f"{place.name}/{aside}"

        return self._on_disk(copy)

    def forget_after(self, index: int, *, is_replaced: bool) -> None:
        """Removes what does not belong to a job that is now in this call. `copy_aside` has kept what was trained."""

        def remove() -> None:
            for name in self._folder.place.names():
                is_later = (match := _RESULT.fullmatch(name)) and int(match[1]) > index + 1
                if is_later or name in (TEMPLATE, FINISHED_MARK) or (name in (MODEL, SAFETENSORS) and is_replaced):
                    self._folder.place.remove(name)

        with contextlib.suppress(PSError):  # the run has been replaced already
            self._on_disk(remove)

    def find(self, named: Sequence[idl.Excerpt]) -> list[Array | None]:
        store = self._role.store
        weights = self._role.snapshot().arrays if named and store.initialized else ()
        slots, size = store.attachments.get(OPTIMIZER), sum(each.size for each in named)
        return self._disk.run_sized(lambda: excerpts.find(named, weights, slots), size)

    def find_all(self, named: Sequence[idl.Excerpt]) -> list[Array] | None:
        found = [each for each in self.find(named) if each is not None]
        return found if len(found) == len(named) else None

    def write_model(self, kind: int, rest: Array, named: Sequence[idl.Excerpt]) -> bool:
        """Writes a model's file from its excerpts and the rest of it. Returns whether the ps has all of those."""
        if (found := self.find_all(named)) is None:
            return False
        stretches = excerpts.joined(rest, named, found)

        def write() -> None:
            with self._folder.place.replacing(_MODEL_FILES[kind]) as path, path.open("wb") as file:
                for start, array in stretches:
                    file.seek(start)
                    file.writelines(spill.blocks(array))
                file.truncate()

        self._on_disk(write)
        return True

    def _on_disk(self, work: Callable[[], T]) -> T:
        """Works off the hub. After a failure the chief tries again, so a full disk is waited out."""
        try:
            return self._disk.run(work)
        except OSError as error:
            raise PSError(f"cannot write to {self._folder.name}: {first_line(error)}", idl.ErrorCode.BUSY) from None

    def live_model(self) -> "LiveModel[Predictor]":
        """The first request loads it, so a job that serves none never imports Keras here."""
        if not self._trusted:
            raise PSError("a ps loads a script's model only if it has a token", idl.ErrorCode.NOT_READY)
        if not self._live:
            self._live.append(LiveModel(self._disk.run(self._load), self._role.snapshot))
        return self._live[0]

    def _load(self) -> "Predictor":
        try:
            if TEMPLATE not in self._folder.place.names():
                raise PSError("the script has sent no model; see its warnings", idl.ErrorCode.NOT_READY)
            with self._folder.place.reading(TEMPLATE) as path:
                return facade.load_file(path, "cpu", self._form)
        except OSError as error:
            raise InputError(f"cannot read {self._folder.name}/{TEMPLATE}: {first_line(error)}") from None


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # not every file system has links
        shutil.copyfile(source, target)


def _name(index: int) -> str:
    return f"fit-{index + 1}.ckpt"
