import json

import pytest

from psserver.config import environment
from psserver.errors import InputError

CLUSTER = {"chief": ["c:1"], "worker": ["w0:1", "w1:1"], "ps": ["p0:2222", "p1:2222"]}


def tf_config(role, index, cluster=CLUSTER):
    return {
        "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}, "environment": "cloud"})
    }


@pytest.mark.parametrize(
    ("variables", "part"),
    [
        (tf_config("ps", 1), ("ps", 1)),
        (tf_config("chief", 0), ("worker", 0)),
        (tf_config("worker", "1"), ("worker", 2)),
        (tf_config("evaluator", 0), ("evaluator", 0)),
        ({"TF_CLUSTER_DEF": json.dumps(CLUSTER), "TF_ROLE": "PS", "TF_INDEX": "1"}, ("ps", 1)),
    ],
)
def test_task_takes_its_part_from_the_environment(variables, part):
    task = environment.assignment(variables)
    assert (task.role, task.index) == part
    assert (list(map(str, task.spec.ps)), len(task.spec.workers)) == (CLUSTER["ps"], 3)


def test_empty_variable_describes_nothing():
    assert environment.assignment({"TF_CONFIG": "{}"}) is None


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"TF_CONFIG": "{'cluster'"}, "not JSON"),
        ({"TF_CONFIG": "[1]"}, "must be a mapping"),
        (tf_config("worker", 0, {"worker": ["w:1"]}), "has no ps"),
        (tf_config("worker", 2), "no such worker"),
        (tf_config("worker", -1), "the index is -1"),
        (tf_config("driver", 0), "the role is 'driver'"),
        (tf_config("ps", 0, {"ps": ["node"]}), "node has no port"),
    ],
)
def test_broken_description_names_the_variable_and_the_cause(variables, cause):
    with pytest.raises(InputError, match=rf"\$TF_CONFIG.*{cause}"):
        environment.assignment(variables)


def test_second_ps_among_dynamic_workers_is_refused():
    config = {"sparseCluster": {"worker": {}, "ps": ["ps-1:2222"]}, "task": {"type": "ps", "index": 1}}
    with pytest.raises(InputError, match="one ps and workers alone"):
        environment.assignment({"TF_CONFIG": json.dumps(config)})
