"""What Orbax needs in order to keep checkpoints in a bucket.

Orbax can commit with a marker file on any file system, and tensorstore has an S3 driver. But Orbax has no option that
selects the driver: it builds the spec of every key-value store in one function, which knows only disks and gs://. So
that function is wrapped here, and a checkpoint in S3 has exactly the files that it would have anywhere else.
"""

import functools
from pathlib import Path
from typing import Any

from etils import epath
from orbax.checkpoint._src.serialization import tensorstore_utils

from blankverse.storage.files import is_remote, resolve_path
from blankverse.storage.folders import Folder

# A data file is buffered whole and sent in one request, which starts again if it fails.
_S3_DATA_FILE_BYTES = 2**28


def to_orbax_path(path: Path) -> str:
    """Return a path for Orbax, and disable the listing cache of the fsspec file system that Orbax uses for it.

    That cache never expires, so it would hide what other hosts write and show checkpoints that have been moved aside.
    """
    if is_remote(path):
        backend = epath.Path(str(path))._backend
        if hasattr(backend, "fs"):  # With TensorFlow installed, fsspec is not used.
            listings = backend.fs(str(path)).dircache
            listings.use_listings_cache = False
            listings.clear()
    if str(path).startswith("s3://"):
        _add_s3_driver()
    return str(resolve_path(path))


@functools.cache
def _add_s3_driver() -> None:
    build = tensorstore_utils.build_kvstore_tspec

    def build_with_s3(directory: str, *args: Any, **options: Any) -> dict[str, Any]:
        if not directory.startswith("s3://"):
            return build(directory, *args, **options)
        # Let Orbax lay the store out as if on a disk, at /BUCKET/PATH, and then replace the driver beneath it.
        spec = build(directory.removeprefix("s3:/"), *args, **options)
        if spec["driver"] != "ocdbt":
            return _in_s3(spec)
        spec.pop("manifest", None)
        if "target_data_file_size" in spec:
            spec["target_data_file_size"] = _S3_DATA_FILE_BYTES
        return spec | {"base": _in_s3(spec["base"])}

    tensorstore_utils.build_kvstore_tspec = build_with_s3


def _in_s3(spec: dict[str, Any]) -> dict[str, Any]:
    if spec["driver"] != "file":
        raise ValueError(f"this version of Orbax asks for a {spec['driver']} store, which cannot be put in S3")
    bucket, _, path = spec["path"].removeprefix("/").partition("/")
    return Folder(f"s3://{bucket}").spec() | {"path": path}
