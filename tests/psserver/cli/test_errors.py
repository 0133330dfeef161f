import os

import pytest

from psserver.config.addresses import free_address
from tests.daemons import assert_one_line, run


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("ps-daemon --cluster-spec bad.json", 2, "bad.json: ps 0: node1 has no port"),
        ("worker-daemon --cluster-spec absent.json", 2, "absent.json: no such file"),
        ("ps-daemon --cluster-spec ADDRESS --index 1", 2, "lists 1 ps"),
        ("ps-daemon --cluster-spec ADDRESS --data absent", 2, "no data at"),
        ("ps-daemon --cluster-spec ADDRESS --model resnet", 2, "no model 'resnet'"),
        ("ps-daemon --cluster-spec ADDRESS --out bad.json", 2, "cannot use"),
        ("worker-daemon --cluster-spec ADDRESS --data absent", 2, "no data at"),
        ("psctl run --data absent", 2, "no data at"),
        ("psctl run --data tape://bucket/job", 2, "knows no store called tape"),
        ("psctl run --out hdfs://127.0.0.1:1/job", 2, "cannot reach hdfs://127.0.0.1:1/job"),
        ("psctl run --worker-gpus 1", 2, "--worker-gpus needs --engine ray or slurm"),
        ("psctl export absent", 2, "cannot read absent"),
        ("psctl export bad.json", 2, "not a whole checkpoint"),
        ("psctl report .", 2, "has no summary.json"),
        ("ps-daemon", 2, "--cluster-spec is required"),
        ("psctl run --workers 0", 2, "'0' is not a whole number of 1 or more"),
        ("psctl run --model none", 2, "nothing to train"),
        ("psctl status --cluster-spec ADDRESS --timeout 0", 1, "cannot reach ps 0"),
        ("psctl predict --cluster-spec ADDRESS absent.npy", 2, "absent.npy"),
        ("psctl", 2, "COMMAND"),
    ],
)
def test_failure_is_one_line_and_leaves_nothing(tmp_path, arguments, status, cause):
    (tmp_path / "bad.json").write_text('{"ps": ["node1"]}')
    assert_one_line(run(*arguments.replace("ADDRESS", str(free_address())).split(), cwd=tmp_path), status, cause)
    assert [path.name for path in tmp_path.iterdir()] == ["bad.json"]


def test_store_without_its_driver_names_the_package(tmp_path):
    (tmp_path / "gcsfs.py").write_text("raise ImportError")  # an installed driver would call the real store
    result = run("psctl", "run", "--data=gs://bucket/job", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert_one_line(result, 2, "pip install gcsfs")
