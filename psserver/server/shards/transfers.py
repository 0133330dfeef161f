"""Decodes uploads and encodes downloads for one shard, off the hub unless they are small."""

import dataclasses
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from gevent.lock import Semaphore

import idl
from psserver.limits import MIB
from psserver.server.rpc.peer import Peer
from psserver.server.rpc.pools import INLINE_PASS_BYTES, Pool
from psserver.server.shards import downloads
from psserver.store.shard import PublishedWeights, Shard
from psserver.store.update import Encoded, Update
from psserver.tensors.layout import Layout, Rows, Version
from psserver.timing import Stopwatch
from psserver.wire import blobs, rows
from psserver.wire.codecs import LOSSY, LOW_BIT, QUANTISED

_INLINE_CODEC_BYTES = MIB // 4

_pool = Pool(min(8, os.cpu_count() or 1))


class Reply(NamedTuple):
    version: Version
    sections: list[blobs.Encoded]

    @property
    def size(self) -> int:
        return sum(item.section.size for item in self.sections)


class Transfers:
    def __init__(
        self, shard: Callable[[], Shard], writer: Semaphore, stopwatch: Stopwatch, *, keeps_bytes: bool
    ) -> None:
        self._shard, self._writer, self._stopwatch, self._keeps_bytes = shard, writer, stopwatch, keeps_bytes
        self._encoders: dict[tuple[int, bool], tuple[Semaphore, downloads.DenseEncoder | downloads.SharedView]] = {}

    def receive(self, peer: Peer, upload: idl.Upload) -> Update:
        data, sections, layout = peer.assembly.take(), upload.blob.sections, self._shard().weights.layout
        self._stopwatch.record("upload", time.monotonic() - peer.blob_began)
        layout = layout.narrowed(ids := rows.unpack(layout, upload.rows))
        if all(section.codec == idl.Codec.RAW for section in sections):
            small = len(data) <= INLINE_PASS_BYTES
        else:
            lazy, sizes = (
                QUANTISED if upload.round is not None else (),
                {s.tensor: layout.at(s.tensor).nbytes for s in sections},
            )
            small = sum(sizes.values()) <= _INLINE_CODEC_BYTES
            # A small blob may decode to the whole model.
            peer.reserve(sum(sizes[p] for p in {s.tensor for s in sections if s.codec not in lazy or s.by_rows}))

        def decode() -> Update:
            with self._stopwatch.measure("decode"):
                if upload.round is None:
                    return Update.checked(upload, blobs.decode(layout, sections, data), layout, ids)
                arrays, quantised = blobs.decode_lazily(layout, sections, data)
                update = Update.checked(upload, arrays, layout, ids)
                return dataclasses.replace(update, quantised=quantised, sparse=blobs.sent_by_rows(sections))

        update = _pool.run(decode, inline=small)
        update.encoded = [Encoded(sections, data, ids)] if self._keeps_bytes else []
        return update

    def send(self, peer: Peer, request: idl.Download) -> idl.Weights:
        layout = self._shard().weights.layout
        peer.reserve(
            _size(layout, request, rows.unpack(layout, request.rows))
        )  # a slow reader keeps this version alive
        return self.deliver(peer, self.encode(request))

    def deliver(self, peer: Peer, reply: Reply) -> idl.Weights:
        blob, peer.outgoing = blobs.pack(reply.sections, reply=True)
        mark = self._stopwatch.start()
        peer.after_last_piece = lambda: self._stopwatch.stop("download", mark)
        return idl.Weights(version=reply.version.message(), blob=blob)

    def encode(self, request: idl.Download, at_that_version: Callable[[], None] | None = None) -> Reply:
        """Encodes the newest version. `at_that_version` is called before any later one can be made."""
        layout = self._shard().weights.layout
        ids = rows.unpack(layout, request.rows)
        if request.codec == idl.Codec.RAW:
            weights = self._newest(request, ids, at_that_version)
            with self._stopwatch.measure("encode"):
                return Reply(weights.version, downloads.raw_sections(weights, request))
        lock, encoder = self._encoder(request)

        def sections() -> list[blobs.Encoded]:
            if not ids:
                return encoder.sections(weights, request)
            # Rows differ from call to call, so they are not kept.
            exact = idl.Codec.LOSSLESS if request.codec in LOSSY else request.codec
            others = idl.Download(tensors=[p for p in downloads.wanted(weights, request) if p not in ids])
            own = [blobs.encode(p, weights.arrays[p], blobs.codec_for(weights.layout[p], exact)) for p in ids]
            return [*own, *encoder.sections(weights, others)]

        with lock, self._stopwatch.measure("encode"):
            weights = self._newest(request, ids, at_that_version)
            return Reply(
                weights.version, _pool.run(sections, inline=_size(layout, request, ids) <= _INLINE_CODEC_BYTES)
            )

    def _encoder(self, request: idl.Download) -> tuple[Semaphore, downloads.DenseEncoder | downloads.SharedView]:
        """Gives INT4 and INT2 one view, so that a job can change between them."""
        key = (idl.Codec.INT4, bool(request.dithered)) if request.codec in LOW_BIT else (request.codec, False)
        if key not in self._encoders:
            self._encoders[key] = Semaphore(), downloads.encoder_for(key[0], dithered=key[1])
        return self._encoders[key]

    def _newest(self, request: idl.Download, ids: Rows, at_that_version: Callable[[], None] | None) -> PublishedWeights:
        weights = self._shard().weights
        if not weights.layout.tables and at_that_version is None:
            return weights
        with self._writer:
            weights = self._shard().weights
            if at_that_version is not None:
                at_that_version()
            small = not weights.layout.tables or _size(weights.layout, request, ids) <= INLINE_PASS_BYTES
            return _pool.run(lambda: weights.with_table_copies(downloads.wanted(weights, request), ids), inline=small)


def _size(layout: Layout, request: idl.Download, ids: Rows) -> int:
    if request.tensors is None:
        return layout.nbytes
    return sum(
        layout[p].nbytes // max(1, layout[p].shape[0]) * len(ids[p]) if p in ids else layout[p].nbytes
        for p in request.tensors
    )
