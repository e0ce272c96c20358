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
def test_a_version_1_checkpoint_of_two_zero3_ranks_resumes(stored):
    os.symlink(ROOT / "recipes", "recipes")
    assert "Resuming from zero3/checkpoint-2." in launch([*ZERO3, "zero3.yaml"])
    run("zero3.yaml", ["--output_dir", "today", "--gradient_accumulation_steps", "2"])
    check_resumed("zero3")
