"""Fixtures of the contract tests."""

from collections.abc import Iterator

import pytest

pytest.register_assert_rewrite("tests.contract.harness")

from .harness import backends  # noqa: E402
from .harness.launch import Job, Launcher  # noqa: E402


def _jobs(item: pytest.Item) -> list[Job]:
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return [value for value in parameters if isinstance(value, Job)]


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if jobs := _jobs(item):
            item.add_marker(pytest.mark.launches)
            item.add_marker(pytest.mark.timeout(0))  # one test may wait for many jobs, each with its own limit
            # Every xdist worker that asks for one job of a launch runs them all.
            item.add_marker(pytest.mark.xdist_group(f"world_size_{backends.world_size(jobs[0].case)}"))


@pytest.fixture(scope="session")
def launched(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Launcher:
    """Call it with a `Job` that is a parameter of the test. Only the jobs of selected tests run, so `-k` saves time."""
    jobs = [job for item in request.session.items for job in _jobs(item)]
    return Launcher(jobs, tmp_path_factory.mktemp("launches"))


@pytest.fixture(autouse=True)
def _no_settings_left_in_globals() -> Iterator[None]:
    yield
    backends.reset()
