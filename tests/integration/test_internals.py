"""A release of transformers with another training loop is refused, and one that only differs inside is not."""

import inspect

import pytest
import transformers.trainer
from transformers import Trainer

from hfplugins import UsageError, VaccineCallback
from tests.training import trained, trainer


def rewritten(name, old, new):
    """The installed method with an edit, as a later release might have it."""
    source = inspect.getsource(getattr(Trainer, name))
    assert old in source
    made = {}
    exec("class Later:\n" + source.replace(old, new), vars(transformers.trainer), made)
    return getattr(made["Later"], name)


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("_run_epoch", "self.get_batch_samples(", "Trainer.get_batch_samples(self, ", "without `get_batch_samples`"),
        ("_save_checkpoint", "self.state.save_to_json(", "TrainerState.save_to_json(self.state, ", "`save_to_json`"),
        ("_inner_training_loop", "self._finalize_training(", "Trainer._finalize_training(self, ", "it ended without"),
    ],
)
def test_a_loop_that_goes_around_the_plugins_is_an_error(tmp_path, monkeypatch, name, old, new, said):
    monkeypatch.setattr(Trainer, name, rewritten(name, old, new))
    with pytest.raises(UsageError, match=said):
        trainer(tmp_path, VaccineCallback(), save_strategy="steps", save_steps=2).train()


def test_a_harmless_refactoring_is_no_reason_to_refuse(tmp_path, monkeypatch):
    expected = trained(trainer(tmp_path, VaccineCallback()))
    monkeypatch.setattr(Trainer, "fetch", lambda self, *args: self.get_batch_samples(*args), raising=False)
    monkeypatch.setattr(Trainer, "_run_epoch", rewritten("_run_epoch", "self.get_batch_samples(", "self.fetch("))
    assert trained(trainer(tmp_path, VaccineCallback())).equal(expected)


def test_a_missing_method_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr(Trainer, "_load_best_model")
    with pytest.raises(UsageError, match="it has no `_load_best_model`"):
        trainer(tmp_path, VaccineCallback()).train()


def test_another_librarys_wrapper_is_no_reason_to_refuse(tmp_path, monkeypatch):
    expected, original = trained(trainer(tmp_path, VaccineCallback())), Trainer._run_epoch
    monkeypatch.setattr(Trainer, "_run_epoch", lambda *args, **kwargs: original(*args, **kwargs))
    assert trained(trainer(tmp_path, VaccineCallback())).equal(expected)
