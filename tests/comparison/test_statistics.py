import numpy as np
import pytest
from scipy import stats

from hfplugins.evaluation.paired import measure_change, outcomes

TEMPLATES = np.repeat(range(50), 3).tolist()


def outcome(before, after, templates=None, tolerance=0.05, others=0):
    change = measure_change(before, after, templates or list(range(len(before))))
    quiet = measure_change([1] * 50, [1] * 50, range(50))
    return outcomes([change, *[quiet] * others], tolerance)[0][0]


def test_independent_prompts_get_mcnemars_exact_test_and_bonett_and_prices_interval():
    change = measure_change([1] * 70 + [0] * 30, [0] * 12 + [1] * 61 + [0] * 27, range(100))
    assert change.p_loss == pytest.approx(stats.binomtest(12, 15, alternative="greater").pvalue)
    lost, gained = 13 / 102, 4 / 102
    margin = 1.96 * np.sqrt((lost + gained - (lost - gained) ** 2) / 102)
    assert change.mean == -0.09 and change.interval == pytest.approx(
        gained - lost + np.array([-margin, margin]), abs=2e-3
    )


def test_a_loss_in_a_few_templates_is_not_counted_once_for_each_prompt():
    before, after = [1] * 150, [0] * 12 + [1] * 138
    assert outcome(before, after) == "worse" and outcome(before, after, TEMPLATES) != "worse"


def test_more_checks_need_more_evidence():
    before, after = [1] * 60, [0] * 6 + [1] * 54
    assert (outcome(before, after), outcome(before, after, others=7)) == ("worse", "too few to tell")


def test_a_certain_loss_within_the_tolerance_is_no_worse():
    before, after = [1] * 2000, [0] * 100 + [1] * 1900
    assert (outcome(before, after), outcome(before, after, tolerance=0.04)) == ("no worse", "worse")
    assert outcome(after, before, tolerance=0.04) == "better"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([1] * 9 + [0] * 141,) * 2,
        ([1] * 10,) * 2,
        ([1], [0]),
        ([1] * 60 + [0] * 1940, [0] * 2000),  # all of a little is lost, which is less than the tolerance
    ],
)
def test_too_little_is_never_called_no_worse(before, after):
    assert outcome(before, after) == "too few to tell"


def simulated(rng, loss, churn):
    """Templates differ in how hard they are and in how much they lose."""
    before = rng.random(150) < np.repeat(rng.beta(1.4, 0.6, 50), 3)

    def flips(chance):
        return rng.random(150) < np.repeat(rng.beta(4 * chance, 4 * (1 - chance), 50), 3)

    after = np.where(before, ~flips((loss + churn) / 0.7), flips(churn / 0.3))
    return measure_change(before.astype(float).tolist(), after.astype(float).tolist(), TEMPLATES)


def test_chance_alone_rarely_raises_an_alarm_and_a_loss_of_15_points_does():
    rng = np.random.default_rng(0)
    quiet = [simulated(rng, 0, 0.05) for _ in range(120)]
    alarms = sum(any(each == "worse" for each, _ in outcomes(quiet[n : n + 6], 0.05)) for n in range(0, 120, 6))
    seen = sum(outcomes([simulated(rng, 0.15, 0.01), *quiet[:5]], 0.05)[0][0] == "worse" for _ in range(60))
    assert alarms <= 1 and seen >= 54
    assert sum(change.interval[0] <= 0 <= change.interval[1] for change in quiet) >= 110
