"""Folders on a disk or in a bucket, accessed through tensorstore for concurrent range reads and atomic writes."""

import functools
import os
import shutil
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
import numpy as np
import tensorstore

from blankverse.errors import UserError, first_cause
from blankverse.storage.files import UNSUPPORTED_BY_TENSORSTORE, write_file
from blankverse.storage.io_errors import is_transient, is_url, wrap_io_errors

MEMORY = "memory://"

_MAX_BYTES_IN_MEMORY = 2**24
# About a minute in total. With the default, a wrong address is retried for a quarter of an hour.
_RETRIES = {"max_retries": 8, "initial_delay": "0.5s", "max_delay": "16s"}


class CorruptStoreError(UserError):
    """A token file does not hold what was written to it."""

    def __init__(self, folder: "Folder", name: str, cause: str) -> None:
        self.folder = folder
        self.problem = f"{folder.path(name)} is corrupt: {cause}"
        super().__init__(
            f"{self.problem}. Copy it again. If `blankverse prepare` made it, the same command with --overwrite "
            "rebuilds the corrupt files."
        )


@functools.cache
def _context() -> tensorstore.Context:
    # A batch takes many small reads, so a bucket's latency is hidden only by keeping many in flight.
    concurrency = {"limit": 128}
    return tensorstore.Context(
        {f"{cloud}_request_retries": _RETRIES for cloud in ("s3", "gcs")}
        | {f"{cloud}_request_concurrency": concurrency for cloud in ("s3", "gcs")}
    )


class VersionedContent(NamedTuple):
    """A file's content, which is None if the file is missing, and its generation for a conditional write."""

    content: bytes | None
    generation: bytes


class Folder:
    """A local, gs://, s3:// or in-memory folder. Constructing one neither reads nor creates anything.

    `repair` restores the content of corrupt files, or raises if it cannot.
    """

    def __init__(self, location: str, repair: Callable[[CorruptStoreError], None] | None = None) -> None:
        self.location = location.removeprefix("file://")
        self.repair = repair
        self.is_remote = is_url(self.location) and location != MEMORY
        with wrap_io_errors("open", self.location):
            context = None if location == MEMORY else _context()
            self._kvstore = tensorstore.KvStore.open(self.spec(), context=context).result()

    def path(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}".removesuffix("/")

    def read_all(self, names: Sequence[str]) -> list[bytes | None]:
        """Read several files concurrently. The content of a missing file is None."""
        with wrap_io_errors("read", self.location):
            results = [future.result() for future in [self._kvstore.read(name) for name in names]]
        return [result.value if result.state == "value" else None for result in results]

    def read(self, name: str) -> bytes | None:
        return self.read_all([name])[0]

    def write(self, name: str, content: bytes) -> None:
        with wrap_io_errors("write", self.path(name)):
            self._kvstore.write(name, content).result()

    def read_versioned(self, name: str) -> VersionedContent:
        """Read a file for `write_if_unchanged`. Both serve a run's lease, so their failures must not end its job."""
        with wrap_io_errors("read", self.path(name), always_transient=True):
            # An empty range fetches the object's metadata. Some servers, such as emulators, give no generation with
            # the content. Reading the generation first means that a change in between fails the conditional write.
            generation = self._kvstore.read(name, byte_range=slice(0, 0)).result().stamp.generation
            result = self._kvstore.read(name).result()
        if result.state != "value":
            return VersionedContent(None, result.stamp.generation)
        return VersionedContent(result.value, generation)

    def write_if_unchanged(self, name: str, content: bytes | None, previous: VersionedContent) -> bool:
        """Atomically write a file, or delete it with None, unless it has changed since `previous` was read.

        Returns whether it was written. The server decides: by `ifGenerationMatch`, or by `If-Match` in S3.
        """
        with wrap_io_errors("write", self.path(name), always_transient=True):
            return bool(self._kvstore.write(name, content, if_equal=previous.generation).result().generation)

    def upload(self, name: str, file: IO[bytes]) -> None:
        """Write the content of an open file. tensorstore writes only from memory, so a large file bypasses it."""
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size <= _MAX_BYTES_IN_MEMORY or self.location == MEMORY:
            self.write(name, file.read())
            return
        with wrap_io_errors("write", self.path(name)):
            if self.is_remote:
                filesystem, path = fsspec.url_to_fs(self.path(name), skip_instance_cache=True)
                with filesystem.transaction, filesystem.open(path, "wb") as target:  # The object appears on commit.
                    shutil.copyfileobj(file, target)
            else:
                path = Path(self.path(name)).expanduser()
                path.parent.mkdir(parents=True, exist_ok=True)
                write_file(path, file)

    def crc(self, name: str) -> int:
        """Return the CRC-32 of a file of any size."""
        size, crc = self.stat(name)[0], 0
        for start in range(0, size, _MAX_BYTES_IN_MEMORY):
            stop = min(start + _MAX_BYTES_IN_MEMORY, size)
            crc = zlib.crc32(read_ranges([ArrayRange(self, name, 0, np.dtype("u1"), start, stop)])[0].data, crc)
        return crc

    def delete(self, names: Sequence[str]) -> None:
        with wrap_io_errors("write", self.location):
            for future in [self._kvstore.write(name, None) for name in names]:
                future.result()

    def names(self) -> list[str]:
        """Return the relative paths of all the files in the folder, at any depth."""
        with wrap_io_errors("list", self.location):
            return [key.decode() for key in self._kvstore.list().result()]

    def stat(self, name: str) -> tuple[int, str]:
        """Return a file's size and version: its mtime, or in a bucket its generation or ETag."""
        with wrap_io_errors("read", self.path(name)):
            if not self.is_remote:
                status = Path(self.path(name)).expanduser().stat()
                return status.st_size, str(status.st_mtime_ns)
            filesystem, path = fsspec.url_to_fs(self.path(name), skip_instance_cache=True)
            entry = filesystem.info(path)
            return entry["size"], str(entry.get("generation") or entry["ETag"])

    def spec(self) -> dict[str, Any]:
        """Return the spec of a tensorstore key-value store for this folder."""
        if not is_url(self.location):
            path = f"{Path(self.location).expanduser().resolve()}/"
            if UNSUPPORTED_BY_TENSORSTORE.search(path):
                raise UserError(
                    f"cannot use the folder {path!r}: its path has a backslash, bytes that are not UTF-8, or a name "
                    "that ends in .__lock. Rename it, or choose another."
                )
            return {"driver": "file", "path": path}
        if self.location == MEMORY:
            return {"driver": "memory"}
        scheme, _, rest = self.location.partition("://")
        bucket, _, path = rest.partition("/")
        spec: dict[str, Any] = {"bucket": bucket, "path": f"{path.strip('/')}/".lstrip("/")}
        if scheme == "gs":
            return spec | {"driver": "gcs"}
        if scheme != "s3":
            raise UserError(f"tokens cannot be stored at {self.location}. Use a disk, gs:// or s3://.")
        # Unlike AWS's own clients, tensorstore does not read these variables.
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
            spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": region or "us-east-1"}
        if os.environ.get("AWS_ACCESS_KEY_ID"):
            spec["aws_credentials"] = {"type": "environment"}
        # Otherwise, for any endpoint but AWS's own, tensorstore would check the condition in a request of its own.
        return spec | {"driver": "s3", "use_conditional_write": True}


