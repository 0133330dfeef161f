import json

import numpy as np
import pytest

from psserver import Client
from psserver.cli.bench import report_text
from tests.daemons import run


@pytest.mark.slow
def test_bench_measures_link_and_codecs_and_leaves_the_job_alone(ps):
    with Client(ps.address) as client:
        client.initialize({"w": np.ones(3)})
        report = json.loads(run("psctl", "bench", "--cluster-spec", ps.address, "--json").stdout)
        assert client.download().version.step == 0
    assert (report["echo"][0]["bytes"], report["echo"][-1]["bytes"]) == (64, 100 << 20)
    for way in ("gradients", "weights"):
        ratio = {cost["codec"]: cost[way]["ratio"] for cost in report["codecs"]}
        assert 1 == ratio["raw"] < ratio["lossless"] < ratio["bf16"] < ratio["int8"] < 50 < ratio["topk"]
    assert report_text(report).endswith(f"--codec {report['fastest_codec']}")
