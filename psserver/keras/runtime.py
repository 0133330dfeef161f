"""Imports Keras's backend quietly and chooses its device, which must happen before any op."""

import argparse
import contextlib
import importlib
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import wrapt

from psserver.collector import uncollected
from psserver.config import commands, gpus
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
    """Imports the backend and confines it to one device, whose name it returns.

    With `auto`, workers take the GPUs in turn by `index`.
    """
    if (backend := wanted_backend()) != "tensorflow" and not in_rounds:
        log.info("$%s is %s, but step-by-step training runs on tensorflow", _VARIABLE, backend)
        backend = "tensorflow"
    if backend not in ("tensorflow", "jax", "torch"):
        raise InputError(f"${_VARIABLE} is {backend}, expected tensorflow, jax or torch")
    os.environ[_VARIABLE] = backend
    if device == "cpu":
        keep_to_cpu()
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that several workers can share a card
    with _uninterrupted(), uncollected(), _without_stderr() if quiet else contextlib.nullcontext():
        try:
            library = importlib.import_module(backend)
        except ModuleNotFoundError:
            raise InputError(f"${_VARIABLE} is {backend}, which is not installed; pip install {backend}") from None
        if backend == "tensorflow":
            return choose_device(library.config, device, index)
        wrapt.register_post_import_hook(_hide_gpus, "tensorflow")  # if it comes at all, it only reads data
        (_choose_for_torch if backend == "torch" else _choose_for_jax)(library, device, index)
        return device_in_use()


def keep_to_cpu() -> None:
    """Keeps this process and its children off every GPU."""
    os.environ[gpus.VARIABLE] = "-1"
    take_no_gpu()  # Apple's ignores CUDA's variable


def take_no_gpu() -> None:
    """Keeps Keras off the GPUs, unless its backend is on one already. It imports no backend."""
    wrapt.register_post_import_hook(_hide_gpus, "tensorflow")
    wrapt.register_post_import_hook(lambda jax: jax.config.update("jax_platforms", "cpu"), "jax")
    wrapt.register_post_import_hook(_torch_to_cpu, "keras")


def device_in_use() -> str:
    """Names the device that Keras computes on, such as `cpu`, `gpu:1` or `mps:0`, whatever the backend."""
    import keras

    if (backend := keras.backend.backend()) == "tensorflow":
        cards = sys.modules[backend].config.get_visible_devices("GPU")
        return f"gpu:{cards[0].name.rpartition(':')[2]}" if cards else "cpu"
    place = keras.ops.zeros(()).device
    kind, number = (place.type, place.index) if backend == "torch" else (place.platform.lower(), place.id)
    return "cpu" if kind == "cpu" else f"{'gpu' if kind == 'cuda' else kind}:{number or 0}"


def _hide_gpus(tensorflow: Any) -> None:
    with contextlib.suppress(RuntimeError):  # it has set up its devices
        tensorflow.config.set_visible_devices([], "GPU")


def _torch_to_cpu(_: object) -> None:
    if "torch" in sys.modules and not sys.modules["torch"].cuda.is_initialized():
        _set_torch_default("cpu")


def _set_torch_default(device: str) -> None:
    """Sets Keras's device for all threads. `keras.device` and `torch.cuda.set_device` hold only for the caller's."""
    from keras.src import backend

    if backend.backend() == "torch":
        vars(sys.modules[backend.device_scope.__module__])["DEFAULT_DEVICE"] = device


def _choose_for_torch(torch: Any, device: str, index: int) -> None:
    if (number := _gpu_number(torch.cuda.device_count(), device, index, "torch")) is not None:
        torch.cuda.set_device(number)
        _set_torch_default(f"cuda:{number}")


def _choose_for_jax(jax: Any, device: str, index: int) -> None:
    cards = [each for each in jax.devices() if each.platform == "gpu"]
    if (number := _gpu_number(len(cards), device, index, "jax")) is not None:
        jax.config.update("jax_default_device", cards[number])


def _gpu_number(count: int, device: str, index: int, library: str) -> int | None:
    if device == "cpu" or (device == "auto" and not count):
        return None
    number = index % count if device == "auto" else int(device.partition(":")[2] or 0)
    if number >= count:
        raise InputError(f"--device is {device}, but {library} sees {count} GPU(s); is its GPU build installed?")
    return number


def choose_device(config: Any, device: str, index: int) -> str:
    cards = config.list_physical_devices("GPU")
    if (number := _gpu_number(len(cards), device, index, "TensorFlow")) is None:
        return "cpu"
    config.set_visible_devices(cards[number], "GPU")
    config.experimental.set_memory_growth(cards[number], True)  # so that several workers can share a card
    return f"gpu:{number}"


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Defers Ctrl-C to the end of the block. In mid-import it would be swallowed, become another error, or abort."""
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
def _without_stderr() -> Iterator[None]:
    """Silences TensorFlow's first notices, which come before it reads its own log level."""
    sys.stderr.flush()
    kept, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(null)
