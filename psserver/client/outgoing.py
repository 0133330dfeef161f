"""An upload on its way from arrays to messages: clipped, cut into slices and encoded. One thread at a time."""

import contextlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import idl
from psserver.errors import Diverged, InputError
from psserver.optim.optimizers import Optimizer
from psserver.tensors.layout import NO_ROWS, Array, Layout, Rows, Version, check_values
from psserver.tensors.sharding import Sharding
from psserver.wire import blobs, rows
from psserver.wire.codecs import deltas
from psserver.wire.codecs.feedback import Residuals, UploadEncoder


class Outgoing(NamedTuple):
    """An upload before it is encoded. Its arrays must not change until it is answered."""

    arrays: Mapping[int, Array]
    kind: int = idl.Kind.GRADIENT
    base: Version | None = None
    samples: int = 1
    steps: int = 1
    scale: float = 1.0
    loss: float | None = None
    lease: idl.Lease | None = None
    want_leases: int = 0
    rows: Rows = NO_ROWS
    round: list[idl.Lease] | None = None
    tally: idl.Tally | None = None
    carried: list[idl.Carry] | None = None


@contextlib.contextmanager
def naming_divergence(layout: Layout, outgoing: Outgoing, advice: str) -> Iterator[None]:
    """Around the upload of what a worker computed, which can overflow before its loss does. That is no bad input."""
    try:
        yield
    except InputError:
        try:
            for position, values in outgoing.arrays.items():
                check_values(layout[position], values, outgoing.kind)
        except InputError as error:
            raise Diverged(f"training diverged: the update of {error}; {advice}") from None
        raise


class Packed(NamedTuple):
    uploads: list[tuple[idl.Upload, Sequence[idl.Piece]]]  # for each shard, with the pieces to stage
    residuals: list[Residuals]


class Packer:
    """For one number of shards: what lossy uploads still owe is kept by slice."""

    def __init__(self, layout: Layout, codec: int, sharding: Sharding | None) -> None:
        self._layout, self._sharding = layout, sharding
        self._encoders = [UploadEncoder(codec) for _ in range(sharding.count if sharding else 1)]
        self._random = np.random.default_rng(secrets.randbits(64))  # with no seed, all copies would draw alike

    def pack(self, outgoing: Outgoing, sequence: int, optimizer: Optimizer, round_codec: int) -> Packed:
        layout, sharding, arrays = self._layout, self._sharding, outgoing.arrays
        if outgoing.kind == idl.Kind.GRADIENT and optimizer.clips:
            trained = {p: array for p, array in arrays.items() if layout[p].role == idl.Role.TRAINABLE}
            arrays = {**arrays, **optimizer.clipped(trained)}
        if sharding is None:
            slices = [(layout.narrowed(outgoing.rows), arrays, outgoing.rows)]
        else:
            for position, values in () if outgoing.round else arrays.items():  # or the sound slices would wait in vain
                check_values(layout[position], values, outgoing.kind)
            slices = []
            for index, own in enumerate(sharding.layouts):
                ids = sharding.rows(outgoing.rows, index)
                cut = {p: sharding.slice(p, values, index, outgoing.rows) for p, values in arrays.items()}
                slices.append((own.narrowed(ids), cut, ids))
        packed = Packed([], [])
        for encoder, (own, sent, ids) in zip(self._encoders, slices, strict=True):
            if outgoing.round is None:
                encoded, residuals = encoder.encode(own, sent, outgoing.kind)
            else:
                encoded, residuals = deltas.encode(own, sent, round_codec, self._random), {}
            blob, staged = blobs.pack(encoded, reply=False)
            fields: dict[str, Any] = outgoing._asdict()
            fields.update(base=outgoing.base and outgoing.base.message(), rows=rows.pack(ids))
            del fields["arrays"]
            packed.uploads.append((idl.Upload(sequence=sequence, blob=blob, **fields), staged))
            packed.residuals.append(residuals)
        return packed

    def commit(self, packed: Packed) -> None:
        for encoder, residuals in zip(self._encoders, packed.residuals, strict=True):
            encoder.commit(residuals)
