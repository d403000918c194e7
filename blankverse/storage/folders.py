"""A folder on a disk or in a bucket, through tensorstore. A write is atomic, and a read can take a range of bytes."""

import contextlib
import functools
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
import numpy as np
import tensorstore

from blankverse.errors import RunError, UserError, first_cause
from blankverse.storage.files import write_file

MEMORY = "memory://"
PASSING_STATUSES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED")
"""How tensorstore begins the errors of a network or a disk that may recover."""

_MAX_BYTES_IN_MEMORY = 2**24
# About a minute in all. The default keeps trying an address that is wrong for a quarter of an hour.
_RETRIES = {"max_retries": 8, "initial_delay": "0.5s", "max_delay": "16s"}
# tensorstore reads a backslash as a slash, keeps that suffix for its locks, and takes only UTF-8.
_UNUSABLE_IN_A_PATH = re.compile(r"\\|\.__lock/|[\ud800-\udfff]")


class CorruptStoreError(UserError):
    """A file of tokens does not hold what was written to it."""

    def __init__(self, folder: "Folder", name: str, cause: str) -> None:
        self.folder, self.problem = folder, f"{folder.path(name)} is damaged: {cause}"
        super().__init__(
            f"{self.problem}. Copy it again. If `blankverse prepare` made it, the same command with --overwrite "
            "rebuilds what is damaged."
        )


@functools.cache
def _context() -> tensorstore.Context:
    # Rows are many small reads, so a bucket's latency is hidden only by having many under way.
    many = {"limit": 128}
    return tensorstore.Context(
        {f"{cloud}_request_retries": _RETRIES for cloud in ("s3", "gcs")}
        | {f"{cloud}_request_concurrency": many for cloud in ("s3", "gcs")}
    )


class Folder:
    """Opening one neither reads nor creates anything."""

    def __init__(self, location: str, repair: Callable[[CorruptStoreError], None] | None = None) -> None:
        """`repair` restores the content of damaged files, or raises."""
        self.location, self.repair = location.removeprefix("file://"), repair
        self.is_remote = "://" in self.location and location != MEMORY
        with self._explained("open", ""):
            context = None if location == MEMORY else _context()
            self.keys = tensorstore.KvStore.open(self.spec(), context=context).result()

    def path(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}".removesuffix("/")

    def read_all(self, names: Sequence[str]) -> list[bytes | None]:
        """None for a file that is not there."""
        with self._explained("read", ""):
            results = [future.result() for future in [self.keys.read(name) for name in names]]
        return [result.value if result.state == "value" else None for result in results]

    def read(self, name: str) -> bytes | None:
        return self.read_all([name])[0]

    def write(self, name: str, content: bytes) -> None:
        with self._explained("write", name):
            self.keys.write(name, content).result()

    def upload(self, name: str, file: IO[bytes]) -> None:
        """Write a file's content. tensorstore takes it only from memory, so a large one is streamed in another way."""
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size <= _MAX_BYTES_IN_MEMORY or self.location == MEMORY:
            self.write(name, file.read())
        elif self.is_remote:
            filesystem, path = fsspec.url_to_fs(self.path(name), skip_instance_cache=True)
            # The object appears only when its transaction commits.
            with self._explained("write", name), filesystem.transaction, filesystem.open(path, "wb") as target:
                shutil.copyfileobj(file, target)
        else:
            with self._explained("write", name):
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
        with self._explained("write", ""):
            for future in [self.keys.write(name, None) for name in names]:
                future.result()

    def names(self) -> list[str]:
        """Of all the files below it."""
        with self._explained("list", ""):
            return [key.decode() for key in self.keys.list().result()]

    def stat(self, name: str) -> tuple[int, str]:
        """Return a file's size and version: its time of modification, or in a bucket its generation or ETag."""
        with self._explained("read", name):
            if not self.is_remote:
                status = Path(self.path(name)).expanduser().stat()
                return status.st_size, str(status.st_mtime_ns)
            filesystem, path = fsspec.url_to_fs(self.path(name), skip_instance_cache=True)
            entry = filesystem.info(path)
            return entry["size"], str(entry.get("generation") or entry["ETag"])

    def spec(self) -> dict[str, Any]:
        scheme, is_url, rest = self.location.partition("://")
        if not is_url:
            path = f"{Path(self.location).expanduser().resolve()}/"
            if _UNUSABLE_IN_A_PATH.search(path):
                raise UserError(
                    f"cannot use the folder {path!r}: its path has a backslash, bytes that are not UTF-8, or a name "
                    "that ends in .__lock. Rename it, or choose another."
                )
            return {"driver": "file", "path": path}
        if self.location == MEMORY:
            return {"driver": "memory"}
        bucket, _, path = rest.partition("/")
        spec: dict[str, Any] = {"bucket": bucket, "path": f"{path.strip('/')}/".lstrip("/")}
        if scheme == "gs":
            return spec | {"driver": "gcs"}
        if scheme != "s3":
            raise UserError(f"tokens cannot be kept at {self.location}. Use a disk, gs:// or s3://.")
        # Unlike AWS's own clients, tensorstore does not look at these variables.
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
            spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": region or "us-east-1"}
        if os.environ.get("AWS_ACCESS_KEY_ID"):
            spec["aws_credentials"] = {"type": "environment"}
        return spec | {"driver": "s3"}

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            cause = first_cause(error)
            # These may go away without a change to the command.
            kind = RunError if cause.startswith(PASSING_STATUSES) else UserError
            advice = "Check the address, the network and your credentials" if self.is_remote else "Check the disk"
            raise kind(f"cannot {verb} {self.path(name)}: {cause}. {advice}.") from None


