"""A release of transformers with another training loop is refused before step one."""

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
        ("_run_epoch", "self.get_batch_samples(", "self.fetch(", "`_run_epoch` does not call get_batch_samples"),
        ("_save_checkpoint", "self.save_model(", "rotate_checkpoints(", "then rotate_checkpoints"),
        ("compute_loss", "return_outputs: bool", "scale=1, return_outputs: bool", "`compute_loss` does not begin"),
    ],
)
def test_a_changed_method_is_named(tmp_path, monkeypatch, name, old, new, said):
    monkeypatch.setattr(Trainer, name, rewritten(name, old, new))
    built = trainer(tmp_path, VaccineCallback())
    with pytest.raises(UsageError, match=f"does not recognise the Trainer of transformers .*{said}"):
        built.train()
    assert built.state.global_step == 0


def test_a_missing_method_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr(Trainer, "_load_best_model")
    with pytest.raises(UsageError, match="it has no `_load_best_model`"):
        trainer(tmp_path, VaccineCallback()).train()


def test_another_librarys_wrapper_is_no_reason_to_refuse(tmp_path, monkeypatch):
    expected, original = trained(trainer(tmp_path, VaccineCallback())), Trainer._run_epoch
    monkeypatch.setattr(Trainer, "_run_epoch", lambda *args, **kwargs: original(*args, **kwargs))
    assert trained(trainer(tmp_path, VaccineCallback())).equal(expected)
