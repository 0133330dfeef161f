"""Imports TensorFlow quietly and chooses its device, which must happen before any op."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from psserver.errors import InputError


def device_flag(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:[0-9]+)?", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu or gpu:N")
    return text.lower()


def start(device: str, index: int = 0) -> str:
    """The device that is now the only one in use. With `auto`, workers take the GPUs in turn by `index`."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
    with _without_stderr() if quiet else contextlib.nullcontext():
        import tensorflow as tf

        return choose_device(tf.config, device, index)


def choose_device(config: Any, device: str, index: int) -> str:
    gpus = config.list_physical_devices("GPU")
    if device == "cpu" or (device == "auto" and not gpus):
        return "cpu"
    number = index % len(gpus) if device == "auto" else int(device.partition(":")[2] or 0)
    if number >= len(gpus):
        raise InputError(f"--device is {device}, but TensorFlow sees {len(gpus)} GPU(s); is the gpu extra installed?")
    config.set_visible_devices(gpus[number], "GPU")
    config.experimental.set_memory_growth(gpus[number], True)  # so that several workers can share a card
    return f"gpu:{number}"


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
