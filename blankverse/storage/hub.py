"""A model's files, in a folder or on the Hugging Face Hub. Only the requested files are downloaded."""

import contextlib
import glob
import hashlib
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from blankverse.errors import RunError, UserError, first_line
from blankverse.storage.io_errors import wrap_io_errors

_HUB_NAME = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_CHECK_ACCESS = "Check the name and the network; for a gated or private model, run `hf auth login`."


class Repository:
    """A local folder, or a Hub name with an optional `@revision`. A folder takes precedence."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(name).expanduser()  # For a Hub name, `fetch` sets it to the downloaded snapshot.
        remote = None if self.folder.exists() else _HUB_NAME.fullmatch(name)
        self.hub_name = remote["name"] if remote else None
        self._revision = remote["revision"] if remote else None
        self._listing: list[str] = []
        if self.folder.is_file():
            raise UserError(f"{name} is a file. Name its folder.")
        # If runs/ exists, then runs/brt is a mistyped folder and not a Hub name.
        if not self.folder.exists() and (remote is None or ("/" in name and self.folder.parent.is_dir())):
            raise UserError(f"there is no folder {name} (from {Path.cwd()}). Check the path.")

    def fetch(self, names: Iterable[str], patterns: Sequence[str] = ()) -> dict[str, Path]:
        """Return those of the named files that exist, and the files that match the glob `patterns`."""
        names = list(names)
        if self.hub_name is not None:
            self._download(self.hub_name, [*map(glob.escape, names), *patterns])
        matches = sorted(path for pattern in patterns for path in self.folder.glob(pattern))
        names += [path.relative_to(self.folder).as_posix() for path in matches]
        return {name: self.folder / name for name in names if (self.folder / name).is_file()}

    def _download(self, repository: str, patterns: list[str]) -> None:
        import huggingface_hub.utils

        class HiddenProgress(huggingface_hub.utils.tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})

        show_progress = sys.stderr.isatty() and any(name.endswith(".safetensors") for name in patterns)
        progress = None if show_progress else HiddenProgress
        with wrap_io_errors("download", self.name, f"It is not a local folder either. {_CHECK_ACCESS}"):
            folder = huggingface_hub.snapshot_download(
                repository, revision=self._revision, allow_patterns=patterns, tqdm_class=progress
            )
        # A snapshot is named by its commit. Later files come from the same one, even if the branch moves.
        self.folder = Path(folder)
        self._revision = self.folder.name
        # When the Hub fails, the client returns whatever is cached. A file that was never downloaded would then be
        # mistaken for one that the model does not have.
        hint = f"The cached copy may be partial. Check the network, or if it is complete, name its folder: {folder}"
        with wrap_io_errors("list the files of", self.name, hint):
            self._listing = self._listing or _list_files(repository, self._revision)
        for name in huggingface_hub.utils.filter_repo_objects(self._listing, allow_patterns=patterns):
            if not (self.folder / name).is_file():
                raise RunError(f"{name} of {self.name} is not cached, and its download failed. Check the network.")


def _list_files(repository: str, commit: str) -> list[str]:
    import huggingface_hub

    if hasattr(huggingface_hub, "get_cached_repo_tree"):  # The client that transformers 4 needs caches no listing.
        with contextlib.suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
            return [file.path for file in huggingface_hub.get_cached_repo_tree(repository, revision=commit)]
    return huggingface_hub.list_repo_files(repository, revision=commit)


def check_repository_name(name: str) -> None:
    match = _HUB_NAME.fullmatch(name)
    if match is None or match["revision"]:
        raise UserError(f"--push {name} is not a repository's name. Use one such as my-team/my-model.")


class RemoteFiles(NamedTuple):
    """Some of the files of a repository on the Hub, at one commit."""

    commit: str | None
    """The commit hash, or None if the repository does not exist yet."""
    checksums: dict[str, str]
    """The SHA-256 of each file."""
    paths: dict[str, Path]
    """The local copies of the small files."""


def list_remote_files(repository: str, patterns: Sequence[str]) -> RemoteFiles:
    """Describe the files that match the glob `patterns`, without downloading the large ones."""
    import huggingface_hub.utils

    with wrap_io_errors("read the --push destination", repository, _CHECK_ACCESS):
        client = huggingface_hub.HfApi()
        # `create_repo` adds the account to a name that has none, but `model_info` does not.
        name = repository if "/" in repository else f"{client.whoami()['name']}/{repository}"
        try:
            info = client.model_info(name, files_metadata=True)
        except huggingface_hub.errors.RepositoryNotFoundError:
            return RemoteFiles(None, {}, {})
        files = {file.rfilename: file for file in info.siblings or ()}
        checksums, paths = {}, {}
        for file in huggingface_hub.utils.filter_repo_objects(list(files), allow_patterns=list(patterns)):
            if (lfs := files[file].lfs) is not None:
                checksums[file] = lfs.sha256
            else:
                paths[file] = Path(client.hf_hub_download(name, file, revision=info.sha))
                checksums[file] = file_sha256(paths[file])
        return RemoteFiles(info.sha, checksums, paths)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def upload(folder: Path, repository: str, *, private: bool, message: str, replacing: RemoteFiles) -> str:
    """Upload a folder in one commit, and return the model's address.

    The commit also deletes the files in `replacing`, and fails if the repository has changed since they were listed.
    """
    import huggingface_hub

    try:
        client = huggingface_hub.HfApi()
        address = client.create_repo(repository, private=private, exist_ok=True)
        client.upload_folder(
            repo_id=address.repo_id,
            folder_path=folder,
            commit_message=message,
            delete_patterns=list(map(glob.escape, replacing.checksums)),
            parent_commit=replacing.commit,
        )
    except Exception as error:  # The client and its HTTP library share no base class.
        raise RunError(
            f"could not push to {repository} ({first_line(error)}). The export in {folder} is complete: "
            "check `hf auth login`, then repeat the command with --overwrite."
        ) from None
    return str(address)
