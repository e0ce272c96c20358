"""Point 6: any model."""

import pytest

from tests.tiny import FAMILIES

from .harness.case import Case
from .harness.methods import METHODS, group_cases, method_spec
from .harness.runs import assert_matches_oracle, build_trainer, refusal

REFUSED = [Case((method,), family=family) for method in METHODS for family in method_spec(method).refused_families]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plain_loop_matches_the_stock_trainer_on_each_family(family):
    assert_matches_oracle(Case(family=family))


@pytest.mark.parametrize("case", [case for family in FAMILIES for case in group_cases(family=family)], ids=str)
def test_the_methods_match_their_oracles_on_each_family(case):
    assert_matches_oracle(case)


@pytest.mark.parametrize("case", REFUSED, ids=str)
def test_a_model_that_cannot_work_is_refused_before_step_one(case, tmp_path):
    assert "this model" in refusal(build_trainer(case, tmp_path))
