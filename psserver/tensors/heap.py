"""Under glibc, a framework's aligned tensors leave ever more holes in the heap, which stay resident."""

import ctypes
import mmap
from pathlib import Path

from psserver.limits import MIB

_LEAST_GROWTH, _LEAST_SHARE = 32 * MIB, 0.1

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class HeapTrimmer:
    """Gives the holes back once the process has grown well past its first size. Their next use costs page faults."""

    def __init__(self) -> None:
        self._usual = 0

    def trim_if_grown(self) -> None:
        if _malloc_trim is None:
            return
        self._usual = self._usual or _resident_bytes()
        if _resident_bytes() > self._usual + max(_LEAST_GROWTH, _LEAST_SHARE * self._usual):
            _malloc_trim(0)
            self._usual = max(self._usual, _resident_bytes())
