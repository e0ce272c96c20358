import os
import sys

import pytest

from tests import tiny
from tests.cli.project import Project


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    environment = dict(os.environ)
    yield Project(model_folder, capsys)
    os.environ.clear()
    os.environ.update(environment)