class Checksum(NamedTuple):
    """Elements [start, stop) of an array take a CRC-32 from `before` to `after`."""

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
    """It covers the range and may be wider. All that it covers is read and verified."""

    @property
    def byte_range(self) -> slice:
        start, stop = (self.start, self.stop) if self.checksum is None else self.checksum[:2]
        return slice(self.offset + start * self.dtype.itemsize, self.offset + stop * self.dtype.itemsize)


def read_ranges(ranges: Sequence[ArrayRange]) -> list[np.ndarray]:
    """Read the ranges concurrently. Damage in a folder that can be repaired is repaired, and the read repeated."""
    repaired: set[Folder] = set()
    while True:
        try:
            return _read_ranges(ranges)
        except CorruptStoreError as damage:
            if damage.folder.repair is None or damage.folder in repaired:
                raise
            damage.folder.repair(damage)
            repaired.add(damage.folder)


def _read_ranges(ranges: Sequence[ArrayRange]) -> list[np.ndarray]:
    spans = [one.byte_range if one.start < one.stop else None for one in ranges]
    with tensorstore.Batch() as batch:
        futures = [
            span and one.folder.keys.read(one.name, byte_range=span, batch=batch)
            for one, span in zip(ranges, spans, strict=True)
        ]
    arrays = []
    # From the last, which leaves one wait in place of one for each.
    for future, span, one in zip(reversed(futures), reversed(spans), reversed(ranges), strict=True):
        folder, name, _, dtype, start, stop, checksum = one
        if future is None or span is None:
            arrays.append(np.zeros(0, dtype))
            continue
        try:
            content = future.result().value
        except (ValueError, OSError) as error:
            if not first_cause(error).startswith("OUT_OF_RANGE"):
                raise RunError(f"cannot read {folder.path(name)}: {first_cause(error)}.") from None
            content = b""
        if len(content) != span.stop - span.start:
            raise CorruptStoreError(folder, name, "it is missing or cut short")
        if checksum is not None and zlib.crc32(content, checksum.before) != checksum.after:
            raise CorruptStoreError(folder, name, f"bytes {span.start:,} to {span.stop:,} do not match their checksum")
        skipped = 0 if checksum is None else start - checksum.start
        arrays.append(np.frombuffer(content, dtype, stop - start, skipped * dtype.itemsize))
    return arrays[::-1]
