"""Runs that were stored in format version 1 go on, and end where a run that began today does."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from hfplugins.cli.run import run
from tests.cli.project import ROOT, weights
from tests.cli.test_launch import launch

from .kinds import KINDS, run_folder
from .record import ZERO3


@pytest.fixture
def stored(project):
    shutil.copytree(Path(__file__).parent / "v1", ".", dirs_exist_ok=True)


def check_resumed(name):
    """Another CPU rounds otherwise, so the measure is how far the steps after the checkpoint went."""
    ours, today = (run_folder(Path(folder)) for folder in (name, "today"))
    folders = ours / "checkpoint-2", ours, today
    start, end, expected = (torch.cat([w.flatten() for _, w in sorted(weights(each).items())]) for each in folders)
    assert (end - expected).norm() < 0.01 * (end - start).norm()


@pytest.mark.parametrize("kind", KINDS)
def test_a_version_1_checkpoint_resumes(stored, caplog, kind):
    run(f"{kind}.yaml")
    assert f"Resuming from {run_folder(Path(kind)) / 'checkpoint-2'}." in caplog.messages
    run(f"{kind}.yaml", ["--output_dir", "today"])
    check_resumed(kind)


@pytest.mark.launches
def test_a_version_1_checkpoint_of_two_zero3_ranks_resumes_past_newer_ones_with_a_ranks_file_cut(stored):
    os.symlink(ROOT / "recipes", "recipes")
    cut = {3: "hfplugins/state-rank1.safetensors", 4: "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt"}
    for step, name in cut.items():
        os.truncate(shutil.copytree("zero3/checkpoint-2", Path(f"zero3/checkpoint-{step}")) / name, 500)
    said = launch([*ZERO3, "zero3.yaml", "--save_total_limit", "3"])
    assert all(f"Passing over zero3/checkpoint-{step}: {name}" in said for step, name in cut.items())
    assert "Resuming from zero3/checkpoint-2." in said
    run("zero3.yaml", ["--output_dir", "today", "--gradient_accumulation_steps", "2"])
    check_resumed("zero3")
