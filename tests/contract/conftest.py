"""Fixtures of the contract tests."""

import gc
from collections.abc import Iterator

import pytest

pytest.register_assert_rewrite("tests.contract.harness")

from .harness.launch import Job, Launcher  # noqa: E402


@pytest.fixture(scope="session")
def launched(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Launcher:
    """Call it with a `Job` that is a parameter of the test. Only the jobs of selected tests run, so `-k` saves time."""
    parameters = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    jobs = [value for values in parameters for value in values.values() if isinstance(value, Job)]
    return Launcher(jobs, tmp_path_factory.mktemp("launches"))


@pytest.fixture(scope="package", autouse=True)
def _cheap_garbage_collection() -> Iterator[None]:
    """Every `train()` collects garbage, and walking the imported libraries would take longer than the training."""
    gc.freeze()
    yield
    gc.unfreeze()
