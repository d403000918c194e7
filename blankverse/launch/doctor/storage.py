"""Checks that every host can reach the run folder and the data."""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from blankverse.checkpoint.run_folder import RunFolder
from blankverse.checkpoint.run_paths import check_run_path
from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.discovery import TokenizedFiles, locate
from blankverse.data_pipeline.stores.manifest import Manifest
from blankverse.data_pipeline.stores.megatron import open_index
from blankverse.distributed.hosts import Hosts
from blankverse.storage.files import is_remote, make_folder, read_file, resolve_path, to_path, write_file


@contextlib.contextmanager
def scratch_folder(run_dir: str | None, hosts: Hosts) -> Iterator[RunFolder]:
    """Yield a new path in `run_dir` or the temporary folder, and afterwards remove all that was created for it."""
    parent = resolve_path(to_path(run_dir or tempfile.gettempdir()))
    absent = [] if is_remote(parent) else [folder for folder in (parent, *parent.parents) if not folder.exists()]
    path = parent / hosts.run_on_primary(lambda: f"blankverse-doctor-{uuid.uuid4().hex[:8]}")
    try:
        yield RunFolder(path)
    finally:
        hosts.run_on_primary(lambda: _remove(path, absent))


def _remove(path: Path, parents: list[Path]) -> None:
    with contextlib.suppress(Exception):  # A folder that could not be written has been reported already.
        if is_remote(path):
            path.rmdir()  # In a bucket, this also removes the contents.
        else:
            shutil.rmtree(path)
        for parent in parents:
            parent.rmdir()


def check_run_folder(folder: RunFolder, hosts: Hosts) -> str:
    """Have each host write a file, and then read the next host's."""
    try:
        check_run_path(folder.path, "run.dir")
        make_folder(folder.path, "run.dir")
        write_file(folder.path / f"host-{hosts.index}", "")
    finally:
        hosts.run_on_primary(lambda: None)  # Even after a failure, so that the hosts stay in lockstep.
    read_file(folder.path / f"host-{(hosts.index + 1) % hosts.count}")
    return f"{hosts.count} host(s) can write to {folder.path.parent} and read each other's files"


def check_data(files: FilesConfig, section: str) -> str:
    """List the files, and read the first record."""
    found = locate(files, section)
    if not isinstance(found, TokenizedFiles):
        next(iter(found))
        return f"{found.size:,} bytes of text are listed, and the first document is readable"
    stores = [entry.open() for entry in found.entries if isinstance(entry, Manifest)]
    for store in stores:
        next(iter(store))
    for index in (entry for entry in found.entries if isinstance(entry, str)):
        open_index(index)
    return f"{len(stores)} token store(s) and {len(found.entries) - len(stores)} Megatron pair(s) open"
