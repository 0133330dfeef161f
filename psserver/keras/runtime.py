"""Imports Keras's backend quietly and chooses its device, which must happen before any op."""

import argparse
import contextlib
import gc
import importlib
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from psserver.config import commands
from psserver.errors import InputError

log = logging.getLogger(__name__)

_VARIABLE = "KERAS_BACKEND"


def device_flag(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:[0-9]+)?", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu or gpu:N")
    return text.lower()


def wanted_backend() -> str:
    return os.environ.get(_VARIABLE) or "tensorflow"


def start(device: str, index: int = 0, *, in_rounds: bool = False) -> str:
    """The device that is now the only one in use. With `auto`, workers take the GPUs in turn by `index`."""
    if (backend := wanted_backend()) != "tensorflow" and not in_rounds:
        log.info("$%s is %s, but step-by-step training runs on tensorflow", _VARIABLE, backend)
        backend = "tensorflow"
    os.environ[_VARIABLE] = backend
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
    with _uninterrupted(), _uncollected(), _without_stderr() if quiet else contextlib.nullcontext():
        import tensorflow as tf

        if backend == "tensorflow":
            return choose_device(tf.config, device, index)
        tf.config.set_visible_devices([], "GPU")  # it only reads data and writes events here
        return _start_other(backend, device, index)


def _start_other(backend: str, device: str, index: int) -> str:
    if backend not in ("jax", "torch"):
        raise InputError(f"${_VARIABLE} is {backend}, expected tensorflow, jax or torch")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that several workers can share a card
    try:
        library = importlib.import_module(backend)
    except ImportError:
        raise InputError(f"${_VARIABLE} is {backend}, which is not installed; pip install {backend}") from None
    gpus = (
        range(library.cuda.device_count())
        if backend == "torch"
        else [d for d in library.devices() if d.platform == "gpu"]
    )
    if (number := _gpu_number(len(gpus), device, index, backend)) is None:
        return "cpu"
    if backend == "torch":
        library.cuda.set_device(number)
    else:
        library.config.update("jax_default_device", gpus[number])
    return f"gpu:{number}"


def _gpu_number(count: int, device: str, index: int, library: str) -> int | None:
    if device == "cpu" or (device == "auto" and not count):
        return None
    number = index % count if device == "auto" else int(device.partition(":")[2] or 0)
    if number >= count:
        raise InputError(f"--device is {device}, but {library} sees {count} GPU(s); is its GPU build installed?")
    return number


def choose_device(config: Any, device: str, index: int) -> str:
    gpus = config.list_physical_devices("GPU")
    if (number := _gpu_number(len(gpus), device, index, "TensorFlow")) is None:
        return "cpu"
    config.set_visible_devices(gpus[number], "GPU")
    config.experimental.set_memory_growth(gpus[number], True)  # so that several workers can share a card
    return f"gpu:{number}"


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect afterwards. In mid-import it would be swallowed, become another error, or abort."""
    caught: list[int] = []
    numbers = commands.ending_signals() if threading.current_thread() is threading.main_thread() else []
    before = {n: signal.signal(n, lambda n, _: caught.append(n)) for n in numbers if callable(signal.getsignal(n))}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """What the import makes lives to the end. Scanning it would slow the start, and later stall a step."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """TensorFlow's first notices come before it reads its own log level."""
    sys.stderr.flush()
    kept, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(null)
