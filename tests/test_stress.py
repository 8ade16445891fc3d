"""The checks of maint/stress can fail."""

import pytest
import torch

from maint.stress.calls import Draw, fixed_training_seed
from maint.stress.families import FAMILIES
from maint.stress.guards import are_intact, guarding


@pytest.mark.parametrize("step", [-1, 4])
def test_outputs_are_poisoned_and_a_store_beside_one_is_noticed(step):
    with guarding() as guards:
        out = torch.empty(4)
    assert out.isnan().all()
    assert are_intact(guards, "cpu")
    out.as_strided((1,), (1,), out.storage_offset() + step).zero_()
    assert not are_intact(guards, "cpu")


def test_a_call_that_went_around_the_guards_is_noticed():
    with guarding() as guards:
        torch.empty(4)
    with pytest.raises(AssertionError, match="no output was guarded"):
        are_intact(guards, "cuda")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_takes_its_own_result_and_not_anothers(name):
    family = FAMILIES[name]
    with fixed_training_seed():
        results = family.make_call(Draw(seed=1, m=5))()
        family.check(results, seed=1, m=5)
        with pytest.raises(AssertionError):
            family.check(results, seed=2, m=5)
