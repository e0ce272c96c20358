"""Point 1: each method matches a plain PyTorch loop."""

from itertools import combinations

import pytest
import torch

from .harness.case import Case
from .harness.methods import METHODS, VARIANTS, options
from .harness.runs import SIDE_ROWS, assert_matches_oracle, observed_noise, side_rows, trained


@pytest.mark.parametrize("case", [Case(), Case(lora=True, max_grad_norm=0)], ids=str)
def test_the_plain_loop_matches_the_stock_trainer(case):
    assert_matches_oracle(case)


@pytest.mark.parametrize("case", [Case(), Case(lora=True)], ids=str)
def test_the_cases_clip_every_step_and_have_a_short_window(case):
    run = trained(case)
    assert min(run.logged("grad_norm")) > case.max_grad_norm
    assert [len(window) for window in run.windows] == [4, 2, 4, 2]


@pytest.mark.parametrize("case", [Case(steps=12), Case(lora=True, max_grad_norm=0)], ids=str)
@pytest.mark.parametrize("setting", METHODS + VARIANTS)
def test_a_method_matches_its_oracle(setting, case):
    assert_matches_oracle(case.but(plugins=(setting,)))


def test_random_vaccine_adds_normal_noise_of_the_given_variance_at_every_site():
    noise = observed_noise(Case(("random_vaccine",), steps=12))
    assert len(noise) == 36 * 2  # micro-batches and layers
    values = torch.cat([tensor.flatten() for tensor in noise]) / options("random_vaccine")["variance"] ** 0.5
    moments = [float(values.pow(power).mean()) for power in (1, 2, 4)]
    assert moments == [pytest.approx(0, abs=0.03), pytest.approx(1, abs=0.04), pytest.approx(3, abs=0.3)]


def test_random_vaccine_draws_fresh_noise_for_each_step_micro_batch_site_and_row():
    rows = [row[0] for tensor in observed_noise(Case(("random_vaccine",))) for row in tensor]
    assert not any(torch.allclose(a, b, atol=1e-3) for a, b in combinations(rows, 2))


def test_lisa_alternates_between_passes_over_the_alignment_rows_and_the_users_batches():
    case = Case(("lisa",), steps=12)
    alignment = sorted(row["input_ids"] for row in side_rows(case))
    phases, drawn = "", []
    for window, users in zip(trained(case).windows, trained(case.stock).windows, strict=True):
        phases += "F" if _rows(window) == _rows(users) else "A"
        drawn += _rows(window) if phases[-1] == "A" else []
    assert phases == "AAFFFAAFFFAA"
    passes = [drawn[start : start + SIDE_ROWS] for start in range(0, len(drawn) - SIDE_ROWS + 1, SIDE_ROWS)]
    assert all(sorted(rows) == alignment for rows in passes)
    assert len({str(rows) for rows in passes}) > 1


def _rows(window):
    pairs = [pair for batch in window for pair in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    return [ids[mask.bool()].tolist() for ids, mask in pairs]
