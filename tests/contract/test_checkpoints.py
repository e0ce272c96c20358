"""Point 7: what a checkpoint holds, when it counts as complete, and what resuming from a bad one says."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from accelerate import PartialState
from safetensors import safe_open
from transformers import TrainerCallback

from tests.crashes.damage import zero_middle

from .harness.case import Case
from .harness.launch import Job
from .harness.methods import GENERAL
from .harness.runs import build_plugins, build_trainer, difference, outcome, refusal, trained

ALL = Case(GENERAL)
TWO_STEPS = Case(("pull_to_start",), steps=2)
SAVING = {"save_strategy": "steps", "save_steps": 1}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    build_trainer(ALL, folder, **SAVING).train()
    return folder


@pytest.fixture
def run(finished_run, tmp_path):
    """A copy, to damage."""
    return shutil.copytree(finished_run, tmp_path / "run")


def test_state_is_safetensors_and_json_with_a_format_version(finished_run):
    folder = finished_run / "checkpoint-2" / "hfplugins"
    assert sorted(path.name for path in folder.iterdir()) == ["manifest.json", "state.safetensors"]
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 2
    with safe_open(folder / "state.safetensors", "pt") as tensors:
        assert tensors.metadata() == {"format_version": "2"}


def test_no_pickle_in_a_checkpoint_refers_to_hfplugins(finished_run):
    pickles = [path for path in (finished_run / "checkpoint-2").iterdir() if path.suffix in (".bin", ".pt", ".pth")]
    assert pickles and not any(b"hfplugins" in path.read_bytes() for path in pickles)


def test_a_checkpoint_is_complete_before_an_older_one_is_rotated_away(tmp_path, monkeypatch):
    remove, complete_at_removal = shutil.rmtree, {}

    def watched(path, **kwargs):
        complete_at_removal[Path(path).name] = sorted(p.parts[-3] for p in tmp_path.glob("*/hfplugins/manifest.json"))
        remove(path, **kwargs)

    monkeypatch.setattr(shutil, "rmtree", watched)
    build_trainer(ALL, tmp_path, **SAVING, save_total_limit=1).train()
    assert complete_at_removal == {f"checkpoint-{n}": [f"checkpoint-{n}", f"checkpoint-{n + 1}"] for n in (1, 2, 3)}


def test_a_checkpoint_is_flushed_to_the_disk_before_an_older_one_is_rotated_away(tmp_path, monkeypatch):
    remove, sync, flushed, unflushed = shutil.rmtree, os.fsync, set(), []

    def watched_sync(descriptor):
        flushed.add(os.fstat(descriptor).st_ino)
        sync(descriptor)

    def watched_removal(path, **kwargs):
        newest = tmp_path / "checkpoint-2"
        unflushed.append([p.name for p in (tmp_path, newest, *newest.rglob("*")) if p.stat().st_ino not in flushed])
        remove(path, **kwargs)

    monkeypatch.setattr(os, "fsync", watched_sync)
    monkeypatch.setattr(shutil, "rmtree", watched_removal)
    build_trainer(TWO_STEPS, tmp_path, **SAVING, save_total_limit=1).train()
    assert unflushed == [[]]


@pytest.mark.parametrize("blocked", ["hfplugins/state.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_save_that_fails_keeps_the_last_good_checkpoint_and_resuming_names_it(blocked, tmp_path):
    class Blocking(TrainerCallback):
        """Puts a folder where the file should go. Made any earlier, it would be rotated away as the oldest."""

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 3:
                (tmp_path / "checkpoint-3" / blocked).mkdir(parents=True)

    failing = build_trainer(ALL, tmp_path, **SAVING, save_total_limit=2)
    failing.add_callback(Blocking)
    with pytest.raises(Exception, match=r"(?i)directory|cannot be opened"):
        failing.train()
    assert str(tmp_path / "checkpoint-2") in refusal(build_trainer(ALL, tmp_path), resume_from_checkpoint=True)
    trainer = build_trainer(ALL, tmp_path)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert difference(outcome(trainer), trained(ALL)) == 0


DAMAGE = {
    "no_state_folder": shutil.rmtree,
    "no_manifest": lambda folder: (folder / "manifest.json").unlink(),
    "cut_manifest": lambda folder: os.truncate(folder / "manifest.json", 100),
    "no_tensors": lambda folder: (folder / "state.safetensors").unlink(),
    "cut_tensors": lambda folder: os.truncate(folder / "state.safetensors", 1000),
}


@pytest.mark.parametrize("way", ["constructor", "add_callback"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_resuming_from_an_incomplete_checkpoint_names_the_last_good_one(damage, way, run):
    DAMAGE[damage](run / "checkpoint-4" / "hfplugins")
    trainer = build_trainer(ALL if way == "constructor" else ALL.stock, run)
    for plugin in build_plugins(ALL) if way == "add_callback" else ():
        trainer.add_callback(plugin)
    assert str(run / "checkpoint-3") in refusal(trainer, resume_from_checkpoint=True)


@pytest.mark.parametrize(
    "name", ["hfplugins/state.safetensors", "model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"]
)
def test_resuming_from_a_file_whose_middle_is_zeroed_names_it_and_the_last_good_checkpoint(name, run):
    zero_middle(run / "checkpoint-3" / name)
    shutil.rmtree(run / "checkpoint-4")
    said = refusal(build_trainer(ALL, run), resume_from_checkpoint=True)
    assert f"{name} is damaged" in said and str(run / "checkpoint-2") in said


def test_a_manifest_with_one_number_changed_is_damaged(run):
    path = run / "checkpoint-4" / "hfplugins" / "manifest.json"
    path.write_text(re.sub(r'("position": )\d+', r"\g<1>77", path.read_text(), count=1))
    assert "manifest.json is damaged" in refusal(build_trainer(ALL, run), resume_from_checkpoint=True)


def test_a_second_attempt_at_a_half_written_checkpoint_is_refused_like_the_first(run):
    for name in ("hfplugins/manifest.json", "trainer_state.json"):
        (run / "checkpoint-4" / name).unlink()
    trainer = build_trainer(ALL, run)
    for _ in range(2):
        assert str(run / "checkpoint-3") in refusal(trainer, resume_from_checkpoint=True)


def test_resuming_with_other_plugins_is_refused(run):
    assert "same ones" in refusal(build_trainer(Case(GENERAL[1:]), run), resume_from_checkpoint=True)


def test_a_newer_format_is_refused(run):
    path = run / "checkpoint-4" / "hfplugins" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    assert "Upgrade" in refusal(build_trainer(ALL, run), resume_from_checkpoint=True)


def lose_the_second_ranks_file(case, folder):
    build_trainer(case, folder, **SAVING).train()
    if PartialState().process_index == 1:
        (folder / "checkpoint-2" / "hfplugins" / "state-rank1.safetensors").unlink()
    PartialState().wait_for_everyone()
    return refusal(build_trainer(case, folder), resume_from_checkpoint=True)


@pytest.mark.parametrize("job", [Job(lose_the_second_ranks_file, TWO_STEPS.but(backend="zero2"))], ids=str)
def test_every_rank_refuses_a_checkpoint_that_lacks_one_ranks_file(job, launched):
    assert all("state-rank1" in message and "checkpoint-1;" in message for message in launched(job))


def zero_a_file_of_the_last_rank(case, folder):
    build_trainer(case, folder, **SAVING).train()
    if PartialState().process_index == 1:
        files = (folder / "checkpoint-2").rglob("*")
        zero_middle(max(path for path in files if "optim" in str(path.relative_to(folder)) and path.is_file()))
    PartialState().wait_for_everyone()
    return refusal(build_trainer(case, folder), resume_from_checkpoint=True)


@pytest.mark.parametrize(
    "job", [Job(zero_a_file_of_the_last_rank, TWO_STEPS.but(backend=b)) for b in ("ddp", "zero3", "fsdp2")], ids=str
)
def test_every_rank_refuses_a_checkpoint_with_a_damaged_optimizer(job, launched):
    assert all(re.search(r"optim.* is damaged.*checkpoint-1;", message) for message in launched(job))


def save(case, folder):
    build_trainer(case, folder, **SAVING).train()


@pytest.mark.parametrize("job", [Job(save, TWO_STEPS.but(backend=backend)) for backend in ("ddp", "zero2")], ids=str)
def test_resuming_with_another_number_of_processes_is_refused(job, launched):
    launched(job)
    trainer = build_trainer(job.case.baseline, launched.folder(job))
    assert "same number" in refusal(trainer, resume_from_checkpoint=True)
