"""Point 6: any model."""

import pytest

from tests.tiny import FAMILIES

from .harness.case import Case
from .harness.methods import METHODS, TOGETHER, specification
from .harness.runs import assert_matches_oracle, build_trainer, refusal


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plain_loop_matches_the_stock_trainer_on_each_family(family):
    assert_matches_oracle(Case(family=family))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("setting", [*METHODS, "vaccine.example"])
def test_a_method_matches_its_oracle_on_each_family_or_refuses_it(setting, family, tmp_path):
    case = Case((setting,), family=family)
    if family in specification(setting).refused_families:
        assert "this model" in refusal(build_trainer(case, tmp_path))
    else:
        assert_matches_oracle(case)


@pytest.mark.parametrize("family", FAMILIES)
def test_all_methods_at_once_match_their_oracles_on_each_family_with_lora(family):
    assert_matches_oracle(Case(TOGETHER, family=family, lora=True))
