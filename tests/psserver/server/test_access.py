import numpy as np
import pytest
import trustme

import idl
from psserver import Client, PredictClient, PSError
from psserver.config.addresses import free_address
from psserver.errors import InputError
from psserver.server.access import check_exposure
from tests.daemons import assert_one_line, run
from tests.sockets import Relay, call_frame, dial, framed, header, is_closed, parse

TOKEN = "correct horse battery"


@pytest.fixture
def guarded(daemons, tmp_path):
    (tmp_path / "token").write_text(TOKEN + "\n")
    return daemons.plain_store("--token-file", "token", "--stall-timeout", 1)


def test_token_guards_every_method(guarded):
    for service in ("Store", "Predict"):
        for method in set(getattr(idl, service).thrift_services) - {"challenge", "authenticate"}:
            with dial(guarded.address) as sock:
                sock.sendall(framed(header(f"{service}:{method}") + b"\0"))
                assert parse(sock, idl.Store.echo_result).failure.code == idl.ErrorCode.UNAUTHORIZED


def test_token_lets_in_but_is_never_sent_or_logged(guarded, tmp_path, monkeypatch):
    with Relay(guarded.address) as relay:
        with pytest.raises(PSError, match="needs a token"):
            Client(relay.address)
        with pytest.raises(PSError, match="did not accept the token"):
            PredictClient(relay.address, token="wrong horse")
        (tmp_path / "spec.yaml").write_text(f"ps: ['{relay.address}']\ntoken_file: token\n")
        with Client(tmp_path / "spec.yaml") as client:
            assert client.initialize({"w": np.zeros(1)})
        monkeypatch.setenv("PSSERVER_TOKEN", TOKEN)
        assert run("psctl", "status", "--cluster-spec", relay.address).returncode == 0
    assert TOKEN.encode() not in relay.seen + guarded.output.encode()


def test_peer_without_the_token_cannot_stay_or_skip_the_challenge(guarded):
    with dial(guarded.address) as sock:
        sock.sendall(call_frame("authenticate", proof=b""))
        assert parse(sock, idl.Store.authenticate_result).failure.code == idl.ErrorCode.UNAUTHORIZED
        assert is_closed(sock)


def test_listening_beyond_loopback_needs_a_token_or_insecure():
    with pytest.raises(InputError, match=r"token_hex.*--insecure"):
        check_exposure("0.0.0.0", None, insecure=False)
    for host, token, insecure in (("::1", None, False), ("0.0.0.0", TOKEN, False), ("0.0.0.0", None, True)):
        check_exposure(host, token, insecure=insecure)


def test_ps_binds_only_its_address_unless_told_otherwise(daemons):
    for flags, there, elsewhere in (
        ((), "127.0.0.1", "127.0.0.2"),
        (("--bind", "127.0.0.2"), "127.0.0.2", "127.0.0.1"),
    ):
        port = daemons.plain_store(*flags).address.split(":")[1]
        Client(f"{there}:{port}").close()
        with pytest.raises(PSError, match="refused"):
            Client(f"{elsewhere}:{port}", timeout=0)


def test_tls_checks_the_host_name_and_a_silent_peer_stops_nobody(daemons, tmp_path):
    authority, stranger = trustme.CA(), trustme.CA()
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "ps.pem")
    for name, issuer in (("ca.pem", authority), ("other.pem", stranger)):
        issuer.cert_pem.write_to_path(tmp_path / name)
    ps = daemons.plain_store("--tls-cert", "ps.pem")
    named, ca = ps.address.replace("127.0.0.1", "localhost"), str(tmp_path / "ca.pem")
    values = np.arange(5_000_000, dtype="f4")
    with dial(ps.address), Client(named, prefetch="timed", tls_ca=ca) as client:
        client.initialize({"w": 0 * values})
        client.download()
        np.testing.assert_array_equal(client.exchange({"w": values})["w"], -values)
    with pytest.raises(PSError, match="mismatch"):
        Client(ps.address, tls_ca=ca)
    with pytest.raises(PSError, match="not trusted"):
        Client(named, tls_ca=str(tmp_path / "other.pem"))
    with pytest.raises(PSError, match="TLS"):
        Client(named, timeout=0)
    with pytest.raises(PSError, match="TLS"):
        Client(daemons.plain_store().address, timeout=0, tls_ca=ca)
    assert "Traceback" not in ps.output


def test_unusable_secrets_are_named(tmp_path):
    (tmp_path / "empty").touch()
    start = ("ps-daemon", "--cluster-spec", free_address(), "--model", "none")
    assert_one_line(run(*start, "--token-file", "empty", cwd=tmp_path), 2, "0 characters")
    assert_one_line(run(*start, "--tls-cert", "empty", cwd=tmp_path), 2, "cannot load the certificate")
