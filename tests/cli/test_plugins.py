from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

from hfplugins.cli.recipe import read_recipe
from hfplugins.cli.run import prepare, run
from tests import tiny
from tests.cli.project import LISA, distance, write_rows

SCALE_LOSS = """
from hfplugins import Plugin

class ScaleLossCallback(Plugin):
    def __init__(self, factor, notes_dataset=None):
        self.factor, self.notes = factor, notes_dataset

    def adjust_loss(self, host, batch, loss):
        return loss * self.factor
"""


def test_flags_reach_each_plugin_by_its_name(project):
    recipe = project.recipe(plugins=[LISA, {"name": "vaccine"}, LISA])
    flags = ["--plugins.lisa_2.rho", "1e-2", "--plugins.vaccine.target_modules", "o_proj", "down_proj"]
    first, vaccine, second = (entry.callback for entry in prepare(read_recipe(recipe, flags)).plugins)
    assert (first.rho, second.rho) == (5, 0.01)
    assert list(vaccine.target_modules) == ["o_proj", "down_proj"]
    assert list(first.alignment_dataset) == tiny.text_rows(6, seed=1)


def test_a_users_plugin_is_imported_from_the_working_directory(project):
    Path("my_methods.py").write_text(SCALE_LOSS)
    write_rows("notes.jsonl", [{"note": "any columns"}])
    plugin = {"name": "my_methods:ScaleLossCallback", "factor": 1, "notes_dataset": "notes.jsonl"}
    recipe = project.recipe(plugins=[plugin])
    run(recipe)
    run(recipe, ["--plugins.scale_loss.factor", "0", "--output_dir", "still"])
    assert distance("still", project.model) == 0 < distance("out", project.model)


@pytest.mark.parametrize(
    ("plugins", "flags", "said"),
    [
        ([{"name": "vacine"}], "", "Unknown plugin `vacine`. Did you mean `vaccine`?"),
        ([{"name": "vaccine", "roh": 1}], "", "`plugins.vaccine` has no option `roh`. Did you mean `rho`?"),
        ([{"name": "vaccine", "rho": -1}], "", "`plugins.vaccine`: `rho` must be a finite number, 0 or more"),
        ([{"name": "vaccine", "every": "often"}], "", "`plugins.vaccine.every` must be a whole number"),
        ([{"name": "ewc"}], "", "`plugins.ewc` needs `fisher_dataset`, `strength`"),
        ([LISA], "--plugins.lsa.rho 1", "the recipe has no plugin `lsa`. Did you mean `lisa`?"),
        ([LISA], "--plugins.lisa 1", "names no option"),
        ([LISA], "--plugins.lisa.alignment_dataset sid.jsonl", "Did you mean `side.jsonl`?"),
        ([LISA], "--plugins.lisa.alignment_dataset pairs.jsonl", "`plugins.lisa.alignment_dataset` needs `messages`"),
        (["vaccine"], "", "entries each have a `name`"),
        ({"name": "vaccine"}, "", "must be a list"),
        ([{"name": "absent_module:Mine"}], "", "no module `absent_module`"),
        ([{"name": "mine.py:Mine"}], "", "is not an import path"),
        ([{"name": "hfplugins:LisaCalback"}], "", "Did you mean `LisaCallback`?"),
        ([{"name": "math:pi"}], "", "and not a function or a class"),
        ([{"name": "typo:Mine"}], "", "typo.py, line 2: invalid syntax"),
        ([{"name": "needy:Mine"}], "", "importing it needs `absent_module`"),
        ([{"name": "pathlib:Path"}], "", "is not a subclass"),
    ],
)
def test_a_wrong_plugin_is_explained_before_a_model_loads(project, plugins, flags, said):
    project.recipe(plugins=plugins)
    Path("typo.py").write_text("\ndef f(:")
    Path("needy.py").write_text("import absent_module")
    assert said in project.early_error(*flags.split())


def test_a_side_dataset_can_name_its_split(project):
    splits = {"train_sft": tiny.text_rows(3), "test_sft": tiny.text_rows(2, seed=1)}
    DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk("splits")
    recipe = project.recipe(plugins=[{**LISA, "alignment_dataset": "splits"}])
    assert "Write `{path: splits, split: ...}`" in project.early_error()
    flags = ["--plugins.lisa.alignment_dataset", "{path: splits, split: test_sft}"]
    assert list(prepare(read_recipe(recipe, flags)).plugins[0].callback.alignment_dataset) == splits["test_sft"]
