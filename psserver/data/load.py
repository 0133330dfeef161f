"""Finds the files that a `--data` value names, and the reader that their content calls for."""

import dataclasses
import importlib
import io
import itertools
import logging
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from psserver.config import usercode
from psserver.config.input_schema import InputSchema
from psserver.config.job import DATA_SETS, TABLE_FLAGS, Job, option
from psserver.data import files, providers
from psserver.data.dataset import Dataset
from psserver.data.files import File
from psserver.data.formats import arrays, cifar, idx, images, libsvm
from psserver.data.samples import Samples
from psserver.errors import InputError
from psserver.storage import remote

log = logging.getLogger(__name__)

_READERS = (cifar, idx, arrays, images, libsvm)  # the first to recognise a file gets it
_TABLE_NAME = re.compile(r"\.(csv|tsv|tab|data|xlsx)$|^(part-|train|test)")
_PARTITION = re.compile(r"(?!(split|set|subset|partition|fold)=)[^=]+=.*")  # whose value says nothing of the split
_HEAD_BYTES = 4096
_LFS_POINTER = b"version https://git-lfs"
_TEST = re.compile(r"(?<![a-z])(t10k|test|testing)(?![a-z])|\.t$")
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation)(?![a-z])")


def for_job(job: Job, *, with_test: bool = True, like: InputSchema | None = None) -> Dataset:
    """Loads a job's data. A worker needs no test data. It, and a job that resumes, read `like` the ps first did."""
    if providers.provides(job.data):
        _check_flags(job, job.data)
        _check_unambiguous(job.data, job)
        train, test = providers.load(job.data)
    else:
        with remote.local_copy(job.data) as source:
            train, test = _read(source, job, like, with_test and job.test_data is None)
    schema = like or train.schema or InputSchema(train.x.shape[1:])
    if job.test_data is not None:
        _check_unambiguous(job.test_data, job)
        test = for_test(job.test_data, schema, job.label_column) if with_test else train[:1]
    data = Dataset.of(job, train, test, schema)
    if like or data.classes:
        return data
    target = float(data.train.y.mean(dtype=float)), float(data.train.y.std(dtype=float)) or 1.0
    return dataclasses.replace(data, schema=dataclasses.replace(schema, target=target))


def _tables() -> ModuleType:
    return importlib.import_module("psserver.data.tables.reading")  # pyarrow takes time to import


def _check_flags(job: Job, name: object, *allowed: str) -> None:
    for flag in (*TABLE_FLAGS, "image_size"):
        if getattr(job, flag) is not None and flag not in allowed:
            raise InputError(
                f"{option(flag)} is for {'tables' if flag in TABLE_FLAGS else 'images'}, and {name} is not one"
            )


def _check_unambiguous(source: str, job: Job) -> None:
    if source in DATA_SETS and Path(source).exists() and not Path(job.out or "").is_relative_to(Path.cwd() / source):
        try:
            _recognised(source)
        except InputError:
            return
        raise InputError(f"{source} is a built-in data set, and also data here; write ./{source}, or rename that")


def _read(source: str, job: Job, like: InputSchema | None, with_test: bool) -> tuple[Samples, Samples | None]:
    reader, found, test = _find(source, job.label_column, is_copy=source != job.data)
    if not found:
        log.info("%s has test files only, so it trains on them", job.data)
        found, test = test, []
    is_table, picture_flags = reader not in _READERS, ("image_size", "label_column" if found[0].label else "")
    _check_flags(job, found[0], *(TABLE_FLAGS if is_table else picture_flags if reader is images else ()))
    if is_table or reader is images:
        train = reader.read(found, like) if like else reader.fit(found, test, job)
    else:
        train = reader.read(found, None)
    schema = like or train.schema or InputSchema(train.x.shape[1:])
    if test and is_table and not reader.have_labels(test, schema):
        log.info("%s has no label, so it is no test set; psctl predict takes it", test[0])
    elif test:
        return train, reader.read(test, schema) if with_test else train[:1]
    return train, arrays.own_test(found) if reader is arrays else None


