import pytest
import torch

from psserver.torch.bounds import Bounds
from psserver.torch.tensors import Tensors


def found(*edits):
    """Gives what is found of a loop that makes one of these edits after each step of an epoch."""
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := torch.nn.Linear(8, 8, bias=False)).parameters())
    bounds, weight = Bounds(Tensors(model, [optimizer])), model.weight.data
    weight[0] = 1  # the longest row, which no step moves
    for edit in edits:
        bounds.begin_epoch(is_shared=True)
        for _ in range(3):
            weight[1:] += 0.1 * torch.randn(7, 8)
            bounds.after_step(optimizer)
            edit(weight)
            bounds.after_batch()
    return bounds.record


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda weight: weight.clamp_(min=0), {"0 min": 0}),
        (lambda weight: weight.div_(weight.norm(dim=0)), {"0 columns equal": 1}),
        (lambda weight: weight.mul_(2 / weight.norm()), {"0 whole equal": 2}),
        (lambda weight: weight.clamp_(min=1e-3).div_(weight.sum(1, keepdim=True)), {"0 rows sum": 1}),
        (lambda weight: weight.copy_(weight.softmax(0)), {"0 columns sum": 1}),
        (lambda weight: weight.copy_(3 * torch.linalg.qr(weight).Q), {"0 orthogonal": 3}),
        (lambda weight: weight.abs_(), {}),
        (lambda weight: weight.mul_(0.99), {}),
        (lambda weight: weight.mul_(1 - 1e-6), {}),
        (lambda weight: weight[3].zero_(), {}),
    ],
    ids=[
        "clamp",
        "unit columns",
        "whole norm",
        "simplex",
        "softmax",
        "orthogonal",
        "abs",
        "decay",
        "slight decay",
        "padding row",
    ],
)
def test_projection_is_told_from_other_edits(edit, expected):
    assert found(edit) == pytest.approx(expected)


def test_bound_that_the_loop_lets_go_of_is_forgotten():
    assert found(lambda weight: weight.clamp_(min=0), lambda _: None) == {}
