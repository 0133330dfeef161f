"""Encodes the weights for one codec, once for each version however many workers ask.

One call at a time, with versions that never go back. Sections are immutable once returned.
"""

from collections import deque

import numpy as np

import idl
from psserver import limits
from psserver.errors import InputError
from psserver.store.shard import PublishedWeights
from psserver.tensors import buffers
from psserver.tensors.layout import Array, Layout
from psserver.wire import blobs, rows
from psserver.wire.blobs import Encoded
from psserver.wire.codecs import ADDITIVE, LOW_BIT
from psserver.wire.codecs.dither import Rounding

_LONGEST_STRIDE = 16  # steps that one top-k delta may make up for
_SETTLED = 1e-3  # of the mean square of a round's new rows: what the view may lack of any other


def _step_held(weights: PublishedWeights, request: idl.Download) -> int:
    """Finds the step up to which the caller has every change; -1 if it has none."""
    have = request.have
    if have is None or have.generation != weights.version.generation or have.step > weights.version.step:
        return -1
    return have.step


def check_download(layout: Layout, request: idl.Download) -> None:
    positions = request.tensors or []
    if len({layout.at(position).name for position in positions}) < len(positions):
        raise InputError("the download names a tensor twice")
    if (ids := rows.unpack(layout, request.rows)) and (request.have or not ids.keys() <= set(positions)):
        raise InputError("a download of rows names their tables in `tensors`, and gives no `have`")


def wanted(weights: PublishedWeights, request: idl.Download) -> list[int]:
    positions = range(len(weights.layout)) if request.tensors is None else request.tensors
    held, digests = _step_held(weights, request), request.digests or {}
    changed = (position for position in positions if weights.changed[position] > held)
    return [p for p in changed if p not in digests or digests[p] != buffers.digest(weights.arrays[p])]


def _rows_since(weights: PublishedWeights, position: int, step: int) -> Array | None:
    """Marks the rows that have changed after this step, if they are known and few."""
    if position not in weights.row_steps:
        return None
    marks = weights.row_steps[position] > step
    return marks if 2 * np.count_nonzero(marks) <= len(marks) else None


def _unsettled(change: Array, new: Array) -> Array | None:
    """Marks the `new` rows, and those of which a codec has left much out, if they are few."""
    squares = np.einsum("ij,ij->i", change, change)
    marks = new | (squares > _SETTLED * (squares[new].mean() if new.any() else squares.max()))
    return marks if 2 * np.count_nonzero(marks) <= len(marks) else None


def _by_rows(weights: PublishedWeights, position: int, request: idl.Download, codec: int) -> Encoded | None:
    if not request.by_rows or (marks := _rows_since(weights, position, _step_held(weights, request))) is None:
        return None
    return blobs.encode(position, weights.arrays[position][marks], codec, marks=marks)


def raw_sections(weights: PublishedWeights, request: idl.Download) -> list[Encoded]:
    """Encodes a raw download. It keeps no state, so it needs no lock."""
    raw, positions = idl.Codec.RAW, wanted(weights, request)
    return [_by_rows(weights, p, request, raw) or blobs.encode(p, weights.arrays[p], raw) for p in positions]


class DenseEncoder:
    """Encodes each changed tensor in full. With a dense codec, that is never more than the deltas it replaces."""

    def __init__(self, codec: int) -> None:
        self._codec = codec
        self._cache: dict[int, tuple[int, Encoded]] = {}

    def sections(self, weights: PublishedWeights, request: idl.Download) -> list[Encoded]:
        positions = wanted(weights, request)
        return [_by_rows(weights, p, request, self._codec) or self.section(weights, p) for p in positions]

    def section(self, weights: PublishedWeights, position: int, view: Array | None = None) -> Encoded:
        step = weights.changed[position] if view is None else weights.version.step
        if position not in self._cache or self._cache[position][0] != step:
            values = weights.arrays[position] if view is None else view
            codec = blobs.codec_for(weights.layout[position], self._codec)
            self._cache[position] = step, blobs.encode(position, values, codec)
        return self._cache[position][1]


