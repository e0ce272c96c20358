"""Uploading what `save_pretrained` writes."""

from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi

from ..distributed import ranks


def push(
    save: Callable[[str], None],
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    branch: str | None = None,
    **upload_options: Any,
) -> str | None:
    """The commit's address, on the first process. `upload_options` are those of `HfApi.upload_folder`."""
    with TemporaryDirectory() as folder:
        save(folder)
        if ranks.index() != 0:
            return None
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        return api.upload_folder(repo_id=repo_id, folder_path=folder, **{"revision": branch, **upload_options})
