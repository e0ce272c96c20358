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
        if _jobs(item):  # one test may wait for many jobs, each with its own limit
            item.add_marker(pytest.mark.timeout(0))
            item.add_marker(pytest.mark.launches)


@pytest.fixture(scope="session")
def launched(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Launcher:
    """Call it with a `Job` that is a parameter of the test. Only the jobs of selected tests run, so `-k` saves time."""
    jobs = [job for item in request.session.items for job in _jobs(item)]
    return Launcher(jobs, tmp_path_factory.mktemp("launches"))


@pytest.fixture(autouse=True)
def _no_settings_left_in_globals() -> Iterator[None]:
    yield
    backends.reset()