class Checksum(NamedTuple):
    """A running CRC-32 of an array, `before` and `after` its elements [start, stop)."""

    start: int
    stop: int
    before: int
    after: int


class ArrayRange(NamedTuple):
    """Elements [start, stop) of an array that begins `offset` bytes into a file."""

    folder: Folder
    name: str
    offset: int
    dtype: np.dtype
    start: int
    stop: int
    checksum: Checksum | None = None
    """A checksum that covers the range. If it is wider, everything that it covers is read and verified."""

    @property
    def byte_range(self) -> slice:
        start, stop = (self.start, self.stop) if self.checksum is None else self.checksum[:2]
        return slice(self.offset + start * self.dtype.itemsize, self.offset + stop * self.dtype.itemsize)


def read_ranges(ranges: Sequence[ArrayRange]) -> list[np.ndarray]:
    """Read the ranges concurrently. If a corrupt folder can be repaired, repair it once and retry."""
    repaired: set[Folder] = set()
    while True:
        try:
            return _read_ranges(ranges)
        except CorruptStoreError as error:
            if error.folder.repair is None or error.folder in repaired:
                raise
            error.folder.repair(error)
            repaired.add(error.folder)


def _read_ranges(ranges: Sequence[ArrayRange]) -> list[np.ndarray]:
    spans = [request.byte_range if request.start < request.stop else None for request in ranges]
    with tensorstore.Batch() as batch:
        futures = [
            span and request.folder._kvstore.read(request.name, byte_range=span, batch=batch)
            for request, span in zip(ranges, spans, strict=True)
        ]
    arrays = []
    # Waiting for the last read first usually blocks once, instead of once per read.
    for future, span, request in zip(reversed(futures), reversed(spans), reversed(ranges), strict=True):
        folder, name, _, dtype, start, stop, checksum = request
        if future is None or span is None:
            arrays.append(np.zeros(0, dtype))
            continue
        try:
            content = future.result().value
        except (ValueError, OSError) as error:
            content = b""
            if is_transient(error) or not first_cause(error).startswith("OUT_OF_RANGE"):
                with wrap_io_errors("read", folder.path(name), always_transient=True):
                    raise
        if len(content) != span.stop - span.start:
            raise CorruptStoreError(folder, name, "it is missing or truncated")
        if checksum is not None and zlib.crc32(content, checksum.before) != checksum.after:
            raise CorruptStoreError(folder, name, f"bytes {span.start:,} to {span.stop:,} do not match their checksum")
        skipped = 0 if checksum is None else start - checksum.start
        arrays.append(np.frombuffer(content, dtype, stop - start, skipped * dtype.itemsize))
    return arrays[::-1]
