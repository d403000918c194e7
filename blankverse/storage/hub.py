"""A model's files, in a folder or on the Hugging Face hub. Only files that are asked for by name are fetched."""

import contextlib
import glob
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from blankverse.errors import RunError, UserError, first_line

_HUB_NAME = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_CHECK_ACCESS = "Check the name and the network; for a gated or private model, run `hf auth login`."


class Repository:
    """`name` is a folder, or a hub name with an optional `@revision`. A folder wins."""

    def __init__(self, name: str) -> None:
        self.name, self._folder = name, Path(name).expanduser()
        self._remote = None if self._folder.exists() else _HUB_NAME.fullmatch(name)
        self._revision = self._remote and self._remote["revision"]
        self._listing: list[str] = []
        if self._folder.is_file():
            raise UserError(f"{name} is a file. Name its folder.")
        # With runs/ at hand, runs/brt is a mistyped folder, and no reason to go to the network.
        if not self._folder.exists() and (self._remote is None or ("/" in name and self._folder.parent.is_dir())):
            raise UserError(f"there is no folder {name} (from {Path.cwd()}). Check the path.")

    @property
    def hub_name(self) -> str | None:
        return None if self._remote is None else self._remote["name"]

    @property
    def folder(self) -> Path:
        """Where the fetched files are."""
        return self._folder

    def fetch(self, names: Iterable[str], patterns: Sequence[str] = ()) -> dict[str, Path]:
        """Return those of the named files that exist, and the files that match the glob `patterns`."""
        names = list(names)
        if self._remote is not None:
            self._download(self._remote["name"], [*map(glob.escape, names), *patterns])
        matches = sorted(path for pattern in patterns for path in self._folder.glob(pattern))
        names += [path.relative_to(self._folder).as_posix() for path in matches]
        return {name: self._folder / name for name in names if (self._folder / name).is_file()}

    def _download(self, repository: str, patterns: list[str]) -> None:
        import huggingface_hub.utils

        class Hidden(huggingface_hub.utils.tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})

        watched = sys.stderr.isatty() and any(name.endswith(".safetensors") for name in patterns)
        with _reporting(f"{self.name} is not a folder here, and the hub does not give it", _CHECK_ACCESS):
            folder = huggingface_hub.snapshot_download(
                repository, revision=self._revision, allow_patterns=patterns, tqdm_class=None if watched else Hidden
            )
        # A snapshot is named by its commit. Later files come from the same one, even if the branch moves.
        self._folder = Path(folder)
        self._revision = self._folder.name
        # When the hub fails, the client returns whatever is cached. A missing file would then pass for one that the
        # model does not have.
        hint = f"Check the network, or if you know that the cached copy is complete, name its folder: {folder}"
        with _reporting(f"the hub does not list the files of {self.name}, so its cached copy may be partial", hint):
            self._listing = self._listing or _list_files(repository, self._revision)
        for name in huggingface_hub.utils.filter_repo_objects(self._listing, allow_patterns=patterns):
            if not (self._folder / name).is_file():
                raise RunError(f"{name} of {self.name} is not cached, and the hub did not give it. Check the network.")


def _list_files(repository: str, commit: str) -> list[str]:
    import huggingface_hub

    if hasattr(huggingface_hub, "get_cached_repo_tree"):  # The client that transformers 4 needs caches no listing.
        with contextlib.suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
            return [file.path for file in huggingface_hub.get_cached_repo_tree(repository, revision=commit)]
    return huggingface_hub.list_repo_files(repository, revision=commit)


@contextlib.contextmanager
def _reporting(failure: str, hint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client and its HTTP library share no type of error.
        raise (RunError if _may_pass(error) else UserError)(f"{failure} ({first_line(error)}). {hint}") from None


def check_repository_name(name: str) -> None:
    match = _HUB_NAME.fullmatch(name)
    if match is None or match["revision"]:
        raise UserError(f"--push {name} is not a repository's name. Give one such as my-team/my-model.")


class RemoteFiles(NamedTuple):
    """Some of the files of a repository on the hub, at one commit."""

    commit: str | None
    """None if the repository does not exist yet."""
    checksums: dict[str, str]
    """The SHA-256 of each file."""
    paths: dict[str, Path]
    """The local copies of the small files."""


def list_remote_files(repository: str, patterns: Sequence[str]) -> RemoteFiles:
    """Describe the files that match the glob `patterns`, without downloading the large ones."""
    import huggingface_hub.utils

    with _reporting(f"cannot read {repository} before pushing to it", _CHECK_ACCESS):
        client = huggingface_hub.HfApi()
        # Creating a repository fills in the account, where the name has none. Reading one does not.
        name = repository if "/" in repository else f"{client.whoami()['name']}/{repository}"
        try:
            info = client.model_info(name, files_metadata=True)
        except huggingface_hub.errors.RepositoryNotFoundError:
            return RemoteFiles(None, {}, {})
        files = {file.rfilename: file for file in info.siblings or ()}
        checksums, paths = {}, {}
        for file in huggingface_hub.utils.filter_repo_objects(list(files), allow_patterns=list(patterns)):
            if (large := files[file].lfs) is not None:
                checksums[file] = large.sha256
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
            repo_id=getattr(address, "repo_id", repository),
            folder_path=folder,
            commit_message=message,
            delete_patterns=list(map(glob.escape, replacing.checksums)),
            parent_commit=replacing.commit,
        )
    except Exception as error:  # As above.
        raise RunError(
            f"could not push to {repository} ({first_line(error)}). The export in {folder} is complete: "
            "check `hf auth login`, then repeat the command with --overwrite."
        ) from None
    return str(address)


def _may_pass(error: BaseException | None) -> bool:
    """A hub that is busy or slow is no mistake of the user's, after which a job would not be restarted."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return status == 429 or status >= 500 or "Timeout" in type(error).__name__ or _may_pass(error.__cause__)
