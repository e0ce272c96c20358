import pytest
import torch

import hfplugins
from hfplugins import EWCCallback, LisaCallback, RandomVaccineCallback, VaccineCallback
from hfplugins.errors import UsageError

from .. import tiny
from ..training import trained, trainer

ROWS = tiny.token_rows(6, seed=1)

BAD_OPTIONS = [
    (lambda: VaccineCallback(-1), "`rho` must be a finite number"),
    (lambda: VaccineCallback(float("nan")), "`rho` must be a finite number"),
    (lambda: VaccineCallback("2"), "`rho` must be a finite number"),
    (lambda: VaccineCallback(scope="row"), "'batch' or 'example'"),
    (lambda: VaccineCallback(every=0), "`every` must be a whole number"),
    (lambda: VaccineCallback(target_modules=[]), "a list of names"),
    (lambda: VaccineCallback(target_modules="*.o_proj"), "not a regular expression"),
    (lambda: RandomVaccineCallback(float("inf")), "`variance` must be a finite number"),
    (lambda: LisaCallback([]), "`alignment_dataset` is empty"),
    (lambda: LisaCallback(None), "must be a list of rows"),
    (lambda: LisaCallback("rows.jsonl"), "Load or collect its rows first"),
    (lambda: LisaCallback({"train": ROWS}), "Choose one split"),
    (lambda: LisaCallback(ROWS, alignment_steps=2), "both `alignment_steps` and `finetune_steps`"),
    (lambda: LisaCallback(ROWS, alignment_steps=2, finetune_steps=0), "`finetune_steps` must be a whole number"),
    (lambda: LisaCallback(ROWS, proximal_warmup=1), "`proximal_warmup` must be a number from 0"),
    (lambda: EWCCallback(iter(ROWS), strength=1), "must be a list of rows"),
    (lambda: EWCCallback(ROWS, strength=True), "`strength` must be a finite number"),
    (lambda: EWCCallback(ROWS, strength=1, estimator="mean"), "'example' or 'batch_sum'"),
    (lambda: EWCCallback(ROWS, strength=1, max_examples=0), "`max_examples` must be a whole number"),
]

# Every option is away from its default.
OPTIONS = {
    "Vaccine": {"rho": 0.5, "scope": "example", "every": 2, "target_modules": ["mlp"]},
    "RandomVaccine": {"variance": 0.1, "target_modules": ["mlp"]},
    "Lisa": {"alignment_dataset": ROWS, "rho": 3, "alignment_steps": 1, "finetune_steps": 3, "proximal_warmup": 0.5},
    "EWC": {
        "fisher_dataset": ROWS,
        "strength": 20,
        "estimator": "batch_sum",
        "max_examples": 4,
        "target_modules": ["mlp"],
    },
}


@pytest.mark.parametrize(("build", "message"), BAD_OPTIONS)
def test_a_bad_option_is_refused_at_construction(build, message):
    with pytest.raises(UsageError, match=message):
        build()


@pytest.mark.parametrize("method", OPTIONS)
def test_a_drop_in_trainer_trains_like_its_callback(tmp_path, method):
    callback, drop_in = getattr(hfplugins, f"{method}Callback"), getattr(hfplugins, f"{method}Trainer")
    by_trainer = trained(trainer(tmp_path, cls=lambda **arguments: drop_in(**arguments, **OPTIONS[method])))
    assert torch.equal(by_trainer, trained(trainer(tmp_path, callback(**OPTIONS[method]))))
    assert not torch.allclose(by_trainer, trained(trainer(tmp_path)), atol=1e-4)


@pytest.mark.parametrize(
    "plugin",
    [
        VaccineCallback(0),
        RandomVaccineCallback(0),
        LisaCallback(None, rho=0, alignment_steps=0, finetune_steps=1),
        EWCCallback(ROWS, strength=0),
    ],
)
def test_a_neutral_setting_is_announced(tmp_path, caplog, plugin):
    trainer(tmp_path, plugin, max_steps=1).train()
    assert "training is not changed" in caplog.text
