"""Expansion of a path, a folder, a glob or a URL into input files."""

import contextlib
import glob
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

import fsspec

from blankverse.errors import UserError
from blankverse.storage import datasets
from blankverse.storage.io_errors import is_url, wrap_io_errors

NOT_A_FILE = "not a file"
"""The version of a broken link, a pipe or a device."""

_SCHEMES = ("gs", "s3", "hf")
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id")


@dataclass(frozen=True)
class InputFile:
    name: str
    """The path as the user would write it."""
    address: str
    """The canonical path, which does not depend on how the file was reached."""
    size: int
    version: str
    """A string that changes when the content does."""
    relative_parts: tuple[str, ...]
    """The components of `name` after the folder that was listed, or after a glob's literal prefix."""
    _filesystem: Any = field(default=None, compare=False)

    @property
    def is_explicit(self) -> bool:
        """Whether the user named this file itself, and not a folder or a glob."""
        return not self.relative_parts

    @property
    def is_local(self) -> bool:
        return self._filesystem is None

    def path_exists(self, path: str) -> bool:
        """Return whether another path exists on this file's file system."""
        with wrap_io_errors("read", path):
            return os.path.lexists(path) if self.is_local else bool(self._filesystem.exists(path))

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with wrap_io_errors("read", self.name):
            file = Path(self.address).open("rb") if self.is_local else self._filesystem.open(self.address)  # noqa: SIM115
        with file:
            yield cast(IO[bytes], _GuardedReader(file, self.name))


class _GuardedReader(io.BufferedIOBase):
    """Raises `RunError` for a failed read, which a parser would otherwise report as a corrupt file and might skip."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name

    def read(self, size: int | None = -1) -> bytes:
        with wrap_io_errors("read", self._name, always_transient=True):
            return self._file.read(-1 if size is None else size)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    seekable = readable


def list_files(pattern: str, *, stop_at: str) -> list[InputFile]:
    """Return the files that a pattern names, sorted by name and without hidden ones.

    A folder that holds a file called `stop_at` contributes only that file.
    """
    pattern = pattern.removeprefix("file://")
    if datasets.is_dataset(pattern):
        return _list_dataset(pattern)
    with wrap_io_errors("read", pattern):
        files = _list_remote(pattern, stop_at) if is_url(pattern) else _list_local(pattern, stop_at)
        return sorted(files, key=lambda file: file.name.split("/"))


def _list_dataset(name: str) -> list[InputFile]:
    """List a dataset's files. Its card or their names have chosen them, so each counts as named by the user."""
    filesystem = datasets.open_filesystem()
    entries = {f"hf://{entry['name']}": entry for entry in datasets.list_dataset(name)}
    return [InputFile(url, url, entry["size"], entry["blob_id"], (), filesystem) for url, entry in entries.items()]


def _list_local(pattern: str, stop_at: str) -> Iterator[InputFile]:
    """List local files. fsspec is not used, because its `find` does not follow links to folders."""
    seen: set[Path] = set()
    # Unlike Path's, this expanduser accepts a file called ~notes.
    root, wildcards = _split_glob(os.path.expanduser(pattern), os.path.lexists)  # noqa: PTH111
    depth = len(Path(root).parts)

    def walk(path: Path) -> Iterator[InputFile]:
        if path.is_file():
            stat = path.stat()
            # A copy can preserve a file's mtime, but not its ctime.
            version = f"{stat.st_mtime_ns} {stat.st_ctime_ns}"
            yield InputFile(str(path), str(path.resolve()), stat.st_size, version, path.parts[depth:])
        elif not path.is_dir():
            yield InputFile(str(path), str(path.absolute()), 0, NOT_A_FILE, path.parts[depth:])
        elif path.resolve() not in seen:  # Links can form a cycle.
            seen.add(path.resolve())
            for child in [path / stop_at] if (path / stop_at).is_file() else sorted(path.iterdir()):
                if not child.name.startswith("."):
                    yield from walk(child)

    # Path.glob neither accepts absolute patterns nor skips hidden files as a shell does.
    for match in sorted(glob.glob(str(Path(glob.escape(root) + wildcards)), recursive=True)):  # noqa: PTH207
        yield from walk(Path(match))


def _list_remote(url: str, stop_at: str) -> Iterator[InputFile]:
    scheme, _, pattern = url.partition("://")
    if scheme not in _SCHEMES:
        raise UserError(
            f"cannot read {scheme}:// addresses, as in {url}. Use a disk, gs://, s3://, hf:// or dataset://."
        )
    filesystem = fsspec.filesystem(scheme, skip_instance_cache=True)
    filesystem.invalidate_cache()

    def info(path: str) -> dict[str, Any] | None:
        try:
            return dict(filesystem.info(path))
        except FileNotFoundError:
            return None

    root, wildcards = _split_glob(pattern.rstrip("/"), lambda path: info(path) is not None)
    exact = None if wildcards else info(root)
    depth = len((exact["name"] if exact else root).rstrip("/").split("/"))

    def expand(entry: dict[str, Any]) -> list[dict[str, Any]]:
        if entry["type"] == "file":
            return [entry]
        folder = entry["name"].rstrip("/")
        marker = info(f"{folder}/{stop_at}")
        return [marker] if marker else list(filesystem.find(folder, detail=True).values())

    matches = filesystem.glob(glob.escape(root) + wildcards, detail=True).values() if wildcards else [exact]
    for entry in (entry for match in matches if match for entry in expand(match)):
        name = f"{scheme}://{entry['name']}"
        parts = tuple(entry["name"].split("/")[depth:])
        version = next((entry[key] for key in _VERSION_KEYS if entry.get(key)), "")
        # Cloud consoles represent a folder as an empty object whose name ends in a slash.
        if not any(not part or (part.startswith(".") and part not in wildcards.split("/")) for part in parts):
            yield InputFile(name, name, entry["size"], str(version), parts, filesystem)


def _split_glob(pattern: str, exists: Callable[[str], bool]) -> tuple[str, str]:
    """Split a pattern into its literal prefix and a glob. A path that exists is literal, whatever its characters."""
    parts = pattern.split("/")
    for end, part in enumerate(parts, 1):
        if glob.has_magic(part) and not exists("/".join(parts[:end])):
            wildcards = "/".join(parts[end - 1 :])
            return pattern.removesuffix(wildcards), wildcards
    return pattern, ""
