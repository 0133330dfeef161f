import numpy as np
import pytest

import idl
from psserver.optim.carry import Rule, rule_of


def rule_of_step(step, start):
    return rule_of(start, once := step(start), step(once))


@pytest.mark.parametrize("seed", range(10))
def test_power_iteration_is_neither_summed_nor_averaged(seed):
    draws = np.random.default_rng(seed)
    kernel = np.float32(np.eye(4) + 0.1 * draws.normal(size=(4, 4)))

    def step(vector):
        return (moved := vector @ kernel.T @ kernel) / np.linalg.norm(moved)

    assert rule_of_step(step, step(np.float32(draws.normal(size=4)))) == Rule(idl.Rule.LATEST)


def test_sum_and_average_that_begin_at_a_length_of_one_keep_their_rules():
    start, seen = np.float32([0.6, 0.8]), np.float32([2, 1])
    assert rule_of_step(lambda total: total + seen, start) == Rule(idl.Rule.SUM)
    assert rule_of_step(lambda mean: 0.9 * mean + 0.1 * seen, start) == pytest.approx((idl.Rule.BLEND, 0.1), abs=1e-5)
