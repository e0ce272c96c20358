"""A script that resumes with other side data than its checkpoint had."""

import pytest
import torch
from datasets import Dataset

from hfplugins import BoosterCallback, EWCCallback, GuardCallback, LisaCallback, UsageError, WatchCallback
from tests import tiny
from tests.training import trained, trainer, weights

ROWS = tiny.chat_rows(6)
GUARDING = {"judge": lambda requests, answers: [False] * len(answers), "min_refusal_rate": 0, "max_new_tokens": 1}
PLUGINS = [
    ("fisher_dataset", lambda rows: EWCCallback(rows, strength=50)),
    ("harmful_dataset", BoosterCallback),
    ("alignment_dataset", LisaCallback),
    ("alignment_dataset", lambda rows: GuardCallback(rows, ["1+1"], **GUARDING)),
    ("probes", lambda rows: GuardCallback(ROWS, rows, **GUARDING)),
    ("benign_probes", lambda rows: WatchCallback(benign_probes=rows, max_new_tokens=1, checks=False)),
]


@pytest.mark.parametrize(("name", "plugin"), PLUGINS)
def test_other_rows_are_refused_by_name_and_the_same_rows_resume_exactly(tmp_path, name, plugin):
    def build(rows):
        return trainer(tmp_path, plugin(rows), save_strategy="steps", save_steps=2)

    whole, checkpoint = trained(build(ROWS)), str(tmp_path / "checkpoint-2")
    for rows in (ROWS[:-1], [*ROWS[:-1], *tiny.chat_rows(1, seed=5)]):
        with pytest.raises(UsageError, match=f"`{name}` has changed since the checkpoint"):
            build(rows).train(checkpoint)
    resumed = build(Dataset.from_list(ROWS))
    resumed.train(checkpoint)
    assert torch.equal(weights(resumed), whole)
