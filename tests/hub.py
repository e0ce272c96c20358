"""A record of what a trainer would send to the Hub, taken at the client's own `create_commit`."""

from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi


class Hub:
    """`commits` has the files of each, by their path in the repository."""

    def __init__(self):
        self.commits, self.is_private = [], None

    @property
    def files(self):
        return {name: content for commit in self.commits for name, content in commit.items()}

    def holds(self, text):
        return [name for commit in self.commits for name, content in commit.items() if text.encode() in content]


@pytest.fixture
def hub(monkeypatch):
    record = Hub()

    def create_repo(self, name, private=None, **options):
        record.is_private = private
        return SimpleNamespace(repo_id=name)

    def create_commit(self, repo_id, operations, **options):
        commit = {}
        for operation in operations:
            with operation.as_file() as file:
                commit[operation.path_in_repo] = file.read()
        record.commits.append(commit)

    monkeypatch.setattr(HfApi, "create_repo", create_repo)
    monkeypatch.setattr("transformers.trainer.create_repo", HfApi().create_repo, raising=False)  # bound at its import
    monkeypatch.setattr(HfApi, "create_commit", create_commit)
    monkeypatch.setattr(HfApi, "_validate_yaml", lambda *args, **kwargs: None)
    monkeypatch.setattr("huggingface_hub.hf_api.is_xet_available", lambda: False)
    return record
