"""The files that a path, a folder, a glob or a URL names."""

import contextlib
import glob
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

import fsspec

from blankverse.errors import RunError, UserError, first_cause

NOT_A_FILE = "not a file"
"""The version of a broken link, a pipe or a device."""

_SCHEMES = ("gs", "s3", "hf")
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id")


@dataclass(frozen=True)
class InputFile:
    name: str
    """As the user would write it."""
    address: str
    """The same however the file was reached."""
    size: int
    version: str
    """Changes when the content does."""
    below: tuple[str, ...]
    """The components of its name after the folder that was listed, or after a glob's literal prefix."""
    filesystem: Any = field(default=None, compare=False)

    @property
    def named(self) -> bool:
        """Whether the user named this file itself, and not a folder or a glob."""
        return not self.below

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with _reaching(self.name):
            file = Path(self.address).open("rb") if self.filesystem is None else self.filesystem.open(self.address)  # noqa: SIM115
        with file:
            yield cast(IO[bytes], _Guarded(file, self.name))


class _Guarded(io.BufferedIOBase):
    """A failure of the disk or the network must not pass for damage in the file, which may be skipped for good."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name

    def read(self, size: int | None = -1) -> bytes:
        with _reaching(self._name, RunError):
            return self._file.read(-1 if size is None else size)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    seekable = readable


def is_url(name: str) -> bool:
    return "://" in name


def list_files(pattern: str, *, stop_at: str) -> list[InputFile]:
    """In order of name, without hidden ones. Of a folder that holds a file called `stop_at`, that file alone."""
    pattern = pattern.removeprefix("file://")
    with _reaching(pattern):
        files = list(_remote(pattern, stop_at) if is_url(pattern) else _local(pattern, stop_at))
    return sorted(files, key=lambda file: file.name.split("/"))


def exists(name: str, filesystem: Any) -> bool:
    """Whether a path exists on an `InputFile`'s file system."""
    with _reaching(name):
        return os.path.lexists(name) if filesystem is None else bool(filesystem.exists(name))


def _local(pattern: str, stop_at: str) -> Iterator[InputFile]:
    seen: set[Path] = set()
    # Unlike Path's, this expanduser accepts a file called ~notes.
    root, wildcards = _split_glob(os.path.expanduser(pattern), os.path.lexists)  # noqa: PTH111
    depth = len(Path(root).parts)

    def walk(path: Path) -> Iterator[InputFile]:
        if path.is_file():
            stat = path.stat()
            # Copying can restore a file's date, but not the time of its last change of status.
            version = f"{stat.st_mtime_ns} {stat.st_ctime_ns}"
            yield InputFile(str(path), str(path.resolve()), stat.st_size, version, path.parts[depth:])
        elif not path.is_dir():
            yield InputFile(str(path), str(path.absolute()), 0, NOT_A_FILE, path.parts[depth:])
        elif path.resolve() not in seen:  # Links can make a circle.
            seen.add(path.resolve())
            for child in [path / stop_at] if (path / stop_at).is_file() else sorted(path.iterdir()):
                yield from () if child.name.startswith(".") else walk(child)

    # Path.glob takes neither absolute patterns nor the shell's rule on hidden files.
    for match in sorted(glob.glob(str(Path(glob.escape(root) + wildcards)), recursive=True)):  # noqa: PTH207
        yield from walk(Path(match))


def _remote(url: str, stop_at: str) -> Iterator[InputFile]:
    scheme, _, pattern = url.partition("://")
    if scheme not in _SCHEMES:
        raise UserError(f"cannot read {scheme}:// addresses, as in {url}. Use a disk, gs://, s3:// or hf://.")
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

    def visible(entry: dict[str, Any]) -> Iterator[InputFile]:
        name, below = f"{scheme}://{entry['name']}", tuple(entry["name"].split("/")[depth:])
        version = next((entry[key] for key in _VERSION_KEYS if entry.get(key)), "")
        # Consoles stand for a folder with an empty object whose name ends in a slash.
        if not any(not part or (part.startswith(".") and part not in wildcards.split("/")) for part in below):
            yield InputFile(name, name, entry["size"], str(version), below, filesystem)

    matches = filesystem.glob(glob.escape(root) + wildcards, detail=True).values() if wildcards else [exact]
    for entry in filter(None, matches):
        folder = entry["name"].rstrip("/")
        if entry["type"] == "file":
            yield from visible(entry)
        elif marker := info(f"{folder}/{stop_at}"):
            yield from visible(marker)
        else:
            for one in filesystem.find(folder, detail=True).values():
                yield from visible(one)


def _split_glob(pattern: str, is_there: Callable[[str], bool]) -> tuple[str, str]:
    """Split a pattern into its literal prefix and a glob. A path that exists is literal, whatever its characters."""
    parts = pattern.split("/")
    for end, part in enumerate(parts, 1):
        if glob.has_magic(part) and not is_there("/".join(parts[:end])):
            wildcards = "/".join(parts[end - 1 :])
            return pattern.removesuffix(wildcards), wildcards
    return pattern, ""


@contextlib.contextmanager
def _reaching(name: str, kind: type[Exception] = UserError) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The clouds' clients share no type of error.
        cause = getattr(error, "strerror", None) or first_cause(error)
        advice = " Check the address, the network and your credentials." if is_url(name) else ""
        # An outage may pass, and a job that ends in a user's mistake is not restarted.
        if is_url(name) and not isinstance(error, FileNotFoundError | PermissionError | ValueError | ImportError):
            kind = RunError
        raise kind(f"cannot read {getattr(error, 'filename', None) or name}: {cause}.{advice}") from None
