"""The shared token and TLS. The token itself never crosses the wire or reaches a log."""

import hmac
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from psserver import limits
from psserver.config.spec import ClusterSpec, read_at_most
from psserver.errors import InputError, first_line

TOKEN_VARIABLE = "PSSERVER_TOKEN"
_SHORTEST_TOKEN = 8


def find_token(spec: ClusterSpec) -> str | None:
    if spec.token_file is None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        return _checked(token, TOKEN_VARIABLE) if token else None
    try:
        return _checked(
            read_at_most(Path(spec.token_file), limits.TOKEN_BYTES).decode("utf-8-sig").strip(), spec.token_file
        )
    except UnicodeDecodeError:
        raise InputError(f"the token file {spec.token_file} is not UTF-8 text") from None
    except OSError as error:
        raise InputError(f"cannot read the token file {spec.token_file}: {first_line(error)}") from None


def _checked(token: str, source: str) -> str:
    if len(token) < _SHORTEST_TOKEN:
        raise InputError(f"the token in {source} has {len(token)} characters, expected {_SHORTEST_TOKEN} or more")
    return token


def proof(token: str, challenge: bytes) -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), challenge, "sha256")


@dataclass(frozen=True)
class Credentials:
    """What a client needs to be let in."""

    token: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None

    @classmethod
    def of(cls, spec: ClusterSpec, token: str | None = None, tls_ca: str | None = None) -> "Credentials":
        authority = tls_ca or spec.tls_ca
        try:
            tls = None if authority is None else ssl.create_default_context(cafile=authority)
        except OSError as error:
            raise InputError(f"cannot read the TLS authority {authority}: {first_line(error)}") from None
        return cls(token or find_token(spec), tls)
