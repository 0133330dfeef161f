"""Who may reach a server: the check for a token, its certificate, and its room for connections."""

import argparse
import contextlib
import ipaddress
import resource
import ssl
from pathlib import Path

import gevent.ssl

from psserver import limits
from psserver.errors import InputError, first_line


def check_exposure(host: str, token: str | None, *, insecure: bool, harm: str = "change the weights") -> None:
    if token is None and not insecure and not ipaddress.ip_address(host).is_loopback:
        raise InputError(
            f"listening on {host} without a token would let anyone {harm}; make one with "
            "`(umask 077; python3 -c 'import secrets; print(secrets.token_hex())' > token)` "
            "and give every node --token-file token, or else pass --insecure"
        )


def tls(args: argparse.Namespace, authority: str | None) -> ssl.SSLContext | None:
    if args.tls_cert is None:
        if args.tls_key or authority:
            raise InputError("TLS is asked for (--tls-key or tls_ca), so the ps needs --tls-cert")
        return None
    context = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # with the standard one, a silent peer stops the hub
    try:
        context.load_cert_chain(args.tls_cert, args.tls_key, password="")
    except OSError as error:
        raise InputError(f"cannot load the certificate {args.tls_cert} and its key: {first_line(error)}") from None
    gevent.spawn(_keep_renewing, context, args.tls_cert, args.tls_key)
    return context


def _keep_renewing(context: ssl.SSLContext, certificate: str, key: str | None) -> None:
    """New connections get a certificate that has replaced the file, once it and its key fit each other."""
    loaded = None
    while True:
        with contextlib.suppress(OSError):
            if (changed := [Path(name).stat().st_mtime_ns for name in (certificate, key or certificate)]) != loaded:
                for each in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), context):  # a failure would spoil the one in use
                    each.load_cert_chain(certificate, key, password="")
                loaded = changed
        gevent.sleep(limits.PARK_SECONDS)


def allow_descriptors(connections: int) -> None:
    count = 2 * connections + limits.HTTP_CONNECTIONS + 256
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
