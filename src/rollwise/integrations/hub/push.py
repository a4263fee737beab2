"""The calls of the Hub. The token and the address are those that `huggingface_hub` finds."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoFile

from rollwise.config.run import HubSettings
from rollwise.errors import RollwiseError
from rollwise.evaluation.origin import RECORD_FILE
from rollwise.integrations.hub.card import write_card
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal, locked

_MESSAGE = "Train with rollwise"
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
# Left in place, an earlier push's could be loaded instead of the new ones.
_SUPERSEDED = ["model*.safetensors", "model.safetensors.index.json", "adapter_config.json", "adapter_model.*"]


def create_repo(settings: HubSettings) -> str:
    """Its full name. This fails without the right to write there, so a run calls it before its first step."""
    assert settings.repo is not None
    with _explained(f"Cannot create or use {settings.repo} on the Hub", "Check hub.repo, and `hf auth login`."):
        return HfApi().create_repo(settings.repo, private=settings.private, exist_ok=True).repo_id


def check_replaceable(repo: str, folder: RunFolder | None) -> None:
    """A run replaces no weights but its own. Without a folder, it has none yet."""
    foreign = [file.path for file in _weights(repo) if folder is None or not _is_own(file, folder)]
    if foreign:
        raise RollwiseError(
            f"{repo} on the Hub holds weights that are not this run's ({foreign[0]}). Choose another --hub.repo, or "
            f"none with --hub.repo null. To replace them with a finished run's: rollwise push RUN --hub.repo {repo} "
            "--replace"
        )


def push(folder: RunFolder, repo: str, *, replace: bool = False) -> str:
    """Returns the address of the commit. With `replace`, the weights that are there may be anyone's."""
    with locked(folder.path):
        if not replace:
            check_replaceable(repo, folder)
        write_card(folder, repo)
        advice = f"The model is safe in {folder.model}. To try again: rollwise push {folder.path} --hub.repo {repo}"
        with _explained(f"Cannot push to {repo}", advice):
            commit = HfApi().upload_folder(
                repo_id=repo,
                folder_path=folder.model,
                commit_message=_MESSAGE,
                delete_patterns=_SUPERSEDED,
                ignore_patterns=[RECORD_FILE],  # it names folders of this machine
            )
        own = [file for file in _weights(repo) if (folder.model / file.path).exists()]
        Journal(folder.pushes).append({"repo": repo, "path": file.path, "blob": file.blob_id} for file in own)
    return commit.commit_url


def _weights(repo: str) -> list[RepoFile]:
    with _explained(f"Cannot list the files of {repo} on the Hub", "Check hub.repo, and `hf auth login`."):
        entries = list(HfApi().list_repo_tree(repo))
    return [entry for entry in entries if isinstance(entry, RepoFile) and entry.path.endswith(_WEIGHT_SUFFIXES)]


def _is_own(file: RepoFile, folder: RunFolder) -> bool:
    """Whether the run has pushed this file, or holds a copy of it."""
    if any((row.get("path"), row.get("blob")) == (file.path, file.blob_id) for row in Journal(folder.pushes)):
        return True
    copies = (model / file.path for model in (folder.model, *folder.earlier_models()))
    return any(copy.is_file() and _is_copy(copy, file) for copy in copies)


def _is_copy(path: Path, file: RepoFile) -> bool:
    """The Hub knows a large file by its SHA-256, and any other as git does."""
    if path.stat().st_size != file.size:
        return False
    if file.lfs is None:
        content = path.read_bytes()
        return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() == file.blob_id
    with path.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest() == file.lfs.sha256


@contextmanager
def _explained(failure: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client, its transport and its uploader share no base class
        raise RollwiseError(f"{failure}: {str(error).strip()}\n{advice}") from error
