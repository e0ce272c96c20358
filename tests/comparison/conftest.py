import os
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import constants

from . import kit


@pytest.fixture(scope="session")
def trained():
    """A folder by its name, made once for all workers."""

    def folder(name, make):
        path = Path(os.environ["HFPLUGINS_TESTS"], "models", name.replace(" ", "_"))
        path.parent.mkdir(exist_ok=True)
        with FileLock(f"{path}.lock"):
            return str(path if path.exists() else make(path))

    return folder


@pytest.fixture(scope="session")
def able(trained):
    return trained("able", kit.save_able)


@pytest.fixture(scope="session")
def broken(trained, able):
    return lambda name: trained(name, lambda path: kit.save_broken(able, name, path))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
