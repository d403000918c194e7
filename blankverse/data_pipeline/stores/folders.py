"""A folder on a disk or in a bucket, through tensorstore. A write is atomic, and a read can take a range of bytes."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorstore

from blankverse.errors import RunError, UserError, first_cause

MEMORY = "memory://"
PASSING_STATUSES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED")
"""How tensorstore begins the errors of a network or a disk that may recover."""

# About a minute in all. The default keeps trying an address that is wrong for a quarter of an hour.
_RETRIES = {"max_retries": 8, "initial_delay": "0.5s", "max_delay": "16s"}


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

    def __init__(self, location: str) -> None:
        self.location = location.removeprefix("file://")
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

    def delete(self, names: Sequence[str]) -> None:
        with self._explained("write", ""):
            for future in [self.keys.write(name, None) for name in names]:
                future.result()

    def names(self) -> list[str]:
        """Of all the files below it."""
        with self._explained("list", ""):
            return [key.decode() for key in self.keys.list().result()]

    def spec(self) -> dict[str, Any]:
        scheme, is_url, rest = self.location.partition("://")
        if not is_url:
            return {"driver": "file", "path": f"{Path(self.location).expanduser().resolve()}/"}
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


class Range(NamedTuple):
    """Elements [start, stop) of an array that begins `offset` bytes into a file."""

    folder: Folder
    name: str
    offset: int
    dtype: np.dtype
    start: int
    stop: int


def read_ranges(ranges: Sequence[Range]) -> list[np.ndarray]:
    """All are under way at once, and those of one file share its opening."""
    with tensorstore.Batch() as batch:
        futures = [
            folder.keys.read(
                name, byte_range=slice(offset + start * dtype.itemsize, offset + stop * dtype.itemsize), batch=batch
            )
            if start < stop
            else None
            for folder, name, offset, dtype, start, stop in ranges
        ]
    arrays = []
    # From the last, which leaves one wait in place of one for each.
    for future, (folder, name, _, dtype, start, stop) in zip(reversed(futures), reversed(ranges), strict=True):
        try:
            content = b"" if future is None else future.result().value
        except (ValueError, OSError) as error:
            if not first_cause(error).startswith("OUT_OF_RANGE"):
                raise RunError(f"cannot read {folder.path(name)}: {first_cause(error)}.") from None
            content = b""
        if len(content) != (stop - start) * dtype.itemsize:
            raise damaged(folder.path(name), "it is missing or cut short")
        arrays.append(np.frombuffer(content, dtype))
    return arrays[::-1]


def damaged(path: str, cause: str) -> UserError:
    return UserError(f"{path} is damaged: {cause}. Copy it again, or delete the store and prepare it again.")
