"""Decodes uploads and encodes downloads, off the hub unless they are small."""

import os
import time

from gevent.lock import Semaphore

import idl
from psserver.layout import Layout
from psserver.limits import MIB
from psserver.server import downloads
from psserver.server.peer import Peer
from psserver.server.pools import Pool
from psserver.stopwatch import Stopwatch
from psserver.store.store import Store
from psserver.store.update import Update
from psserver.wire import blobs
from psserver.wire.codecs import CODECS

INLINE_PASS_BYTES = 8 * MIB  # a plain pass over this much takes a few milliseconds
_INLINE_CODEC_BYTES = MIB // 4


class Transfers:
    def __init__(self, store: Store, stopwatch: Stopwatch) -> None:
        self._store, self._stopwatch = store, stopwatch
        self._pool = Pool(min(8, os.cpu_count() or 1))
        self._encoders = {codec: (Semaphore(), downloads.encoder_for(codec)) for codec in CODECS}

    def receive(self, peer: Peer, upload: idl.Upload, layout: Layout) -> Update:
        data, sections = peer.assembly.take(), upload.blob.sections
        self._stopwatch.record("upload", time.monotonic() - peer.blob_began)
        if all(section.codec == idl.Codec.RAW for section in sections):
            small = len(data) <= INLINE_PASS_BYTES
        else:
            small = layout.nbytes <= _INLINE_CODEC_BYTES
            peer.reserve(layout.nbytes)  # a small blob may decode to the whole model

        def decode() -> Update:
            with self._stopwatch.measure("decode"):
                return Update.checked(upload, blobs.decode(layout, sections, data), layout)

        return self._pool.run(decode, inline=small)

    def send(self, peer: Peer, request: idl.Download) -> idl.Weights:
        size = self._store.weights.layout.nbytes
        peer.reserve(size)  # a slow reader keeps this version alive
        if request.codec == idl.Codec.RAW:
            weights = self._store.weights
            with self._stopwatch.measure("encode"):
                sections = downloads.raw_sections(weights, request)
        else:
            turn, encoder = self._encoders[request.codec]
            with turn, self._stopwatch.measure("encode"):
                weights = self._store.weights
                sections = self._pool.run(
                    lambda: encoder.sections(weights, request), inline=size <= _INLINE_CODEC_BYTES
                )
        blob, peer.outgoing = blobs.pack(sections, reply=True)
        mark = self._stopwatch.start()
        peer.after_last_piece = lambda: self._stopwatch.stop("download", mark)
        return idl.Weights(version=weights.version.message(), blob=blob)
