import numpy as np
import pytest
import torch

import pairfold
import pairfold.torch
from pairfold.numpy import Vi, Vj


def test_it_shows_the_formula_the_plan_and_the_code(rng):
    x, y, b = rng.random((30, 20)), rng.random((50, 20)), rng.random(50)
    K = (-(Vi(x) / 2).sqdist(Vj(y))).exp()
    explanation = pairfold.explain(lambda: [K @ b, K @ b])
    (kernel,) = explanation
    assert kernel.formula.startswith("sum over j of ") and "v0_i" in kernel.formula and "v1_j" in kernel.formula
    assert "30 rows by 50 columns" in kernel.plan and "once for each row: v0_i / " in kernel.plan
    assert "a loop over features" in kernel.plan and "1,500 pairs" in kernel.plan
    assert "define void @sweep_rows" in kernel.llvm
    code = str(explanation).partition("code of the pair loop\n")[2]
    assert len(code.splitlines()) > 20 and code in kernel.assembly


def test_it_runs_a_pending_reduction_and_reports_pruning(rng):
    x = rng.random((40, 2))
    pending = Vi(x).sqdist(Vj(0, 2)).argKmin(3, 1)
    assert [pairfold.explain(pending, x, prune=prune)[0].is_pruned for prune in (False, True)] == [False, True]


def test_it_lists_the_passes_of_a_gradient():
    x, y = (torch.rand(9, 3, requires_grad=True) for _ in range(2))
    d = pairfold.torch.Vi(x).sqdist(pairfold.torch.Vj(y))
    passes = pairfold.explain(lambda: d.logsumexp(1).sum().backward())
    assert [x.formula.split(" of ")[0] for x in passes] == ["logsumexp over j", "sum over j", "sum over i"]


@pytest.mark.parametrize("argument", [np.ones(3), Vi(np.ones((3, 1)))])
def test_it_refuses_what_it_cannot_run(argument):
    with pytest.raises(TypeError, match="call=False"):
        pairfold.explain(argument)
