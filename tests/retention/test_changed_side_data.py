"""A script that resumes with other side data than its checkpoint had."""

import pytest
import torch
from datasets import Dataset

from hfplugins import BoosterCallback, EWCCallback, UsageError
from tests import tiny
from tests.training import trained, trainer, weights

ROWS = tiny.chat_rows(6)
PLUGINS = {"fisher_dataset": lambda rows: EWCCallback(rows, strength=50), "harmful_dataset": BoosterCallback}


@pytest.mark.parametrize("name", PLUGINS)
def test_other_rows_are_refused_by_name_and_the_same_rows_resume_exactly(tmp_path, name):
    def build(rows):
        return trainer(tmp_path, PLUGINS[name](rows), save_strategy="steps", save_steps=2)

    whole, checkpoint = trained(build(ROWS)), str(tmp_path / "checkpoint-2")
    for rows in (ROWS[:-1], [*ROWS[:-1], *tiny.chat_rows(1, seed=5)]):
        with pytest.raises(UsageError, match=f"`{name}` has changed since the checkpoint"):
            build(rows).train(checkpoint)
    resumed = build(Dataset.from_list(ROWS))
    resumed.train(checkpoint)
    assert torch.equal(weights(resumed), whole)
