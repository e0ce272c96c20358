"""Point 6: any model."""

import pytest

from tests.tiny import FAMILIES

from .harness.case import Case
from .harness.methods import METHODS
from .harness.runs import assert_matches_oracle

CASES = [Case(family=family, lora=lora) for family in FAMILIES for lora in (False, True)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_plain_loop_matches_the_stock_trainer_on_each_family(case):
    assert_matches_oracle(case)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("setting", [*METHODS, "vaccine.example"])
def test_a_method_matches_its_oracle_on_each_family(setting, case):
    assert_matches_oracle(case.but(plugins=(setting,)))