def for_test(source: str, schema: InputSchema, label_column: str | None = None) -> Samples:
    """Loads a source's test part, or all of it if it has none."""
    if providers.provides(source):
        train, test = providers.load(source)
        return test or train
    with remote.local_copy(source) as path:
        reader, train_files, test_files = _find(path, label_column, is_copy=path != source)
        samples: Samples = reader.read(test_files or train_files, schema)
    return samples


def inputs(source: str, schema: InputSchema) -> list[tuple[str, Any]]:
    """Loads each file's samples without labels, for `psctl predict`."""
    with remote.local_copy(source) as path:
        reader, found, _ = _recognised(path)
        return [(str(file).replace(path, source), reader.inputs(file, schema)) for file in found]


def check_exists(source: str) -> None:
    """Refuses a source that is not there, as far as that can be told quickly."""
    if usercode.is_function(source):
        usercode.split(source)
    elif remote.is_url(source):
        remote.open_store(source)
    elif source not in DATA_SETS and not files.matches(source):
        kinds = f"a file, a folder, a glob, a URL, FILE.py:FUNCTION or one of {', '.join(DATA_SETS)}"
        raise InputError(f"no data at {source}; give {kinds}")


def _find(source: str, label_column: str | None, *, is_copy: bool) -> tuple[ModuleType, list[File], list[File]]:
    """Finds the reader, and its training and test files. Validation files stand in for missing test files."""
    reader, found, strays = _recognised(source)
    if reader is images and (lists := [file for file in strays if _TABLE_NAME.search(file.name)]):
        from psserver.data.tables import listing

        if (labelled := listing.labelled(found, lists, label_column)) is not None:
            found, strays = labelled, [file for file in strays if file not in lists]
    if strays:
        log.info("%d file(s) that are not data are passed over, such as %s", len(strays), strays[0])
    if is_copy and reader is images:  # they are read as they are needed, which is after a copy from a URL has gone
        found = files.with_content((file, io.BytesIO(file.read())) for file in found)
    train, test, validation = list[File](), list[File](), list[File]()
    for file in found:
        # An image's own name and its class say nothing of the split.
        parts = (
            file.parts[: -1 if file.label else -2] if reader is images else file.parts or [file.name] * (len(found) > 1)
        )
        name = files.PACKED_SUFFIX.sub("", "/".join(itertools.filterfalse(_PARTITION.fullmatch, parts)).lower())
        (test if _TEST.search(name) else validation if _VALIDATION.search(name) else train).append(file)
    if test and validation:
        log.info("%d validation file(s) are not used, such as %s", len(validation), validation[0])
    return reader, train, test or validation


def _recognised(source: str) -> tuple[ModuleType, list[File], list[File]]:
    """Finds the reader, its files, and the others."""
    check_exists(source)
    by_reader, tables, strays = dict[ModuleType, list[File]](), list[File](), list[File]()
    for file in files.find(source):
        head = file.read(_HEAD_BYTES)
        # Among other files, a table needs its name, or a README would pass for one.
        is_table = not file.parts or _TABLE_NAME.search(file.name) or head.startswith(b"PAR1")
        reader = next((each for each in _READERS if each.recognises(file, head)), None)
        if (reader or is_table or file.name.endswith((".parquet", ".npz"))) and head.startswith(_LFS_POINTER):
            raise InputError(f"{file} is a Git LFS pointer, not the data; run git lfs pull")
        (by_reader.setdefault(reader, []) if reader else tables if is_table else strays).append(file)
    if tables and by_reader.keys().isdisjoint((cifar, idx, images)):  # these often come with a list of their files
        by_reader[_tables()], tables = tables, []
    if not by_reader:
        raise InputError(f"{source} holds no IDX, CIFAR-10, image, CSV, Parquet, .xlsx, LIBSVM or .npz files")
    (reader, found), *others = by_reader.items()
    if others:
        raise InputError(f"{found[0]} and {others[0][1][0]} are of different kinds; keep one data set in a folder")
    return reader, found, strays + tables
