import base64
import http.client
import re
import socket
import ssl

import numpy as np
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from psserver import Client
from tests.daemons import assert_one_line, run

NAME = '</td><script>alert(1)</script>"} 9\\'
TOKEN = "sixteen characters"


def port_of(ps):
    return int(re.search(r"the page is at \S+:(\d+)/", ps.output)[1])


def get(port, path, method="GET", tls=None, **headers):
    kind, options = (http.client.HTTPSConnection, {"context": tls}) if tls else (http.client.HTTPConnection, {})
    connection = kind("127.0.0.1", port, **options)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        result = response.status, response.read().decode()
    connection.close()
    return result


def test_page_and_metrics_show_a_hostile_name_as_text(daemons):
    ps = daemons.plain_store("--http-port", 0)
    assert "No worker has joined yet" in get(port_of(ps), "/")[1]
    for _ in range(2):  # as a restarted worker does, under the same name
        with Client(ps.address, name=NAME) as client:
            client.initialize({"w": np.zeros(3)})
            client.upload({"w": np.ones(3)}, samples=7)
    page = get(port_of(ps), "/")[1]
    assert (page.count("<script>"), page.count("&lt;script&gt;alert(1)")) == (1, 1)
    samples = [s for family in text_string_to_metric_families(get(port_of(ps), "/metrics")[1]) for s in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert len(values) == len(samples)
    assert values["psserver_worker_samples_applied_total", NAME] == values["psserver_samples_applied_total",] == 14
    assert [get(port_of(ps), *call)[0] for call in (["/absent"], ["/", "POST"], ["/", "HEAD"])] == [404, 405, 200]


def test_port_follows_the_token_tls_and_address_of_the_ps(daemons, tmp_path, monkeypatch):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "ps.pem")
    authority.configure_trust(trust)
    monkeypatch.setenv("PSSERVER_TOKEN", TOKEN)
    ps = daemons.plain_store("--http-port", 0, "--tls-cert", tmp_path / "ps.pem")
    port, basic = port_of(ps), base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
    with socket.create_connection(("127.0.0.1", port)):  # a silent peer holds up nobody
        for path in ("/", "/metrics"):
            for given, status in (
                (f"Bearer {TOKEN}", 200),
                (f"Basic {basic}", 200),
                ("", 401),
                ("Bearer é", 401),
                ("Basic x", 401),
            ):
                assert get(port, path, tls=trust, Authorization=given)[0] == status
    with pytest.raises((OSError, http.client.HTTPException)):
        get(port, "/")
    assert get(port, "/healthz", tls=trust) == (200, "ok\n")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))
    assert TOKEN not in ps.output and "Traceback" not in ps.output
    busy = run("ps-daemon", "--cluster-spec", ps.address, "--model", "none", "--http-port", port)
    assert_one_line(busy, 1, "already in use")


def test_counters_do_not_fall_when_a_ps_returns_to_its_checkpoint(daemons):
    def applied(ps):
        return float(re.search(r"(?m)^psserver_samples_applied_total (\S+)", get(port_of(ps), "/metrics")[1])[1])

    ps = daemons.plain_store("--http-port", 0)
    with Client(ps.address) as client:
        for expected in (7, 14):
            client.initialize({"w": np.zeros(3)})
            client.upload({"w": np.ones(3)}, samples=7)
            assert applied(ps) == expected
            ps.kill()
            ps = daemons.again(ps).expect("listening on")
            assert applied(ps) == expected
