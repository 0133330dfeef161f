"""The Store service's calls that concern only their own connection: token, protocol, pieces and echo."""

import hmac
import secrets

import idl
from psserver.config import security
from psserver.errors import PSError
from psserver.server.rpc.peer import Peer
from psserver.tensors import spill
from psserver.wire.protocol import check


class ConnectionCalls:
    def __init__(self, token: str | None) -> None:
        self._token = token

    def challenge(self, peer: Peer) -> bytes:
        peer.challenge = b"" if self._token is None else secrets.token_bytes(32)
        return peer.challenge

    def authenticate(self, peer: Peer, proof: memoryview) -> None:
        challenge, peer.challenge = peer.challenge, b""
        if self._token is not None and not (
            challenge and hmac.compare_digest(bytes(proof), security.proof(self._token, challenge))
        ):
            raise PSError("the ps did not accept the token; every node needs the same one", idl.ErrorCode.UNAUTHORIZED)
        peer.trusted = True

    def check_protocol(self, peer: Peer, protocol: int) -> None:
        check(caller=protocol)

    def echo(self, peer: Peer, payload: memoryview | None) -> bytes | memoryview:
        return b"" if payload is None else payload

    def stage(self, peer: Peer, piece: idl.Piece) -> None:
        """Reading the call has put the piece in its place."""

    def fetch(self, peer: Peer) -> idl.Piece:
        if not peer.outgoing:
            raise PSError("there is no piece left to fetch")
        spill.release(peer.outgoing[0].chunks[0])
        return peer.outgoing.popleft()
