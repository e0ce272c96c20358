"""Fixtures of the contract tests."""

import gc
from collections.abc import Iterator

import pytest

pytest.register_assert_rewrite("tests.contract.harness")

from .harness import backends  # noqa: E402
from .harness.launch import Job, Launcher  # noqa: E402


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "launched" in getattr(item, "fixturenames", ()):  # one test may wait for many jobs, each with its own limit
            item.add_marker(pytest.mark.timeout(0))
            item.add_marker(pytest.mark.launches)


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


@pytest.fixture(autouse=True)
def _no_settings_left_in_globals() -> Iterator[None]:
    yield
    backends.reset()