class SharedView:
    """The encoder of codecs that carry changes. All workers follow one view, which logged deltas move to the weights.

    What a delta leaves out stays in `weights - view` and goes with a later one.
    """

    def __init__(self, random: np.random.Generator | None = None) -> None:
        """With `random`, its deltas are dithered."""
        self._random = random
        self.view: dict[int, Array] = {}
        self._step = self._copied = -1  # where the view stands, and where it was last exact
        self._log: deque[tuple[int, list[Encoded]]] = deque()  # the step each delta starts from
        self._logged_bytes = self._logged_sections = 0
        self._corrections: list[Encoded] = []  # from the view to the weights
        self._exact, self._whole_view = DenseEncoder(idl.Codec.LOSSLESS), DenseEncoder(idl.Codec.LOSSLESS)

    def sections(self, weights: PublishedWeights, request: idl.Download) -> list[Encoded]:
        if request.tensors is not None:
            return self._exact.sections(weights, idl.Download(tensors=request.tensors))
        held = _step_held(weights, request)
        self._advance(weights, request.codec, newcomer=held < 0)
        sections = [self._exact.section(weights, p) for p in wanted(weights, request) if p not in self.view]
        if request.exact:
            whole = idl.Download(tensors=list(self.view))
            return sections + (self._corrected(weights) if held == self._step else raw_sections(weights, whole))
        if held == self._step:
            return sections
        if any(start == held for start, _ in self._log):
            deltas = [item for start, delta in self._log if start >= held for item in delta]
            if request.by_rows or not any(item.section.by_rows for item in deltas):
                return sections + deltas
        if request.codec in LOW_BIT and self._step == self._copied:  # as at a job's start; this needs no copy
            return sections + raw_sections(weights, idl.Download(tensors=list(self.view)))
        return sections + [self._whole_view.section(weights, p, view) for p, view in self.view.items()]

    def _corrected(self, weights: PublishedWeights) -> list[Encoded]:
        if not self._corrections:
            buffers.drop_unused()  # training is over, so these can have the memory of its next round
            self._corrections = [blobs.encode_corrections(p, weights.arrays[p], view) for p, view in self.view.items()]
        return self._corrections

    def _advance(self, weights: PublishedWeights, codec: int, *, newcomer: bool) -> None:
        step = weights.version.step
        if step > self._step:
            self._whole_view, self._corrections = DenseEncoder(idl.Codec.LOSSLESS), []
        # A few bits cannot make up for a long time in which nobody followed the view.
        if weights.replaced > self._step or (codec in LOW_BIT and newcomer and step > self._step + 1):
            layout = weights.layout
            self.view = {p: array.copy() for p, array in enumerate(weights.arrays) if layout[p].tolerates_loss}
            self._copied = step
            self._trim(0)
        elif step > self._step:
            stride, delta = min(step - self._step, _LONGEST_STRIDE), []
            for position, view in self.view.items():
                if weights.changed[position] > self._copied:
                    # Joined, since zstandard's frames keep the room that they might have needed.
                    change = self._change(weights, position, codec, stride)
                    delta.append(change._replace(chunks=[change.joined().data]))
                    # The very code that clients run, so their views equal this one bit for bit.
                    blobs.read_into(view, delta[-1].section, delta[-1].joined())
            self._log.append((self._step, delta))
            self._count(delta, 1)
            self._trim(sum(view.nbytes for view in self.view.values()) // (4 if codec in LOW_BIT else 2))
        self._step = step

    def _change(self, weights: PublishedWeights, position: int, codec: int, stride: int) -> Encoded:
        new, view, rows = weights.arrays[position], self.view[position], _rows_since(weights, position, self._step)
        marks = None if rows is None else _unsettled(new - view, rows)
        if marks is not None:
            new, view = new[marks], view[marks]
        if self._random is not None:
            return blobs.encode_dithered(position, new, Rounding.of(codec, new, marks, self._random), marks, view)
        if marks is None and codec in LOW_BIT:
            return blobs.encode_change(position, new, view, codec)
        return blobs.encode(position, new - view, codec, stride, marks)

    def _trim(self, size: int) -> None:
        while self._log and (self._logged_bytes >= size or self._logged_sections > limits.TENSORS):
            self._count(self._log.popleft()[1], -1)

    def _count(self, delta: list[Encoded], sign: int) -> None:
        self._logged_bytes += sign * sum(item.section.size for item in delta)
        self._logged_sections += sign * max(1, len(delta))


def encoder_for(codec: int, *, dithered: bool = True) -> DenseEncoder | SharedView:
    if dithered and codec in LOW_BIT:
        return SharedView(np.random.default_rng())
    return SharedView() if codec in ADDITIVE else DenseEncoder(codec)
