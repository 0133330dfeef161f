"""The HTTP port, over TLS and with a token, as other projects' clients use it."""

import json
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import keras
import numpy as np
import pytest
import trustme

from psserver import Client
from psserver.config.addresses import free_address
from tests.daemons import run, until
from tests.engines import jobs
from tests.psserver.server.test_serving import TOKEN, serve

pytestmark = pytest.mark.engines

PYTHON = Path(__file__).parents[2] / "build" / "clients" / "bin" / "python"
SCRAPING = """
scrape_configs:
  - job_name: psserver
    scrape_interval: 200ms
    scheme: https
    tls_config: {{ca_file: ca.pem}}
    authorization: {{credentials: {token}}}
    static_configs: [{{targets: ["127.0.0.1:{port}"]}}]
"""


def test_triton_kserve_curl_and_prometheus_are_answered_by_a_training_job_and_by_serve(daemons, tmp_path, monkeypatch):
    authority, x = trustme.CA(), np.random.default_rng(0).uniform(0, 16, (3, 8, 8, 1)).astype("f4")
    authority.cert_pem.write_to_path(trusted := str(tmp_path / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "ps.pem")
    monkeypatch.setenv("PSSERVER_TOKEN", TOKEN)
    np.save(tmp_path / "x.npy", x)
    ps = daemons.ps("--epochs=9999", "--http-port=0", "--tls-cert=ps.pem", "--checkpoint-every=0.2").expect(
        "listening on"
    )
    port, prometheus = re.search(r"the page is at \S+:(\d+)/", ps.output)[1], free_address()
    (tmp_path / "scraping.yml").write_text(SCRAPING.format(token=TOKEN, port=port))
    flags = f"--config.file={tmp_path}/scraping.yml", f"--storage.tsdb.path={tmp_path}/db"

    def scraped():
        try:
            with urllib.request.urlopen(
                f"http://{prometheus}/api/v1/query?query=psserver_samples_applied_total"
            ) as reply:
                return [int(each["value"][1]) for each in json.load(reply)["data"]["result"]]
        except OSError:
            return None

    with (
        Client(ps.address, tls_ca=trusted) as client,
        jobs.service("prometheus", *flags, f"--web.listen-address={prometheus}"),
    ):
        worker = daemons.worker(ps, 0, "--tls-ca=ca.pem")
        until(lambda: client.get_global_status().samples_applied)
        worker.signal(signal.SIGTERM)  # so that the weights hold still
        worker.wait()
        until(lambda: scraped() == [client.get_global_status().samples_applied])
        until(lambda: (status := client.get_global_status()).checkpoint == status.version)
    server = serve(daemons, ps.out, "--tls-cert=ps.pem")
    assert run("psctl", "export", ps.out, "-o", tmp_path / "m.keras").returncode == 0
    expected = keras.saving.load_model(tmp_path / "m.keras").predict_on_batch(x)
    for address in (f"127.0.0.1:{port}", f"127.0.0.1:{server.port}"):
        asking = [PYTHON, "-P", Path(__file__).with_name("clients.py"), address, trusted, TOKEN, tmp_path / "x.npy"]
        curl = ["curl", "-sS", "--cacert", trusted, "-u", f":{TOKEN}", "-d", json.dumps({"instances": x.tolist()})]
        by_curl = json.loads(subprocess.check_output([*curl, f"https://{address}/v1/models/model:predict"]))
        for outputs in (*json.loads(subprocess.check_output(asking)), by_curl["predictions"]):
            np.testing.assert_allclose(outputs, expected, atol=1e-4)
