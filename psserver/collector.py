"""Keeps the garbage collector away from what imports make. It imports nothing slow, so a command can begin with it."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Hides what the block makes from the collector, whose scans would slow the start and later stall a step."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
