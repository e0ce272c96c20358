"""A drop-in trainer is its base with a callback."""

import inspect
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from transformers import Trainer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import hfplugins
from hfplugins import EWCCallback, LisaCallback, LisaSFTTrainer, UsageError, VaccineCallback
from tests import tiny
from tests.libraries import before
from tests.training import trained

SIDE = tiny.text_rows(4, seed=1)
SFT, DPO = (SFTTrainer, SFTConfig, tiny.text_rows(8)), (DPOTrainer, DPOConfig, tiny.preference_rows(8))


def build(folder, cls, config, rows, **keywords):
    arguments = {"train_dataset": Dataset.from_list(rows), "processing_class": tiny.tokenizer(), **keywords}
    return cls(tiny.model(lora=True), args=tiny.arguments(folder, config), **arguments)


@pytest.mark.parametrize(
    ("name", "host", "plugin", "options"),
    [
        ("LisaSFTTrainer", SFT, LisaCallback, {"alignment_dataset": SIDE, "rho": 3.0}),
        ("EWCSFTTrainer", SFT, EWCCallback, {"fisher_dataset": SIDE, "strength": 500.0}),
        ("VaccineSFTTrainer", SFT, VaccineCallback, {"rho": 0.5}),
        ("VaccineDPOTrainer", DPO, VaccineCallback, {"rho": 0.5}),
    ],
)
def test_a_trl_subclass_gives_the_weights_of_its_callback(tmp_path, name, host, plugin, options):
    drop_in = build(tmp_path, getattr(hfplugins, name), *host[1:], **options)
    assert isinstance(drop_in, host[0])
    weights = trained(drop_in)
    assert torch.equal(weights, trained(build(tmp_path, *host, callbacks=[plugin(**options)])))
    assert not torch.equal(weights, trained(build(tmp_path, *host)))


@pytest.mark.parametrize(("name", "base"), [("LisaTrainer", Trainer), ("LisaSFTTrainer", SFTTrainer)])
def test_the_signature_is_the_trainers_and_then_the_plugins(name, base):
    expected = [*inspect.signature(base).parameters, *inspect.signature(LisaCallback).parameters]
    assert list(inspect.signature(getattr(hfplugins, name)).parameters) == expected


def test_a_wrong_option_is_refused_before_the_model_loads():
    with pytest.raises(UsageError, match="`rho` must be"):
        LisaSFTTrainer("no/such-model", alignment_dataset=SIDE, rho=-1)


def test_a_users_subclass_keeps_the_plugin(tmp_path):
    class Own(LisaSFTTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, alignment_dataset=SIDE, **kwargs)

    expected = trained(build(tmp_path, *SFT, callbacks=[LisaCallback(SIDE)]))
    assert torch.equal(trained(build(tmp_path, Own, *SFT[1:])), expected)


@before(trl="0.29")
def test_where_trl_has_no_dpo_the_others_import_and_the_one_names_the_version():
    script = "from hfplugins import VaccineDPOTrainer, VaccineSFTTrainer; VaccineDPOTrainer()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)  # where TRL is not repaired
    assert "UsageError: VaccineDPOTrainer needs trl 0.29 or later" in done.stderr
