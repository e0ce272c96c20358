from tests.cli.conftest import model_folder, project  # noqa: F401
