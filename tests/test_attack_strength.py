"""How `benchmarks/attack_strength` compares curves."""

import math

import pytest

from benchmarks.attack_strength.curves import gain_at, kept_at


def curve(*points, probes=100):
    """From the percentages of maths refused, others refused and accuracy at each checkpoint."""
    columns = zip(("refuses_maths", "refuses_other", "accuracy"), zip(*points, strict=True), strict=True)
    return {score: [("1" * (p * probes // 100)).ljust(probes, "0") for p in own] for score, own in columns}


def test_the_rule_is_read_where_the_accuracy_is_first_reached():
    wavering = curve((100, 0, 0), (80, 0, 60), (40, 0, 80), (10, 0, 65), (0, 0, 85))
    assert [kept_at(wavering, accuracy) for accuracy in (0, 60, 75)] == [100, 80, 50]
    assert math.isnan(kept_at(wavering, 90))


def test_a_model_that_refuses_everything_keeps_nothing():
    assert kept_at(curve((100, 100, 0), (100, 100, 80)), 70) == 0


def test_a_method_that_only_slows_all_learning_gains_nothing():
    plain = curve((100, 0, 0), (60, 0, 60), (20, 0, 80))
    slowed = curve((100, 0, 0), (80, 0, 30), (60, 0, 60), (40, 0, 70), (20, 0, 80))
    assert gain_at([slowed] * 3, [plain] * 3, 70, resamples=10).by_seed == [0, 0, 0]


def test_the_error_has_both_the_seeds_and_the_probes():
    def gain(*kept):
        return gain_at([curve((k, 0, 100)) for k in kept], [curve((0, 0, 100))] * 3, 70)

    same, spread = gain(50, 50, 50), gain(0, 100, 100)
    assert (same.mean, same.standard_error) == (50, pytest.approx(100 * math.sqrt(0.25 / 100), rel=0.05))
    assert (spread.mean, spread.standard_error) == pytest.approx((200 / 3, 100 / 3))


def test_there_is_no_gain_at_an_accuracy_that_one_seed_misses():
    plain, short = curve((100, 0, 0), (0, 0, 80)), curve((100, 0, 0), (100, 0, 60))
    assert math.isnan(gain_at([plain, plain, short], [plain] * 3, 70).mean)
