import pytest

import idl
from psserver.observe.diagnosis import diagnose
from psserver.phases import PARTS, step_parts


def workers(*steps):
    zero = dict.fromkeys(PARTS, 0.0)
    return [{"name": f"w{index}", "state": "active", "step": zero | step} for index, step in enumerate(steps)]


FAST = {"compute": 0.1, "network": 0.005}


@pytest.mark.parametrize(
    ("steps", "service", "expected"),
    [
        ([], 0, (None, None, None)),
        ([FAST, FAST, {"compute": 0.15}], 0, ("compute", None, None)),
        ([FAST, FAST, {"compute": 0.5}], 0, ("compute", "w2", "compute")),
        ([FAST, {"compute": 0.1, "data": 0.4}], 0, ("compute", "w1", "data")),
        ([FAST, {"compute": 0.1, "network": 0.4}], 0.001, ("network", "w1", "network")),
        ([{"compute": 0.1, "network": 0.4}] * 2, 0.01, ("network", None, None)),
        ([{"compute": 0.1, "network": 0.4}] * 8, 0.06, ("ps", None, None)),
        ([{"compute": 0.1, "codec": 0.1}], 0, ("codec", None, None)),
        ([{"compute": 0.1, "idle": 0.4}, {"compute": 0.5}], 0, ("workers", "w1", "compute")),
    ],
)
def test_diagnosis_names_the_bottleneck_the_straggler_and_its_cause(steps, service, expected):
    assert diagnose(workers(*steps), service)[:3] == expected


def test_worker_that_is_gone_is_no_straggler_while_others_train():
    team = workers(FAST, FAST, {"compute": 5})
    team[2]["state"] = "lost"
    assert diagnose(team, 0).straggler is None


def test_parts_of_a_step_add_up_to_it_and_leave_out_what_was_hidden():
    def timing(total, hidden=0, count=10):
        return idl.Timing(count=count, total=total, hidden=hidden)

    now = {"compute": timing(3, count=20), "wait": timing(1), "upload": timing(5, 4), "download": timing(1)}
    parts = step_parts(now, {"compute": timing(1)})
    assert parts == pytest.approx({"data": 0, "compute": 0.2, "network": 0.1, "codec": 0, "idle": 0})
