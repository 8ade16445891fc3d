"""The checks of maint/stress.py can fail."""

import pytest
import torch

from maint.stress import FAMILIES, Case, Guarded


@pytest.mark.parametrize("step", [-1, 4])
def test_outputs_are_poisoned_and_a_store_beside_one_is_noticed(step):
    with Guarded() as guards:
        out = torch.empty(4)
    assert out.isnan().all()
    guards.check()
    out.as_strided((1,), (1,), out.storage_offset() + step).zero_()
    with pytest.raises(AssertionError, match="guard byte"):
        guards.check()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda each: f"{each.op}-{each.tokens}-{each.format}")
def test_a_case_takes_its_own_result_and_not_anothers(family):
    case = Case(family, seed=1, m=5)
    case.check(case.call("cpu")())
    with pytest.raises(AssertionError):
        case.check(Case(family, seed=2, m=5).call("cpu")())
