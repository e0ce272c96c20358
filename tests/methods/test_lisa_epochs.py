"""Lisa in a run whose length is given in epochs."""

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from hfplugins import LisaCallback

from .. import tiny
from ..training import BatchRecorder, logged, trained, trainer, weights

SIDE, ROWS = tiny.token_rows(5, seed=1), tiny.token_rows(10)


def in_epochs(folder, *callbacks, epochs=2, **arguments):
    return trainer(folder, *callbacks, rows=ROWS, max_steps=-1, num_train_epochs=epochs, **arguments)


def lisa(aligned=2, tuned=2):
    return LisaCallback(SIDE, alignment_steps=aligned, finetune_steps=tuned)


def training_rows(built):
    """Those that it trains on, in order."""
    built.add_callback(recorder := BatchRecorder())
    built.train()
    seen = [ids[ids != tiny.PAD].tolist() for batch in recorder.batches for ids in batch["input_ids"]]
    return [ids for ids in seen if ids in [row["input_ids"] for row in ROWS]]


@pytest.mark.parametrize("epochs", [0.2, 1, 2.5])
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("schedule", [(2, 2), (1, 3), (None, None)], ids=str)
def test_the_training_rows_are_those_of_the_run_without_lisa(tmp_path, epochs, accumulation, schedule):
    settings = {"epochs": epochs, "gradient_accumulation_steps": accumulation}
    plain, built = in_epochs(tmp_path, **settings), in_epochs(tmp_path, lisa(*schedule), **settings)
    assert training_rows(built) == training_rows(plain)
    assert built.state.max_steps == built.state.global_step == plain.state.max_steps + sum(logged(built, "lisa/phase"))
    assert built.state.epoch == pytest.approx(plain.state.epoch)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_an_epoch_may_be_shorter_than_its_data_loader_says(tmp_path, accumulation):
    class Overstated(DataLoader):
        def __len__(self):
            return super().__len__() + 2

    built = in_epochs(tmp_path, lisa(), gradient_accumulation_steps=accumulation)
    built.get_train_dataloader = lambda: Overstated(ROWS, 2, collate_fn=tiny.collate)
    assert training_rows(built) == [row["input_ids"] for row in ROWS] * 2


def test_the_update_is_that_of_a_run_of_as_many_steps_on_the_same_batches(tmp_path):
    settings = {"lr_scheduler_type": "linear", "warmup_steps": 0.2, "train_sampling_strategy": "sequential"}
    grown = in_epochs(tmp_path, lisa(1, 1), epochs=1, **settings)
    twice = [row for first in range(0, 10, 2) for row in ROWS[first : first + 2] * 2]
    counted = trainer(tmp_path, lisa(1, 1), rows=twice, max_steps=10, **settings)
    assert torch.allclose(trained(grown), trained(counted), atol=1e-6)
    assert logged(grown, "learning_rate") == pytest.approx(logged(counted, "learning_rate"))


def test_it_grows_when_added_later_and_stretches_a_scheduler_of_the_users(tmp_path):
    built = in_epochs(tmp_path, epochs=1, save_strategy="epoch")
    built.optimizer = torch.optim.SGD(built.model.parameters(), lr=0.1)
    built.lr_scheduler = torch.optim.lr_scheduler.LinearLR(built.optimizer, 1.0, 0.0, total_iters=5)
    built.add_callback(lisa(1, 1))
    assert len(training_rows(built)) == len(ROWS)
    assert logged(built, "learning_rate") == pytest.approx([0.1, 0.1, 0.08, 0.08, 0.06, 0.06, 0.04, 0.04, 0.02, 0.02])
    assert torch.load(tmp_path / "checkpoint-10/scheduler.pt")["last_epoch"] == 5


def test_epochs_end_with_the_data_and_the_length_is_announced(tmp_path, caplog):
    in_epochs(tmp_path, lisa(), save_strategy="epoch").train()
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-11", "checkpoint-20"}
    assert "so the run has 20" in caplog.text


def test_it_resumes_exactly_from_every_step(tmp_path):
    def build(folder):
        settings = {"lr_scheduler_type": "linear", "gradient_accumulation_steps": 2, "save_strategy": "steps"}
        return in_epochs(folder, lisa(2, 1), model=tiny.model(dropout=0.2), save_steps=1, **settings)

    expected = trained(build(tmp_path))
    for step in range(1, 19):
        resumed = build(tmp_path / "again")
        assert resumed.train(str(tmp_path / f"checkpoint-{step}")).global_step == 18
        assert torch.equal(weights(resumed), expected), step


def test_no_row_is_lost_when_the_counts_change_during_the_run(tmp_path):
    plugin = lisa(0, 2)

    class Change(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            plugin.alignment_steps = 3 if 3 <= state.global_step < 12 else 0

    assert training_rows(built := in_epochs(tmp_path, plugin, Change())) == training_rows(in_epochs(tmp_path))
    assert built.state.global_step > 10
